import paddle
import pytest

from tests.oracle import bools, case, check, floats, ints

OFFSETS = (-4, -1, 0, 2)


def triangles(x):
    return [function(x, offset) for function in (paddle.tril, paddle.triu) for offset in OFFSETS]


def diagonals(x):
    return [paddle.diagonal(x, offset, *axes) for offset in OFFSETS for axes in ((0, 1), (-1, 0))]


def embedded(x):
    return [paddle.diag_embed(x, offset, *axes) for offset in OFFSETS for axes in ((-2, -1), (2, 0))]


def filled(x):
    return [paddle._C_ops.fill_diagonal(x, 9.0, offset, wrap) for offset in (-1, 0, 1) for wrap in (False, True)]


def filled_from(x, y):
    return paddle._C_ops.fill_diagonal_tensor(x, y, 1, 0, 2), paddle._C_ops.fill_diagonal_tensor(x, y, -1, 2, 0)


def eyes(x):
    rows = paddle.shape(x)[0]
    return paddle.eye(rows), paddle.eye(rows, 2, dtype="int64"), paddle.eye(2, 3) * x.sum()


CASES = [
    case("triangles", triangles, floats(2, 3, 4), dynamic="all"),
    case("triangles_bool", triangles, bools(3, 4)),
    case("triangles_int32", triangles, ints(3, 4, dtype="int32")),
    case("triangle_indices", lambda x: (paddle.tril_indices(3, 4, -1) + x, paddle.triu_indices(4, 3, 1) + x), ints()),
    case("diagonal", diagonals, floats(5, 3, 4), more=[(floats(2, 6, 3),)], dynamic="all"),
    case("diag_of_matrix", lambda x: [paddle.diag(x, offset) for offset in OFFSETS], floats(5, 3), dynamic=()),
    case("diag_of_vector", lambda x: [paddle.diag(x, offset, 2) for offset in OFFSETS], ints(3), more=[(ints(1),)]),
    case("diag_then_sizes", lambda x: paddle.diag(x, 2).roll(1, 0).flatten(), floats(3), more=[(floats(5),)]),
    case("diag_embed", embedded, floats(2, 3), dynamic="all"),
    case("fill_diagonal", filled, floats(8, 3), more=[(floats(2, 3),), (floats(3, 3),)]),
    case("fill_diagonal_tensor", filled_from, floats(3, 2, 5), floats(2, 3), dynamic=()),
    case("eye", eyes, floats(3), more=[(floats(1),)]),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
