import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from paddle import _C_ops, linalg

from tests.oracle import case, check, export, floats, plain_graph, session_for, since

A, B, TALL = floats(2, 4, 4), floats(2, 4, 3), floats(2, 5, 3)
LARGER = floats(3, 17, 17) + 4 * np.eye(17, dtype="float32")[::-1]
SPD = A @ A.transpose(0, 2, 1) + np.eye(4, dtype="float32") + np.triu(A, 1) / 10
SINGULAR = np.array([[[1, 2], [2, 4]]], "float32")


def square(a):
    return linalg.inv(a), linalg.det(a), linalg.det(a[0]), linalg.inv(a[0])


def solves(a, b):
    return linalg.solve(a, b), linalg.solve(a[0], b), linalg.solve(a, b[0, :, 0]), linalg.solve(a, b[:1])


def triangular(a, b):
    flags = [(upper, transpose, unit) for upper in (0, 1) for transpose in (0, 1) for unit in (0, 1)]
    return [linalg.triangular_solve(a[0], b, *map(bool, options)) for options in flags]


def cholesky(a, b):
    return [(linalg.cholesky(a, upper), linalg.cholesky_solve(b, a[0], upper)) for upper in (False, True)]


def lu(a):
    packed, pivots, info = linalg.lu(a, get_infos=True)
    return packed, pivots, info, linalg.lu_unpack(packed, pivots)


def qr(a):
    return linalg.qr(a), linalg.qr(a, "complete"), linalg.qr(a, "r")


CASES = [
    case("square", square, A, more=[(floats(1, 4, 4),)]),
    case("square_float64", square, A.astype("float64")),
    case("any_size", lambda a: linalg.inv(a), A, dynamic="all", more=[(LARGER,), (A[:, :1, :1],), (A[:0],)]),
    case("singular", lambda a: (linalg.det(a), lu(a)), SINGULAR.astype("float64")),
    case("slogdet_v2", lambda a: _C_ops.slogdet_v2(a), A, more=[(A * 0,)], marks=since(3, 3)),
    case("solve", solves, A, B),
    case("triangular_solve", triangular, SPD, B),
    case("matrix_power", lambda a: [linalg.matrix_power(a, n) for n in (0, 1, 2, 5, -3)], A, dynamic=()),
    case("cholesky", cholesky, SPD, B),
    case("lu_tall", lu, TALL),
    case("lu_wide", lu, floats(3, 5), dynamic=()),
    case("lu_solve", lambda a, b: [linalg.lu_solve(b, *linalg.lu(a), trans) for trans in "NT"], A, B, dynamic=()),
    case("qr_tall", qr, TALL, more=[(np.triu(TALL),)]),
    case("qr_wide", qr, floats(3, 5, dtype="float64"), dynamic=()),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_a_singular_matrix_fails_as_in_paddle(tmp_path, function):
    session = session_for(plain_graph(export(tmp_path, function, SINGULAR)))
    with pytest.raises(Fail, match="a matrix is"):
        session.run(None, {"x0": SINGULAR})
