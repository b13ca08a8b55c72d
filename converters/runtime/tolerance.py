"""When two tensors count as the same answer. docs/conversion.md lists these allowances."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

HALF_PRECISION = "half precision"  # Whole layers in float16, which a user may ask of a GPU.
# How far a value may be off, as a share of itself. A tenth of that share of its tensor's scale is allowed on top.
_SHARES = {
    "float64": 1e-6, "complex128": 1e-6,
    "float32": 1e-3, "complex64": 1e-3,
    "float16": 1e-2, "bfloat16": 5e-2, HALF_PRECISION: 0.1,
}  # fmt: skip
INT16 = "int16"  # Products in it, which a user may ask of a CPU.
_INT16_BOUND = 0.01  # Of a tensor's largest value.
COARSE_TYPES = ("float16", "bfloat16")
_MAX_TABLE_COLUMNS = 12
_ROUNDING_ERROR = 2e-6  # Of about one float32 layer, relatively.
_MAX_SENSITIVITY = 1e-2  # Of a tensor's largest value.
_NEAR_TIED_LABELS = 1e-3  # Of all the labels in a tensor.


@dataclass(frozen=True)
class Difference:
    error: float  # The largest difference, relative to the largest value.
    problem: str = ""  # Empty when the tensors agree.


def compare(got: np.ndarray, want: np.ndarray, rounded_by: Collection[str] = (), sensitivity: float = 0) -> Difference:
    """`rounded_by` has those of COARSE_TYPES, HALF_PRECISION and INT16 in which something on the way was computed.

    `sensitivity` is from `sensitivity_of`.
    """
    # 1. Types and shapes must be equal.
    if got.shape != want.shape or got.dtype != want.dtype:
        return Difference(1.0, f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}")
    # 2. So must everything but floats.
    if want.dtype.name not in _SHARES:
        wrong = np.count_nonzero(got != want)
        return Difference(float(wrong > 0), f"{wrong} of {want.size} values differ" if wrong else "")
    share = max(_SHARES[name] for name in (want.dtype.name, *rounded_by) if name != INT16)
    if want.dtype.name in COARSE_TYPES:
        got, want = got.astype(np.float32), want.astype(np.float32)
    sizes = np.where(np.isfinite(want), np.abs(want), 0)
    with np.errstate(invalid="ignore", over="ignore"):
        close = np.isclose(got, want, rtol=share, atol=share / 10 * _scale(sizes), equal_nan=True)
        gaps = np.abs(got - want)
    worst = float(np.where(close & ~np.isfinite(gaps), 0, np.nan_to_num(gaps, nan=np.inf)).max(initial=0))
    largest = float(sizes.max(initial=0))
    error = min(worst / largest, 1.0) if largest else float(worst > 0)
    # 3. Floats may be off by the share of the coarsest type that they passed through.
    if close.all():
        return Difference(error)
    # 4. Or by as much as the reference's own result moves when its inputs are rounded.
    if worst <= sensitivity:
        return Difference(error)
    # 5. What passed through int16 may be off by its bound.
    if INT16 in rounded_by and error <= _INT16_BOUND:
        return Difference(error)
    return Difference(error, f"off by up to {worst:.3g} on a scale of {largest:.3g}")


def compare_for_timing(got: np.ndarray, want: np.ndarray, rounded_by: Collection[str] = ()) -> Difference:
    """A benchmark cannot look inside other engines for near-ties, so it lets a few labels of a large map differ."""
    is_labels = want.dtype.kind in "iu" and want.size and (got.shape, got.dtype) == (want.shape, want.dtype)
    if is_labels and (wrong := float(np.mean(got != want))) < _NEAR_TIED_LABELS:
        return Difference(wrong)
    return compare(got, want, rounded_by)


def relative_error(want: Sequence[Sequence[np.ndarray]], got: Sequence[Sequence[np.ndarray]]) -> float:
    """The root-mean-square error over the root-mean-square value, for the worst output of several runs."""
    errors = []
    for theirs, ours in zip(zip(*want), zip(*got)):
        if [x.shape for x in theirs] != [x.shape for x in ours]:
            return 1.0
        a, b = (np.concatenate([x.astype(np.float64).ravel() for x in side]) for side in (theirs, ours))
        differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
        errors.append(np.linalg.norm(a[differing] - b[differing]) / (np.linalg.norm(a[np.isfinite(a)]) or 1))
    return float(np.nan_to_num(errors, nan=1).clip(max=1).max())


def proves_little(array: np.ndarray) -> bool:
    """True for an output that many wrong graphs would also give: empty, flat, saturated or merely a choice."""
    if array.dtype.kind in "biu":
        return True
    values = np.abs(array[np.isfinite(array)]).astype(np.float64)
    if not values.size or (values.size > 1 and values.min() == values.max()):
        return True
    return bool((np.minimum(values, np.abs(1 - values)) < 1e-3).mean() > 0.99)


def with_rounding_errors(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(x * rng.normal(1, _ROUNDING_ERROR, x.shape), x.dtype) if x.dtype == np.float32 else x
        for name, x in feeds.items()
    }


def sensitivity_of(want: np.ndarray, again: np.ndarray, moved: np.ndarray) -> float:
    """From three of the reference's results: two on the same inputs, and one on those inputs `with_rounding_errors`."""
    if want.dtype != np.float32 or moved.shape != want.shape or not np.isfinite([moved, want]).all():
        return 0.0
    if not np.array_equal(again, want):  # It is random, and says nothing of rounding.
        return 0.0
    return float(min(4 * np.abs(moved - want).max(initial=0), _MAX_SENSITIVITY * np.abs(want).max(initial=0)))


def _scale(sizes: np.ndarray) -> np.ndarray:
    largest = sizes.max(initial=0)
    if sizes.ndim == 2 and sizes.shape[0] > 1 and sizes.shape[1] <= _MAX_TABLE_COLUMNS:
        # Rows such as (class, score, box) mix scales, so each column is judged on its own.
        return np.maximum(sizes.max(axis=0), largest / 100)
    return largest
