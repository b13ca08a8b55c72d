"""Writing to a tensor at positions that other tensors give.

Positions may repeat: Paddle then adds every update, or keeps the last. ScatterND promises neither, since it shares the
updates among threads, so repeated positions go through ScatterElements.
"""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.arithmetic import floor_divide
from converters.lowerings.indexing import as_index
from converters.lowerings.operands import broadcast_sizes, broadcast_to, product, sizes_of
from converters.lowerings.registry import lowering
from converters.lowerings.releases import paddle_before

_REDUCTIONS = {"add": "add", "mean": "add", "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _scatter_elements(g: Builder, x: Var, index: Var, updates: Var, axis: int, reduction: str | None = None) -> Var:
    # Half precision has a kernel, which rejects reductions only once it runs.
    dtype = np.dtype(np.float32) if reduction and x.dtype.name in ("float16", "bfloat16") else x.dtype
    result = g.ScatterElements(x.astype(dtype), index, updates.astype(dtype), axis=axis, reduction=reduction)
    return result.astype(x.dtype)


def _add_along(g: Builder, x: Var, index: Var, updates: Var, axis: int) -> Var:
    """Adds slices of `updates` to the slices of `x` that a vector names."""
    spread = index.unsqueeze(*range(1, x.rank - axis)).expand(updates.sizes())
    return _scatter_elements(g, x, spread, updates, axis, "add")


def _put_rows(g: Builder, x: Var, index: Var, updates: Var) -> Var:
    if x.rank == 1:
        return _scatter_elements(g, x, index, updates, 0)
    last_writer = g.ScatterElements(g.full(x.sizes(0, 1), 0, np.int64), index, g.arange(index.size(0)))
    agreed = g.Gather(updates, g.Gather(last_writer, index))
    return g.ScatterND(x, index.astype(np.int64)[:, None], agreed.astype(x.dtype))


def _scatter_nd(g: Builder, x: Var, index: Var, updates: Var, accumulate: bool) -> Var:
    """The last axis of `index` holds coordinates along the leading axes of `x`."""
    depth = index.shape[-1]
    if depth is None:
        depth = x.rank + index.rank - 1 - updates.rank
    count, sizes = product(sizes_of(index)[:-1]), sizes_of(x)
    if depth == 0:
        table, rows = x[None], g.full([count], 0, np.int64)
    elif depth == 1:
        table, rows = x, index.reshape(-1)
    else:
        table = x.reshape(product(sizes[:depth]), sizes[depth:])
        rows = g.GatherND(g.arange(table.size(0)).reshape(sizes[:depth]), index.astype(np.int64)).reshape(-1)
    updates = updates.reshape(count, sizes[depth:])
    table = _add_along(g, table, rows, updates, 0) if accumulate else _put_rows(g, table, rows, updates)
    return table if depth == 1 else table.reshape(sizes)


@lowering("scatter")
def scatter(g: Builder, x: Var, index: Var, updates: Var, *, overwrite: bool) -> Var:
    """Without `overwrite`, a row that is named becomes the sum of its updates; its old value is lost."""
    if index.rank == 0:
        index, updates = index.reshape(1), updates.reshape(1, x.sizes(1))
    index = as_index(index)
    updates = updates[: index.size(0)]  # Paddle ignores spare ones.
    if overwrite:
        return _put_rows(g, x, index, updates)
    cleared = g.ScatterND(x, index.astype(np.int64)[:, None], g.full(updates.sizes(), 0, x.dtype))
    return _add_along(g, cleared, index, updates, 0)


@lowering("scatter_nd_add")
def scatter_nd_add(g: Builder, x: Var, index: Var, updates: Var) -> Var:
    return _scatter_nd(g, x, index, updates, accumulate=True)


@lowering("index_add")
def index_add(g: Builder, x: Var, index: Var, updates: Var, *, axis: int) -> Var:
    return _add_along(g, x, index, updates, axis % x.rank)


@lowering("index_put")
def index_put(g: Builder, x: Var, indices: list[Var], value: Var, *, accumulate: bool) -> Var:
    value, first = value.astype(x.dtype), indices[0]
    if len(indices) == 1 and first.dtype.kind == "b" and set(value.shape) <= {1}:
        mask = first.unsqueeze(*range(first.rank, x.rank))
        return g.Where(mask, x + value.scalar() if accumulate else value.scalar(), x)
    coordinates = [row for index in indices for row in (g.NonZero(index) if index.dtype.kind == "b" else [index])]
    sizes = broadcast_sizes(g, coordinates)
    index = g.Concat(*(item.astype(np.int64).expand(sizes).unsqueeze(-1) for item in coordinates), axis=-1)
    updates = broadcast_to(value, g.ints(sizes, x.sizes(len(coordinates))))
    return _scatter_nd(g, x, index, updates, accumulate)


@lowering("put_along_axis")
def put_along_axis(
    g: Builder, x: Var, index: Var, values: Var, *, axis: int, reduce: str, include_self: bool = True
) -> Var:
    sizes = index.sizes()
    values = g.Slice(values, [0] * values.rank, sizes) if values.rank == index.rank else values.expand(sizes)
    if reduce == "assign":
        return _scatter_elements(g, x, index, values, axis)
    if reduce not in _REDUCTIONS:
        raise Decline(f"it reduces by {reduce!r}")
    reduction = _REDUCTIONS[reduce]
    if not include_self:  # Any of a position's own updates is neutral for its maximum and minimum.
        neutral = values if reduction in ("max", "min") else g.full(sizes, reduction == "mul", x.dtype)
        x = _scatter_elements(g, x, index, neutral, axis)
    result = _scatter_elements(g, x, index, values, axis, reduction)
    if reduce != "mean":
        return result
    counts = g.full(x.sizes(), include_self, np.int32)
    counts = _scatter_elements(g, counts, index, g.full(sizes, 1, np.int32), axis, "add")
    counts = g.Max(counts, 1).astype(x.dtype)
    rounds_down = x.dtype.kind == "i" and not paddle_before(3, 3)  # Older kernels round towards zero.
    return floor_divide(g, result, counts) if rounds_down else result / counts
