"""Evens out a matrix's loud and quiet channels, for the products that would lose digits to them.

A channel with small weights is taken to be loud. So the result is the same however a model scales its channels.
"""

from __future__ import annotations

import numpy as np

# An output gets rounding errors even from inputs that it has no weight for. So few weights may be next to nothing.
_FAINT, _MAX_FAINT_SHARE = 2.0**-10, 0.1


def evened_out(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrix with weights near 1, and the powers of two that its channels and its columns were divided by."""
    rough = _magnitudes(matrix, axis=0)
    by_channel = _magnitudes(divided(matrix, rough), axis=1)
    by_column = _magnitudes(divided(matrix, by_channel[:, None]), axis=0)
    return divided(divided(matrix, by_channel[:, None]), by_column), by_channel, by_column


def is_sparse(scaled: np.ndarray, by_channel: np.ndarray, by_column: np.ndarray) -> bool:
    in_use = scaled[by_channel > 0][:, by_column > 0]
    return not in_use.size or bool(np.mean(np.abs(in_use) < _FAINT) > _MAX_FAINT_SHARE)


def divided(matrix: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    return matrix / np.where(magnitudes > 0, magnitudes, np.float32(1))


def _magnitudes(matrix: np.ndarray, axis: int) -> np.ndarray:
    """The power of two nearest to each root mean square, or 0."""
    squares = np.einsum("ij,ij->" + "ji"[axis], matrix, matrix, dtype=np.float64) / matrix.shape[axis]
    with np.errstate(divide="ignore"):
        return np.where(squares > 0, np.exp2(np.rint(np.log2(squares) / 2).clip(-126, 126)), 0).astype(np.float32)
