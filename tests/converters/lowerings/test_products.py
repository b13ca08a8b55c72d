import numpy as np
import paddle
import pytest
from paddle import _C_ops

from tests.oracle import case, check, export, floats, ints, legacy_op, plain_graph

A, B, V = floats(2, 3, 4), floats(2, 4, 5), floats(4)


def matmuls(a, b, v):
    flipped = paddle.matmul(b, a, True, True), paddle.matmul(a, a[:1], False, True), paddle.matmul(v, b, True)
    flipped += paddle.matmul(b, v, True), b.mT @ v, paddle.matmul(v, a, False, True)
    return a @ b, a @ v, v @ v, a[:, None] @ b, *flipped, paddle.bmm(a, b), paddle.mv(a[0], v), paddle.dot(a[0], a[1])


def accumulated(a, b):
    plain = paddle.addmm(b[0, :1], a[0], b[0], beta=0.5, alpha=2.0), paddle.addmm(b[0, 0], a[0], b[0])
    return *plain, paddle.baddbmm(b[:, :3], a, b, beta=0.0, alpha=-1.0)


def chains(a, b, v):
    orders = [v, b[0], b[1].T, v], [a[0], b[0], b[1].T, a[1].T], [a[0], b[0], b[1].T, v], [v, b[0]], [v, v]
    return [paddle.linalg.multi_dot(factors) for factors in orders]


def einsums(a, b, v):
    pairs = [paddle.einsum(equation, a, b) for equation in ("bij,bjk->bki", "...ij,...jk", "bij,cjk->bc", "bij,bjk->")]
    alone = paddle.einsum("bii->bi", a[..., :3]), paddle.einsum("bij->j", a), paddle.einsum("i,j", v, v)
    return *pairs, *alone, paddle.einsum("bij,bjk,j->ik", a, b, v), paddle.einsum("...ij,...jk", a[:1], b)


def traces(a):
    return [paddle.trace(a, *options) for options in ((), (1, 1, 2), (-1, -1, 0), (9, 1, 2))]


def flattening(a, b):
    whole = _C_ops.matmul_with_flatten(b[:, :1], b[0].T, 1, 1)
    return whole, _C_ops.matmul_with_flatten(a, b.reshape([2, 2, 5, 2]), 2, 2)


def legacy(a, b):
    return [
        legacy_op("matmul", {"X": a, "Y": b}, alpha=0.5),
        legacy_op("matmul", {"X": b, "Y": a}, transpose_X=True, transpose_Y=True),
        legacy_op("mul", {"X": a, "Y": a.reshape([12, 2])}, x_num_col_dims=1, y_num_col_dims=1),
    ]


CASES = [
    case("matmul", matmuls, A, B, V, dynamic=[(0,), (0,), ()]),
    case("matmul_float64", matmuls, *(x.astype("float64") for x in (A, B, V)), dynamic="all"),
    case(
        "matmul_int64",
        lambda a, b: (a @ b, paddle.dot(a[0], a[1])),
        ints(2, 3, 4, high=2**29),
        2**9 * np.eye(4, dtype="int64"),
    ),
    case("matmul_empty", paddle.matmul, A, B, dynamic="all", more=[(A[:0], B[:0]), (A[..., :0], B[:, :0])]),
    case("addmm", accumulated, A, B),
    case("multi_dot", chains, A, B, V, dynamic=()),
    case("einsum", einsums, A, B, V, dynamic=[(0,), (0,), ()]),
    case("einsum_empty", lambda a, b: paddle.einsum("bij,bjk->bki", a, b), A, B, more=[(A[:0], B[:0])]),
    case("kron", lambda a, b, v: (paddle.kron(a, b), paddle.kron(v, a), paddle.kron(a, v[0])), A, B, V),
    case("cross", lambda a, b: paddle.cross(a, b, axis=-2), A, A[::-1]),
    case("cross_first_axis_of_three", paddle.cross, A, A[::-1], more=[(floats(3, 3, 4), floats(3, 3, 4, seed=1))]),
    case("trace", traces, A),
    case("trace_integers", traces, ints(2, 3, 4, dtype="int32"), dynamic="all"),
    case("repeated_output", lambda v: paddle.einsum("i->ii", v), V, dynamic=(), declines="repeats"),
    case("legacy", legacy, A, B, legacy=True, dynamic=()),
    case("matmul_with_flatten", flattening, A, B, dynamic=()),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_a_plain_product_is_one_node(tmp_path):
    graph = plain_graph(export(tmp_path, paddle.matmul, A, B))
    assert [node.op_type for node in graph] == ["MatMul", "Identity"]
