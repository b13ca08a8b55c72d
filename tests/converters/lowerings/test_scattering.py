import numpy as np
import paddle
import pytest

from tests.oracle import bools, case, check, floats, ints, since

X, CUBE, ROWS = floats(5, 3), floats(3, 4, 2), np.array([3, 0, 3, 1])
REDUCTIONS = ("assign", "add", "mul", "mean", "amax", "amin")


def scatters(x, index, updates):
    return [paddle.scatter(x, index, updates, overwrite) for overwrite in (True, False)]


def puts(x, *indices_and_value):
    *indices, value = indices_and_value
    return [paddle.index_put(x, indices, value, accumulate) for accumulate in (False, True)]


def puts_along(x, index, values):
    return [
        paddle.put_along_axis(x, index, values, 0, reduce, include_self)
        for reduce in REDUCTIONS
        for include_self in (True, False)
    ]


def puts_part(x, index, values):
    added = paddle.put_along_axis(x, index, values, -1, "add", broadcast=False)
    return added, paddle.put_along_axis(x, index[:1], 9.0, 1)


def puts_narrow(x, index, values):
    return paddle.put_along_axis(x, index, values, 0, "add", broadcast=False)


def index_edits(x, index):
    return paddle.index_add(x, index, -2, x * 2), paddle.index_fill(x, index, 1, 7)


CASES = [
    case("scatter", scatters, X, ROWS, floats(4, 3), more=[(X, ROWS[:0], floats(0, 3))]),
    case("scatter_vector", scatters, ints(5), ROWS[:, None].astype("int32"), ints(4)),
    case("scatter_spare_updates", scatters, X, ROWS[:2], floats(4, 3)),
    case("scatter_vector_spare_updates", scatters, floats(5), ROWS[:2], floats(4)),
    case("scatter_one_row", scatters, X, np.array(2), floats(3), dynamic=()),
    case("scatter_nd_add", paddle.scatter_nd_add, CUBE, ints(9, 2, high=3), floats(9, 2),
         more=[(CUBE, np.array([[-1, -1]]), floats(1, 2))]),
    case("scatter_nd_add_rows", paddle.scatter_nd_add, X, ints(2, 4, 1, dtype="int32"), floats(2, 4, 3)),
    case("scatter_nd_add_whole", paddle.scatter_nd_add, X, ints(2, 0), floats(2, 5, 3), dynamic=()),
    case("scatter_nd", lambda index, updates: paddle.scatter_nd(index, updates, [5, 5]), ints(9, 2), floats(9)),
    case("index_add", index_edits, CUBE, ROWS, dynamic=[(0,), ()]),
    case("index_put", puts, CUBE, ints(5, 1, high=3), np.array([-1, 0, 0], "int64"), floats(2)),
    case("index_put_rows", puts, X, ROWS, floats(4, 3)),
    case("index_put_mask", puts, CUBE, bools(3, 4), floats(1), dynamic=()),
    case("index_put_mask_rows", puts, CUBE, bools(3, 4), floats(2), more=[(CUBE, np.zeros((3, 4), bool), floats(2))]),
    case("masked_scatter", paddle.masked_scatter, X, bools(5, 3), floats(20), dynamic=()),
    case("put_along_axis", puts_along, X, ints(4, 3, high=3), floats(4, 3), dynamic=()),
    case("put_along_axis_int", puts_along, ints(5, 3, low=-9), ints(4, 3, high=3), ints(4, 3, low=-9), dynamic=()),
    case("put_along_axis_part", puts_part, X, ints(2, 2, high=3), floats(4, 3), dynamic=()),
    case("put_along_axis_narrow", puts_narrow, CUBE, ints(2, 3, 1, high=3), floats(2, 3, 1), dynamic=(),
         marks=since(3, 3, "it writes with the strides of the index")),
]  # fmt: skip


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
