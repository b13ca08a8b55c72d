import numpy as np
import paddle
import pytest
from paddle.nn import functional

from tests.oracle import bools, case, check, floats, ints, legacy_op, since, weight

X, TABLE = floats(3, 4, 5), floats(6, 4)


def gathers(x, index):
    return (
        x.gather(index),
        x.gather(index, -1),
        x.gather(index[0], 1),
        x.gather(index[:, None]),
        x.index_select(index, 1),
    )


def gathers_nd(x, index):
    return x.gather_nd(index), x.gather_nd(index[0]), x.gather_nd(index[:, None, :1])


def takes(x, index):
    return paddle.take_along_axis(x, index, -1), paddle.take_along_axis(x, index, -1, broadcast=False)


def takes_narrow(x, index):
    return paddle.take_along_axis(x, index, 0, broadcast=False)


def embeddings(ids):
    table = weight(TABLE)
    return [functional.embedding(ids, table, padding_idx=padding) for padding in (None, 0, -2)]


def old_embedding(ids):
    return legacy_op("lookup_table", {"W": weight(TABLE), "Ids": ids}, padding_idx=1)


CASES = [
    case("gather", gathers, X, np.array([2, 0, 2])),
    case("gather_int32", gathers, ints(3, 4, 5), np.array([1], "int32")),
    case("gather_nothing", lambda x, index: x.gather(index), X, ints(2, high=3), more=[(X, ints(0))]),
    case("gather_nd", gathers_nd, X, ints(4, 2, high=3, dtype="int32"), more=[(X, np.int32([[-1, -2]]))]),
    case("gather_nd_no_coordinates", paddle.gather_nd, TABLE, ints(2, 0), dynamic=()),
    case("take_along_axis", takes, X, ints(1, 4, 2, high=3), dynamic=()),
    case(
        "take_along_axis_narrow",
        takes_narrow,
        X,
        ints(1, 4, 2, high=3),
        dynamic=(),
        marks=since(3, 3, "it reads with the strides of the index"),
    ),
    case(
        "take",
        lambda x, index: [paddle.take(x, index, mode) for mode in ("wrap", "clip")],
        X,
        np.array([-3, 70]),
        dynamic=(),
    ),
    case("index_sample", paddle.index_sample, TABLE, ints(6, 7, high=4, dtype="int32")),
    case("masked_select", paddle.masked_select, X, bools(3, 1, 5), more=[(X, np.zeros((3, 1, 5), bool))]),
    case("embedding", embeddings, ints(2, 9, high=6), more=[(ints(0, 9),)]),
    case("embedding_legacy", old_embedding, ints(2, 9, 1, high=3), legacy=True),
    case("one_hot", lambda x: (functional.one_hot(x, 5), functional.one_hot(x[0, 0], 6)), ints(2, 3, dtype="int32")),
    case(
        "multiplex", lambda x, index: paddle.multiplex([x, -x, x * 2], index), TABLE, ints(6, 1, high=3, dtype="int32")
    ),
    case("shard_index", lambda x: paddle.shard_index(x, 20, 3, 1, -5), ints(12, 1, high=20)),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
