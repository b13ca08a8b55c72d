"""Expressions over the counts of rows that stand for a LoD."""

from __future__ import annotations

from converters.paddle_model.legacy.writing import Tensor


def offsets(rows: Tensor) -> Tensor:
    """For [2, 0, 1], [0, 2, 2, 3]."""
    return rows.writer.ints(0, rows.apply("cumsum"))


def owners(x: Tensor) -> Tensor:
    """Each row's image or sequence: for counts [2, 0, 1], [0, 0, 2]."""
    is_past = x.writer.arange(x.size(0)).unsqueeze(1) >= x.rows().apply("cumsum")
    return is_past.astype("int32").reduce("sum", 1).squeeze(1)


def positions_where(mask: Tensor) -> Tensor:
    return mask.writer.op("where_index", Condition=mask).declared([-1, 1], "int64").squeeze(1)


def stable_order(keys: Tensor) -> Tensor:
    return keys.writer.results("argsort", X=keys, stable=True)["Indices"][0].declared([-1], "int64")


def padded(x: Tensor, filler: Tensor, width: Tensor | None = None) -> Tensor:
    """[sequence, step, ...], with `filler` after each sequence's end."""
    w, rows = x.writer, x.rows()
    steps = w.arange(width or rows.reduce("max", 0))
    is_inside = (steps < rows.unsqueeze(1)).astype("int32")
    index = (offsets(rows)[:-1].unsqueeze(1) + steps + 1) * is_inside
    first = w.full([1, *_row_sizes(x, 1)], 0, x.dtype) + filler
    return w.concat([first, x], 0).take(index.reshape(-1)).reshape(index.size(0), index.size(1), *_row_sizes(x, 1))


def unpadded(x: Tensor, rows: Tensor) -> Tensor:
    is_inside = x.writer.arange(x.size(1)) < rows.unsqueeze(1)
    return x.reshape(-1, *_row_sizes(x, 2)).take(positions_where(is_inside.reshape(-1))).with_rows(rows)


def _row_sizes(x: Tensor, first: int) -> list[int | Tensor]:
    return [x.size(axis) if x.shape[axis] < 0 else x.shape[axis] for axis in range(first, x.rank)]


def is_empty(x: Tensor) -> Tensor:
    """1 if it has no rows, else 0."""
    return 1 - x.size(0).at_most(1)


def or_minus_one(x: Tensor) -> Tensor:
    """Paddle 1.x had no empty tensors. Its operators give [[-1]] in place of an empty matrix."""
    w, empty = x.writer, is_empty(x)
    width = x.size(1)
    return w.concat([x, w.full([empty, width], -1, x.dtype)], 0)[:, : width - (width - 1) * empty]
