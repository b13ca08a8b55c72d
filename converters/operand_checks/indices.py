"""Operators that read or write at positions that other tensors give."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import IntArray, entries, known_int, product, sizes_of
from converters.operand_checks.conditions import (
    any_of,
    differ,
    empty_axes,
    in_range,
    movable_axes,
    not_empty,
    not_nan,
    same_sizes,
)
from converters.operand_checks.registry import Check, Checks, checks
from converters.paddle_model.program import Op


@checks("gather", "scatter", "shard_index")
def column(g: Builder, *operands: Var) -> Checks:
    index = operands[min(1, len(operands) - 1)]
    if index.rank > 1:
        yield Check(differ(g, index.size(-1), 1), index, "the index has more than one column")


@checks("gather")
def gather(g: Builder, x: Var, index: Var, axis: Var, *, is_legacy: bool) -> Checks:
    along = known_int(axis, "the axis")
    yield in_range(index, x.size(along), from_end=True)
    if along != 0 and x.rank > 1 and not is_legacy:  # Paddle shapes an empty result as if the axis were 0.
        yield Check(empty_axes(x) + empty_axes(index), index, "an operand is empty")


@checks("index_select", "take_along_axis", "index_add", "put_along_axis")
def along_axis(g: Builder, x: Var, index: Var, *_: Var, axis: int) -> Checks:
    yield in_range(index, x.size(axis), from_end=True)


@checks("gather_nd", "scatter_nd_add")
def coordinates(g: Builder, x: Var, index: Var, *_: Var) -> Checks:
    if (depth := index.shape[-1]) != 0:
        yield in_range(index, x.sizes()[: index.size(-1)] if depth is None else x.sizes(0, depth), from_end=True)


@checks("index_sample")
def index_sample(g: Builder, x: Var, index: Var) -> Checks:
    yield same_sizes(index, x, axes=[0])
    yield in_range(index, x.size(1))


@checks("embedding", "embedding_with_scaled_gradient")
def embedding(g: Builder, ids: Var, table: Var) -> Checks:
    yield in_range(ids, table.size(0), "an id")


@checks("one_hot")
def one_hot(g: Builder, x: Var, classes: Var) -> Checks:
    yield in_range(x, classes.astype(np.int64).scalar(), "a class")


@checks("shard_index")
def shard_index(g: Builder, x: Var, *, index_num: int) -> Checks:
    yield in_range(x, index_num)


@checks("multiplex")
def multiplex(g: Builder, choices: list[Var], index: Var) -> Checks:
    yield same_sizes(*choices)
    yield same_sizes(index, choices[0], axes=[0])
    yield in_range(index, len(choices))


@checks("scatter")
def scatter(g: Builder, x: Var, index: Var, updates: Var) -> Checks:
    yield in_range(index, x.size(0), from_end=True)
    if index.rank:
        yield Check(updates.size(0) < index.size(0), index, "there are fewer updates than indices")
        yield same_sizes(updates, x, axes=range(1, x.rank))


@checks("index_add")
def index_add(g: Builder, x: Var, index: Var, updates: Var, *, axis: int) -> Checks:
    yield Check(differ(g, updates.size(axis), product(sizes_of(index))), index, "updates and indices differ in number")
    yield same_sizes(updates, x, axes=set(range(x.rank)) - {axis % x.rank})


@checks("index_put")
def index_put(g: Builder, x: Var, indices: list[Var], value: Var) -> Checks:
    axis = 0
    for index in indices:
        if index.dtype.kind == "b":
            faults = any_of(g, (differ(g, index.size(at), x.size(axis + at)) for at in range(index.rank)))
            yield Check(faults, index, "the mask does not fit the tensor")
        else:
            yield in_range(index, x.size(axis), from_end=True)
        axis += index.rank if index.dtype.kind == "b" else 1


@checks("put_along_axis")
def reducing_put(g: Builder, x: Var, index: Var, values: Var, *, reduce: str) -> Checks:
    if reduce in ("amax", "amin"):
        yield not_nan(x)
        yield not_nan(values)


@checks("unpool", "unpool3d")
def unpool(g: Builder, x: Var, indices: Var, output_size: IntArray | None = None, *, op: Op) -> Checks:
    sizes = op.attrs["output_size"] if output_size is None else entries(g, output_size, x.rank - 2)
    yield same_sizes(indices, x)
    yield in_range(indices, product(sizes[2 - x.rank :]))


@checks("slice", "strided_slice")
def picks(
    g: Builder, x: Var, starts: IntArray, *_: IntArray, axes: list[int], decrease_axis: Any = (), op: Op
) -> Checks:
    """A decreased axis was indexed by an integer, its start. For a constant one, Squeeze mostly fails by itself."""
    for axis, start in zip(axes, entries(g, starts, len(axes))) if x.rank else ():
        if axis % x.rank not in {item % x.rank for item in decrease_axis}:
            continue
        if isinstance(start, Var) or axis % x.rank in movable_axes(x, op):
            yield in_range(g.ints(start).scalar(), x.size(axis), from_end=True)._replace(on=x)


@checks("array_read", "array_write")
def list_position(g: Builder, *operands: Var) -> Checks:
    yield Check(operands[-1] < 0, operands[-1], "an index is negative")


@checks("crop")
def crop(g: Builder, x: Var, sizes: IntArray, offsets: IntArray) -> Checks:
    lengths, starts = g.ints(sizes), g.ints(entries(g, offsets, x.rank) or [0] * x.rank)
    yield Check((starts < 0) | (starts > x.sizes() - g.Max(lengths, 0)), x, "the region reaches outside the tensor")


@checks("repeat_interleave_with_tensor_index")
def repeat_each(g: Builder, x: Var, repeats: Var, *, axis: int) -> Checks:
    yield not_empty(repeats)
    yield Check(repeats < 0, repeats, "a count is negative")
    if repeats.shape not in ((), (1,)):
        yield Check(differ(g, repeats.size(0), x.size(axis)), repeats, "the counts do not fit the axis")
