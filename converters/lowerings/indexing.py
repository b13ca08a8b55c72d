"""Reading a tensor at positions that other tensors give."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import declared, flattened, known_int
from converters.lowerings.registry import lowering
from converters.paddle_model.program import Op


def as_index(index: Var) -> Var:
    """Paddle accepts a column where it asks for a vector."""
    return index.reshape(-1) if index.rank > 1 else index


@lowering("gather")
def gather(g: Builder, x: Var, index: Var, axis: Var) -> Var:
    return g.Gather(x, as_index(index), axis=known_int(axis, "the axis"))


@lowering("index_select")
def index_select(g: Builder, x: Var, index: Var, *, axis: int) -> Var:
    return g.Gather(x, flattened(g, index), axis=axis)


@lowering("gather_nd")
def gather_nd(g: Builder, x: Var, index: Var) -> Var:
    if index.shape[-1] == 0:
        return x.expand(index.sizes(0, -1), x.sizes())
    return g.GatherND(x, index.astype(np.int64))


@lowering("take_along_axis")
def take_along_axis(g: Builder, x: Var, index: Var, *, axis: int) -> Var:
    return g.GatherElements(x, index, axis=axis)


@lowering("masked_select")
def masked_select(g: Builder, x: Var, mask: Var) -> Var:
    return g.Compress(x.expand(mask.sizes()).reshape(-1), mask.expand(x.sizes()).reshape(-1), axis=0)


@lowering("embedding", "embedding_with_scaled_gradient")
def embedding(g: Builder, ids: Var, table: Var, *, padding_idx: int, op: Op) -> Var:
    if declared(op.results[0]).rank == ids.rank > 0:  # Paddle 1's lookup_table takes ids with a last axis of size 1.
        ids = ids.squeeze(-1)
    ids = ids if ids.dtype in (np.int32, np.int64) else ids.astype(np.int64)
    rows = g.Gather(table, ids)
    if padding_idx == -1 or (table.const is not None and not table.const[padding_idx].any()):
        return rows
    return g.Where(g.Equal(ids, padding_idx)[..., None], 0, rows)


@lowering("one_hot")
def one_hot(g: Builder, x: Var, classes: Var) -> Var:
    return g.Equal(x.astype(np.int64)[..., None], g.arange(classes))


@lowering("multiplex")
def multiplex(g: Builder, choices: list[Var], index: Var) -> Var:
    """Row i comes from the tensor that index[i] names."""
    index = index.astype(np.int64).reshape(-1, 1)
    stacked = g.Concat(*(x[None] for x in choices), axis=0)
    return g.GatherND(stacked, g.Concat(index, g.arange(index.size(0))[:, None], axis=1))


@lowering("shard_index")
def shard_index(g: Builder, x: Var, *, index_num: int, nshards: int, shard_id: int, ignore_value: int) -> Var:
    shard_size = -(-index_num // nshards)
    return g.Where(g.Equal(x / shard_size, shard_id), x % shard_size, ignore_value)
