"""Reading and writing regularly spaced parts of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from converters.graph.builder import INT64_MAX, Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings.operands import Int, IntArray, broadcast_to, entries, sizes_of
from converters.lowerings.registry import lowering

_INT32_MAX = 2**31 - 1


def _cuts(g: Builder, x: Var, axes: list[int], *bounds: IntArray) -> dict[int, slice]:
    """Python slices by axis, from lists of starts, ends and perhaps steps."""
    columns = (entries(g, array, len(axes)) for array in bounds)
    cuts = {axis % x.rank: slice(*items) for axis, *items in zip(axes, *columns)}
    return {axis: _for_onnx(g, cut, x, axis) for axis, cut in cuts.items()}


def _for_onnx(g: Builder, cut: slice, x: Var, axis: int) -> slice:
    """Going backwards, ONNX Runtime finds elements before the first and after an end of INT_MAX. Paddle finds none."""
    if cut.step is None or (isinstance(cut.step, int) and cut.step > 0):
        return cut
    start, stop, step = (g.ints(bound).scalar() for bound in (cut.start, cut.stop, cut.step))
    is_empty = stop >= _INT32_MAX
    if not isinstance(cut.start, int) or cut.start < -1:
        is_empty = is_empty | (start < -x.size(axis))
    is_empty = is_empty & (step < 0)
    return slice(g.Where(is_empty, 0, start), g.Where(is_empty, 0, stop), cut.step)


def _take(x: Var, cuts: dict[int, Any]) -> Var:
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.rank))]


def _take_and_drop(x: Var, cuts: dict[int, slice], decreased: Sequence[int]) -> Var:
    """A decreased axis was indexed by an integer, its start. The end is no guide: for -1 it can be 0."""
    dropped = sorted({axis % x.rank for axis in decreased})
    picks = {axis: cuts[axis].start for axis in dropped if axis in cuts}
    if any(isinstance(start, Var) for start in picks.values()) and len(picks) == len(dropped):
        return _take(x, cuts | picks)
    lasts = {axis: slice(-1, INT64_MAX) for axis, start in picks.items() if isinstance(start, int) and start == -1}
    return _take(x, cuts | lasts).squeeze(*dropped)


@lowering("slice")
def slice_(g: Builder, x: Var, starts: IntArray, ends: IntArray, *, axes: list[int], decrease_axis: list[int]) -> Var:
    if x.rank == 0:  # An old program can index the one-element result of a reduction.
        x = x.reshape(1)
    return _take_and_drop(x, _cuts(g, x, axes, starts, ends), decrease_axis)


@lowering("strided_slice")
def strided_slice(g: Builder, x: Var, *bounds: IntArray, axes: list[int], decrease_axis: Sequence[int] = ()) -> Var:
    """Only legacy programs decrease axes here, and Paddle then fails on an empty result."""
    result = _take_and_drop(x, _cuts(g, x, axes, *bounds), decrease_axis)
    return failing_if(g, result.sizes() < 1, result, "the result is empty") if decrease_axis and result.rank else result


@lowering("crop")
def crop(g: Builder, x: Var, sizes: IntArray, offsets: IntArray) -> Var:
    """A size of -1 takes the rest of its axis."""
    lengths = g.ints(sizes)
    starts = g.ints(entries(g, offsets, x.rank) or [0] * x.rank)
    return g.Slice(x, starts, g.Where(lengths < 0, INT64_MAX, starts + lengths))


@lowering("set_value")
def set_value(g: Builder, x: Var, *bounds: IntArray, shape: list[int], values: list[Any], **attrs: Any) -> Var:
    value = g.const(np.array(values).astype(x.dtype).reshape(shape))
    return set_value_with_tensor(g, x, value, *bounds, **attrs)


@lowering("set_value_with_tensor")
def set_value_with_tensor(
    g: Builder,
    x: Var,
    value: Var,
    *bounds: IntArray,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
    **_: Any,
) -> Var:
    def filled(region: Var) -> Var:
        """`value` broadcasts against the region as Python's indexing shows it: without some axes, and with new ones."""
        seen: list[Int] = []
        for axis, size in enumerate(sizes_of(region)):
            seen += [1] * none_axes.count(axis) + ([] if axis in decrease_axes else [size])
        seen += [1] * sum(axis >= region.rank for axis in none_axes)
        if value.rank == 0 or not (decrease_axes or none_axes):
            return broadcast_to(value.astype(x.dtype), region.sizes())
        block = broadcast_to(value.astype(x.dtype), g.ints(seen))
        # The last step empties the block when a decreased axis was indexed out of range.
        kept = [1 if axis in decrease_axes else size for axis, size in enumerate(sizes_of(region))]
        return broadcast_to(block.reshape(kept), region.sizes())

    return _replace(g, x, list(_cuts(g, x, axes, *bounds).items()), filled)


def _replace(g: Builder, x: Var, cuts: list[tuple[int, slice]], filled: Callable[[Var], Var]) -> Var:
    """Narrows one axis at a time, so that no index tensor is as large as the region."""
    if not cuts:
        return filled(x)
    (axis, cut), *others = cuts
    part = _replace(g, _take(x, {axis: cut}), others, filled)
    if isinstance(cut.step, int) and cut.step == 1:
        return _splice(g, x, axis, cut, part).hint(x.shape)
    positions = g.arange(x.size(axis))[cut]
    return g.ScatterND(x.moveaxis(axis, 0), positions[:, None], part.moveaxis(axis, 0)).moveaxis(0, axis)


def _splice(g: Builder, x: Var, axis: int, cut: slice, part: Var) -> Var:
    before = _take(x, {axis: slice(0, cut.start)})
    is_ordered = isinstance(cut.start, int) and isinstance(cut.stop, int) and 0 <= cut.start <= cut.stop
    after = _take(x, {axis: slice(cut.stop if is_ordered else before.size(axis) + part.size(axis), None)})
    return g.Concat(*(piece for piece in (before, part, after) if piece is part or piece.shape[axis] != 0), axis=axis)
