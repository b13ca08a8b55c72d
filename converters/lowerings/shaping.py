"""Operators that report or change shapes, join and split tensors, or repeat and reorder their elements."""

from __future__ import annotations

import math

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings.operands import (
    Int,
    IntArray,
    broadcast_sizes,
    declared,
    entries,
    joined_parts,
    known_int,
    known_ints,
    product,
    result_count,
    result_dtype,
    sizes_of,
)
from converters.lowerings.registry import lowering
from converters.paddle_model.program import Op


@lowering("shape", "shape64")
def shape(g: Builder, x: Var) -> Var:
    return g.Shape(x)


@lowering("numel")
def numel(g: Builder, x: Var) -> Var:
    return g.Size(x)


@lowering("is_empty")
def is_empty(g: Builder, x: Var) -> Var:
    return g.Equal(g.Size(x), 0)


@lowering("reshape", "legacy_reshape")
def reshape(g: Builder, x: Var, sizes: IntArray) -> Var:
    """A 0 that the model spells out copies the operand's size; one that it computes is the size of an empty tensor."""
    target = g.ints(sizes)
    if target.const is not None:
        return _reshape_to_constant(g, x, target.const.tolist())
    result = g.Reshape(x, target, allowzero=int(not may_copy_sizes(target)))
    if target.shape[0] is None:
        return result
    return result.hint([size if isinstance(size, int) and size > 0 else None for size in entries(g, target)])


def may_copy_sizes(target: Var) -> bool:
    parts = joined_parts(target)
    return any(0 in part.const for part in parts if part.const is not None) or not all(map(_is_computed, parts))


def _is_computed(sizes: Var) -> bool:
    return sizes.const is not None or sizes.value.producer() is not None


def _reshape_to_constant(g: Builder, x: Var, target: list[int]) -> Var:
    if 0 in x.shape and -1 not in target:
        return x.reshape(target)
    if 0 in target and -1 in target:  # ONNX Runtime cannot infer a size beside a copied one that turns out to be 0.
        rest = [size for axis, size in enumerate(x.shape) if target[axis : axis + 1] != [0]]
        if None not in rest:
            missing = math.prod(size or 0 for size in rest) // math.prod(size for size in target if size > 0)
            target = [missing if size == -1 and missing else size for size in target]
    return g.Reshape(x, g.const(target, np.int64))


def _reshaped(x: Var, sizes: list[Int]) -> Var:
    """Reshapes with a constant target when that is safe for an empty tensor too."""
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes) - 1 and all(fixed):
        return x.reshape([size if isinstance(size, int) else -1 for size in sizes])
    return x.reshape(sizes)


@lowering("flatten")
def flatten(g: Builder, x: Var, *, start_axis: int, stop_axis: int) -> Var:
    if x.rank == 0:
        return x.reshape(1)
    start, stop, sizes = start_axis % x.rank, stop_axis % x.rank + 1, sizes_of(x)
    return x if stop - start == 1 else _reshaped(x, [*sizes[:start], product(sizes[start:stop]), *sizes[stop:]])


@lowering("squeeze")
def squeeze(g: Builder, x: Var, axes: IntArray, *, op: Op) -> Var:
    """Axes whose size is not 1 stay. A graph's ranks are fixed, so a free size must be as the exporter expected."""
    if x.rank == 0:
        return x
    named = {axis % x.rank for axis in known_ints(g, axes, "the list of axes")}
    sizes = [theirs if ours is None else ours for ours, theirs in zip(x.shape, declared(op.operands[0]).shape)]
    if not named and None in sizes:
        return g.Squeeze(x)
    dropped = [axis for axis in sorted(named or range(x.rank)) if sizes[axis] in (1, None)]
    unknown = [axis for axis in dropped if sizes[axis] is None]
    keeps_unknown = declared(op.results[0]).rank > x.rank - len(dropped)  # Some exporters expect them not to be 1.
    for axis in unknown:
        is_one = g.Equal(x.size(axis), 1)
        reason = (
            f"axis {axis} {'has' if keeps_unknown else 'does not have'} size 1, so the rank is not the exported one"
        )
        x = failing_if(g, is_one if keeps_unknown else ~is_one, x, reason)
    return x.squeeze(*(axis for axis in dropped if not (keeps_unknown and axis in unknown)))


@lowering("unsqueeze")
def unsqueeze(g: Builder, x: Var, axes: IntArray) -> Var:
    """Paddle inserts the axes one after another, where ONNX counts them all in the result."""
    is_new = [False] * x.rank
    for axis in known_ints(g, axes, "the list of axes"):
        is_new.insert(axis % (len(is_new) + 1), True)
    return x.unsqueeze(*(axis for axis, new in enumerate(is_new) if new))


@lowering("transpose", "trans_layout")
def transpose(g: Builder, x: Var, *, perm: list[int]) -> Var:
    return x.transpose(*perm)


@lowering("concat")
def concat(g: Builder, items: list[Var], axis: Var, *, op: Op) -> Var:
    # Paddle skips empty operands, whatever their shape.
    rank = max(x.rank for x in items)
    kept = [x for x in items if x.rank == rank or 0 not in x.shape]
    kept = [x.astype(result_dtype(op)) if x.rank else x.astype(result_dtype(op)).reshape(1) for x in kept]
    return g.Concat(*kept, axis=known_int(axis, "the axis"))


@lowering("stack")
def stack(g: Builder, items: list[Var], *, axis: int, op: Op) -> Var:
    if any(x.rank == 0 for x in items):  # Lists of sizes mix 0-D and one-element tensors.
        items = [x.scalar() for x in items]
    return g.Concat(*(x.astype(result_dtype(op)).unsqueeze(axis) for x in items), axis=axis)


@lowering("split")
def split(g: Builder, x: Var, sections: IntArray, axis: Var, *, op: Op) -> list[Var]:
    along, sizes = known_int(axis, "the axis"), g.ints(sections)
    if sizes.const is None or -1 in sizes.const:
        rest = sum((-size for size in entries(g, sections, result_count(op))), x.size(along) - 1)
        sizes = g.Where(sizes < 0, rest, sizes)
    return g.Split(x, sizes, axis=along, outputs=result_count(op))


@lowering("split_with_num")
def split_with_num(g: Builder, x: Var, axis: Var, *, num: int) -> list[Var]:
    along = known_int(axis, "the axis")
    if num == 1:
        return [x]
    # With `num_outputs`, ONNX Runtime would reject an empty axis.
    return g.Split(x, (x.size(along) / num).expand(num), axis=along, outputs=num)


@lowering("unbind", "unstack")
def unbind(g: Builder, x: Var, *, axis: int, op: Op) -> list[Var]:
    count = result_count(op)
    return [part.squeeze(axis) for part in g.Split(x, [1] * count, axis=axis, outputs=count)]


@lowering("expand")
def expand(g: Builder, x: Var, sizes: IntArray) -> Var:
    return g.Expand(x, g.Abs(g.ints(sizes)))  # Paddle keeps a size with -1, and ONNX with 1.


@lowering("expand_as")
def expand_as(g: Builder, x: Var, like: Var | None, *, target_shape: list[int]) -> Var:
    return x.expand([abs(size) for size in target_shape] if like is None else like.sizes())


@lowering("broadcast_tensors")
def broadcast_tensors(g: Builder, items: list[Var]) -> list[Var]:
    sizes = broadcast_sizes(g, items)
    return [x.expand(sizes) for x in items]


@lowering("tile")
def tile(g: Builder, x: Var, repeats: IntArray, *, op: Op) -> Var:
    counts = entries(g, repeats, declared(op.results[0]).rank)
    x = x.unsqueeze(*range(len(counts) - x.rank))
    if all(isinstance(count, int) and count == 1 for count in counts):
        return x
    return g.Tile(x, g.ints([1] * (x.rank - len(counts)), repeats))


@lowering("flip")
def flip(g: Builder, x: Var, *, axis: list[int]) -> Var:
    axes = {item % x.rank for item in axis if x.rank}
    return x[tuple(slice(None, None, -1) if item in axes else slice(None) for item in range(x.rank))].hint(x.shape)


@lowering("reverse")
def reverse(g: Builder, x: Var, axes: IntArray) -> Var:
    return flip(g, x, axis=known_ints(g, axes, "the list of axes"))


@lowering("roll")
def roll(g: Builder, x: Var, shifts: IntArray, *, axis: list[int]) -> Var:
    if not axis or x.rank == 0:
        return roll(g, x.reshape(-1), shifts, axis=[0]).reshape(x.sizes())
    for along, shift in zip(axis, entries(g, shifts, len(axis))):
        period = g.Max(x.size(along), 1)
        cut, leading = period - shift % period, (slice(None),) * (along % x.rank)
        x = g.Concat(x[*leading, cut:], x[*leading, :cut], axis=along).hint(x.shape)
    return x


@lowering("repeat_interleave")
def repeat_interleave(g: Builder, x: Var, *, repeats: int, axis: int) -> Var:
    axis, sizes = axis % x.rank, sizes_of(x)
    copies = x.unsqueeze(axis + 1).expand(repeats, [1] * (x.rank - axis - 1))
    sizes[axis] *= repeats
    return _reshaped(copies, sizes)


@lowering("repeat_interleave_with_tensor_index")
def repeat_each(g: Builder, x: Var, repeats: Var, *, axis: int) -> Var:
    """A position's source is the number of runs that have ended by then."""
    ends = g.CumSum(g.ints(0, repeats.expand(x.size(axis))), 0)
    total, ends = ends[-1], ends[1:]
    endings = g.ScatterElements(g.full([total + 1], 0, np.int64), ends, g.Expand(1, ends.sizes()), reduction="add")
    return g.Gather(x, g.CumSum(endings, 0)[:-1], axis=axis)


@lowering("partial_concat", "partial_sum")
def partial_columns(g: Builder, items: list[Var], *, start_index: int, length: int, op: Op) -> Var:
    parts = [x[:, start_index:] if length < 0 else x[:, start_index:][:, :length] for x in items]
    return g.Concat(*parts, axis=1) if op.name == "partial_concat" else sum(parts[1:], parts[0])
