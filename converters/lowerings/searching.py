"""Sorting, order statistics, searching and counting.

Among equal values the lowest index comes first. That is Paddle's order for argmax, argmin and stable sorts.
For the rest, Paddle's choice among equal values is an accident of its C++ library.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.cumulative import cummax
from converters.lowerings.operands import flattened
from converters.lowerings.reductions import Axis, as_rows, reduced_axes, total
from converters.lowerings.registry import lowering
from converters.lowerings.unary import is_integral, isnan


def _one_axis(g: Builder, x: Var, axis: Var | int) -> int:
    return reduced_axes(g, x, [axis] if isinstance(axis, int) else axis)[0]


def _best_index(op_type: str, g: Builder, x: Var, axis: Var, *, keepdims: bool, flatten: bool) -> Var:
    if x.dtype in (np.float32, np.float64):
        # Paddle starts from the worst finite number and takes only better ones. ArgMax starts from the first, even NaN.
        limits = np.finfo(x.dtype)
        x = g.Where(x > limits.min, x, limits.min) if op_type == "ArgMax" else g.Where(x < limits.max, x, limits.max)
    if flatten or x.rank == 0:
        index = g.emit(op_type, flattened(g, x), axis=0, keepdims=0)
        return index.reshape([1] * x.rank) if keepdims else index
    return g.emit(op_type, x, axis=_one_axis(g, x, axis), keepdims=int(keepdims))


lowering("argmax")(functools.partial(_best_index, "ArgMax"))
lowering("argmin")(functools.partial(_best_index, "ArgMin"))


@lowering("topk", "topk_v1")
def topk(g: Builder, x: Var, k: Var | int, *, axis: int = -1, largest: bool = True) -> tuple[Var, Var]:
    """Always sorted, which is one of the orders that sorted=False allows."""
    if x.rank == 0:
        return x, g.const(0)
    values, indices = g.TopK(x, g.ints(k), axis=axis, largest=int(largest), outputs=2)
    shape = [None if index == axis % x.rank else size for index, size in enumerate(x.shape)]
    return values.hint(shape), indices.hint(shape)


@lowering("argsort")
def argsort(g: Builder, x: Var, *, axis: int = -1, descending: bool = False) -> tuple[Var, Var]:
    return topk(g, x, x.size(axis) if x.rank else 1, axis=axis, largest=descending)


@lowering("kthvalue")
def kthvalue(g: Builder, x: Var, *, k: int, axis: int, keepdim: bool) -> tuple[Var, ...]:
    smallest = topk(g, x, k, axis=axis, largest=False)
    return tuple(g.Gather(part, [k - 1] if keepdim else k - 1, axis=axis) if x.rank else part for part in smallest)


@lowering("mode")
def mode(g: Builder, x: Var, *, axis: int, keepdim: bool) -> tuple[Var, ...]:
    """The smallest of the most frequent values, and its last index."""
    axes = reduced_axes(g, x, [axis])
    values, indices = argsort(g, as_rows(x, axes))
    positions = g.arange(values.size(-1))
    repeats = g.Equal(values, g.Concat(values[..., :1], values[..., :-1], axis=-1))
    run_starts, _ = cummax(g, g.Where(repeats, 0, positions).hint(values.shape), axis=-1)
    end = g.ArgMax(positions - run_starts, axis=-1, keepdims=1)
    picked = [g.GatherElements(part, end, axis=-1)[..., 0] for part in (values, indices)]
    return tuple(part.unsqueeze(*axes) if keepdim else part for part in picked)


def _median(skips_nan: bool, g: Builder, x: Var, *, axis: Axis, keepdim: bool, mode: str = "avg") -> tuple[Var, Var]:
    """With mode "avg", the indices gain a last axis for the two middle elements."""
    axes = reduced_axes(g, x, axis)
    rows = as_rows(x, axes)
    missing = isnan(g, rows)
    gaps = total(g, missing, [-1], keepdim=True)
    count = rows.size(-1) - gaps
    middle = g.Concat((count - 1) / 2, count / 2, axis=-1) if mode == "avg" else (count - 1) / 2
    values, indices = (g.GatherElements(part, middle, axis=-1) for part in argsort(g, rows))
    if mode == "avg":
        values = g.Where(g.Equal(count % 2, 1), values[..., :1], (values[..., :1] + values[..., 1:]) / 2)
    if skips_nan:
        indices = g.Where(count > 0, indices, -1)
    elif not is_integral(x):
        values = g.Where(gaps > 0, math.nan, values)
        indices = g.Where(gaps > 0, g.ArgMax(missing, axis=-1, keepdims=1), indices)
    values, indices = values[..., 0], indices if mode == "avg" else indices[..., 0]
    return (values.unsqueeze(*axes), indices.unsqueeze(*axes)) if keepdim else (values, indices)


lowering("median")(functools.partial(_median, False))
lowering("nanmedian")(functools.partial(_median, True))


@lowering("nonzero")
def nonzero(g: Builder, x: Var) -> Var:
    return g.NonZero(x.astype(bool)).hint([x.rank, None]).transpose(1, 0)


@lowering("searchsorted")
def searchsorted(g: Builder, sequence: Var, values: Var, *, right: bool) -> Var:
    """A binary search of all values at once. Paddle places NaN and both infinities at the end."""
    floats = [item.dtype for item in (sequence, values) if not is_integral(item)]
    common = np.float64 if np.dtype(np.float64) in floats else np.float32 if floats else np.int64
    sequence, values, length = sequence.astype(common), values.astype(common), sequence.size(-1)

    def halve(_: Var, start: Var, count: Var, bound: Var) -> list[Var]:
        probe = start + count / 2
        safe = g.Min(probe, length - 1)
        seen = g.Gather(sequence, safe) if sequence.rank == 1 else g.GatherElements(sequence, safe, axis=-1)
        beyond = (count > 0) & (~(values < seen) if right else seen < values)
        rest = g.Where(beyond, count - count / 2 - 1, count / 2)
        return [bound > 1, g.Where(beyond, probe + 1, start), rest, bound / 2]

    state = [item.expand(values.sizes()).hint(values.shape) for item in (g.const(0), length)]
    found = g.loop(halve, [*state, length], while_=length > 0)[0]
    return g.Where(g.Abs(values) < math.inf, found, length) if floats else found


@lowering("unique")
def unique(g: Builder, x: Var, *, axis: list[int], is_sorted: bool = True) -> tuple[Var, ...]:
    """The values, their first indices, the inverse and the counts."""
    source = x if axis else flattened(g, x)
    values, *rest = g.Unique(source, axis=axis[0] if axis else None, sorted=int(is_sorted), outputs=4)
    return values.hint([None] * source.rank), *(part.hint([None]) for part in rest)


@lowering("unique_consecutive")
def unique_consecutive(g: Builder, x: Var, *, axis: list[int]) -> tuple[Var, Var, Var]:
    source, along = (x, axis[0]) if axis else (flattened(g, x), 0)
    items = source.moveaxis(along, 0)
    changes = ~g.Equal(items[1:], items[:-1])
    if items.rank > 1:
        changes = total(g, changes, range(1, items.rank)) > 0
    is_first = g.Concat([True], changes, axis=0)[: items.size(0)]
    starts = nonzero(g, is_first)[:, 0]
    edges = g.ints(starts, items.size(0))
    return g.Gather(source, starts, axis=along), g.CumSum(is_first.astype(np.int64), 0) - 1, edges[1:] - edges[:-1]


def _tally(g: Builder, bins: Var, weights: Var | None, length: Var | int) -> Var:
    weights = g.full(bins.sizes(), 1, np.int64) if weights is None else weights
    return g.ScatterElements(g.full([length], 0, weights.dtype), bins, weights, reduction="add")


@lowering("bincount")
def bincount(g: Builder, x: Var, weights: Var | None, minlength: Var) -> Var:
    x = x.astype(np.int64)
    if weights is not None and weights.dtype != np.float32:
        weights = weights.astype(np.float64)
    return _tally(g, x, weights, g.ReduceMax(g.ints(x + 1, minlength), keepdims=0))


@lowering("histogram")
def histogram(
    g: Builder, x: Var, weights: Var | None = None, *, bins: int, min: float, max: float, density: bool = False
) -> Var:
    """Bins are found in the input's own dtype and in Paddle's order of operations, so that edge values agree."""
    x = flattened(g, x)
    low, high = (g.const(np.asarray(bound).astype(x.dtype)) for bound in (min, max))
    if low.const == high.const:
        low, high = (g.emit(op_type, x.astype(np.float64), keepdims=0) for op_type in ("ReduceMin", "ReduceMax"))
        margin = g.Equal(low, high).astype(np.float64)
        low, high = (low - margin).astype(x.dtype), (high + margin).astype(x.dtype)
    inside = (x >= low) & (x <= high)
    offset, span = g.Where(inside, x - low, 0), high - low
    if is_integral(x):
        offset, span = offset.astype(np.int64), span.astype(np.int64)
    # One extra bin takes the values outside.
    index = g.Where(inside, g.Min((offset * bins / span).astype(np.int64), bins - 1), bins)
    counts = _tally(g, index, None if weights is None else flattened(g, weights).astype(np.float32), bins + 1)[:bins]
    if not density:
        return counts
    counts = counts.astype(np.float32)
    return counts * (bins / span.astype(np.float32) / total(g, counts))
