"""When two tensors count as the same answer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# Relative. A value may also be off by a tenth of this, relative to the largest value in its tensor.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float64": 1e-6, "complex128": 1e-6}
_DEFAULT_TOLERANCE = 1e-3
_MAX_TABLE_COLUMNS = 12
FLOAT32_NOISE = 1e-6  # What ONNX Runtime's sigmoid, tanh and erf may be off by, however small the result.


@dataclass(frozen=True)
class Difference:
    error: float  # The largest difference, relative to the largest value.
    problem: str = ""  # Empty when the tensors agree.


def compare(got: np.ndarray, want: np.ndarray, tolerance: float = 0.0) -> Difference:
    """`tolerance` raises the dtype's own, for results that passed through a coarser type."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return Difference(1.0, f"{got.dtype}{list(got.shape)} where Paddle gives {want.dtype}{list(want.shape)}")
    if want.dtype.kind in "biu":
        wrong = np.count_nonzero(got != want)
        return Difference(float(wrong > 0), f"{wrong} of {want.size} values differ" if wrong else "")
    tolerance = max(tolerance, _TOLERANCES.get(want.dtype.name, _DEFAULT_TOLERANCE))
    if want.dtype.itemsize == 2:
        got, want = got.astype(np.float32), want.astype(np.float32)
    sizes = np.where(np.isfinite(want), np.abs(want), 0)
    scale = largest = sizes.max(initial=0)
    if want.ndim == 2 and want.shape[0] > 1 and want.shape[1] <= _MAX_TABLE_COLUMNS:
        # Rows such as (class, score, box) mix scales, so each column is judged on its own.
        scale = np.maximum(sizes.max(axis=0), largest / 100)
    with np.errstate(invalid="ignore"):
        close = np.isclose(got, want, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True)
        gaps = np.abs(got - want)
    worst = float(np.where(close & ~np.isfinite(gaps), 0, np.nan_to_num(gaps, nan=np.inf)).max(initial=0))
    error = min(worst / float(largest), 1.0) if largest else float(worst > 0)
    return Difference(error, "" if close.all() else f"off by up to {worst:.3g} on a scale of {largest:.3g}")
