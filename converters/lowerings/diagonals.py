"""Diagonals and triangles of matrices."""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.paddle_model.program import Op


@lowering("tril", "triu")
def triangle(g: Builder, x: Var, *, diagonal: int, op: Op) -> Var:
    return g.Trilu(x, g.const(diagonal), upper=int(op.name == "triu"))


@lowering("tril_indices")
def tril_indices(g: Builder, *, rows: int, cols: int, offset: int) -> Var:
    return g.const(np.stack(np.tril_indices(rows, offset, cols)))


@lowering("triu_indices")
def triu_indices(g: Builder, *, row: int, col: int, offset: int) -> Var:
    return g.const(np.stack(np.triu_indices(row, offset, col)))


def _diagonal_mask(g: Builder, rows: Var, columns: Var, offset: int) -> Var:
    return g.Equal(g.arange(rows)[:, None] + offset, g.arange(columns))


@lowering("eye")
def eye(g: Builder, rows: Var, columns: Var) -> Var:
    rows, columns = rows.scalar().astype(np.int64), columns.scalar().astype(np.int64)
    return _diagonal_mask(g, rows, g.Where(columns < 0, rows, columns), 0)


def _matrix_last(rank: int, first: int, second: int) -> list[int]:
    """The permutation that moves two axes to the end."""
    matrix = [first % rank, second % rank]
    return [axis for axis in range(rank) if axis not in matrix] + matrix


@lowering("diagonal")
def diagonal(g: Builder, x: Var, *, offset: int, axis1: int, axis2: int) -> Var:
    x = x.transpose(*_matrix_last(x.rank, axis1, axis2))
    rows, columns, top, left = x.size(-2), x.size(-1), max(-offset, 0), max(offset, 0)
    steps = g.arange(g.Min(rows - top, columns - left))
    return g.Gather(x.reshape(x.sizes(0, -2), rows * columns), (steps + top) * columns + steps + left, axis=-1)


def _on_diagonal(g: Builder, values: Var, background: Var, rows: Var, columns: Var, offset: int) -> Var:
    """Matrices with the last axis of `values` along a diagonal, and `background` elsewhere."""
    top = max(-offset, 0)
    by_row = g.Pad(values, g.ints(top, g.Max(rows - top - values.size(-1), 0)), None, [-1])[..., :rows, None]
    return g.Where(_diagonal_mask(g, rows, columns, offset), by_row, background)


def _square(g: Builder, values: Var, offset: int, padding: float) -> Var:
    side = values.size(-1) + abs(offset)
    return _on_diagonal(g, values, g.const(padding).astype(values.dtype), side, side, offset)


@lowering("diag")
def diag(g: Builder, x: Var, *, offset: int, padding_value: float) -> Var:
    if x.rank == 2:
        return diagonal(g, x, offset=offset, axis1=0, axis2=1)
    return _square(g, x if x.rank else x.reshape(1), offset, padding_value)


@lowering("diag_embed")
def diag_embed(g: Builder, x: Var, *, offset: int, dim1: int, dim2: int) -> Var:
    return _square(g, x, offset, 0.0).transpose(*np.argsort(_matrix_last(x.rank + 1, dim1, dim2)).tolist())


@lowering("fill_diagonal_tensor")
def fill_diagonal_tensor(g: Builder, x: Var, values: Var, *, offset: int, dim1: int, dim2: int) -> Var:
    order = _matrix_last(x.rank, dim1, dim2)
    x = x.transpose(*order)
    values = values.reshape(diagonal(g, x, offset=offset, axis1=-2, axis2=-1).sizes())
    return _on_diagonal(g, values, x, x.size(-2), x.size(-1), offset).transpose(*np.argsort(order).tolist())


@lowering("fill_diagonal")
def fill_diagonal(g: Builder, x: Var, *, value: float, offset: int, wrap: bool) -> Var:
    """With `wrap`, a tall matrix starts its diagonal again after each square and one blank row."""
    if x.rank != 2:
        raise Decline("it fills the diagonal of a tensor that is not a matrix")
    columns = x.size(1)
    column = g.arange(x.size(0))[:, None]
    column = column % (columns + 1) if wrap else column
    mask = g.Equal(column + offset, g.arange(columns)) & (column < columns)
    return g.Where(mask, g.const(value).astype(x.dtype), x)
