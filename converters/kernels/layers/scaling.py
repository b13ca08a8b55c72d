"""Evens out a matrix's loud and quiet channels, for the products that would lose digits to them.

A channel with small weights is taken to be loud. So the result is the same however a model scales its channels.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

# An output gets rounding errors even from inputs that it has no weight for. So few weights may be next to nothing.
_FAINT, _MAX_FAINT_SHARE = 2.0**-10, 0.1


def evened_out(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrix with weights near 1, and the powers of two that its channels and its columns were divided by."""
    by_channel = channel_magnitudes(matrix, _powers_of_two)
    by_column = _powers_of_two(divided(matrix, by_channel[:, None]), 0)
    return divided(divided(matrix, by_channel[:, None]), by_column), by_channel, by_column


def channel_magnitudes(matrix: np.ndarray, measure: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
    """Once all columns are alike, so that a loud output has no more say than a quiet one."""
    return measure(divided(matrix, measure(matrix, 0)), 1)


def is_sparse(scaled: np.ndarray, by_channel: np.ndarray, by_column: np.ndarray) -> bool:
    in_use = scaled[by_channel > 0][:, by_column > 0]
    return not in_use.size or bool(np.mean(np.abs(in_use) < _FAINT) > _MAX_FAINT_SHARE)


def divided(matrix: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return matrix / np.where(sizes > 0, sizes, np.float32(1))


def magnitudes(matrix: np.ndarray, axis: int) -> np.ndarray:
    """Root mean squares."""
    squares = np.einsum("ij,ij->" + "ji"[axis], matrix, matrix, dtype=np.float64) / matrix.shape[axis]
    return np.sqrt(squares).astype(np.float32)


def _powers_of_two(matrix: np.ndarray, axis: int) -> np.ndarray:
    """The nearest to each magnitude, or 0."""
    sizes = magnitudes(matrix, axis)
    with np.errstate(divide="ignore"):
        return np.where(sizes > 0, np.exp2(np.rint(np.log2(sizes)).clip(-126, 126)), np.float32(0))
