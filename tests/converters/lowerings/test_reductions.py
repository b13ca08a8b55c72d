import numpy as np
import paddle
import pytest
from paddle import _C_ops as ops

from tests.oracle import bools, case, check, floats, ints, legacy_op, since

X = floats(2, 4, 5)
ODD = np.array([[1, np.nan, 2], [np.nan, 1, 2], [1, 2, np.nan], [np.inf, -np.inf, 0], [-np.inf] * 3], "float32")
LARGE = np.array([[2**31 + 5, 7, 2**32 - 1, 3, 2**53 + 1, 1, 9, 2**31] * 4, [2**31 + 5, 7, 2**32 - 1, 3] * 8])
BASIC = (paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.amax, paddle.amin, paddle.prod)


def each(*functions, axes=(None, -1, [0, 2])):
    return lambda x: [f(x, axis=axis, keepdim=keep) for f in functions for axis in axes for keep in (False, True)]


def norms(x):
    return [paddle.linalg.vector_norm(x, p, axis) for p in (0, 1, 2, 3, -0.5, np.inf, -np.inf) for axis in (1, None)]


def sums_with_dtype(x):
    return [x.sum(1, dtype=dtype) for dtype in ("float64", "int64", "int32")]


def moments(x):
    return ops.var(x, [1], False, True, 1), ops.std(x, [], True, False, 2)


def fused(x):
    return ops.variance(x, [0, 2], True), ops.mean_all(x), ops.l1_norm(x), ops.squared_l2_norm(x)


def capped(x):
    return ops.clip_by_norm(x, 3.0), ops.clip_by_norm(x, 99.0), paddle.renorm(x, 1, 1, 9.5), paddle.renorm(x, 3, -1, 2)


def legacy(x):
    reductions = [
        legacy_op(f"reduce_{name}", {"X": x}, dim=dim, keep_dim=True, reduce_all=not dim)
        for name in ("sum", "mean", "max", "min", "prod")
        for dim in ([1], [])
    ]
    return *reductions, legacy_op("mean", {"X": x})


CASES = [
    case("float32", each(*BASIC, paddle.logsumexp), X, dynamic="all", more=[(floats(1, 1, 3),)]),
    case("float64_static", each(*BASIC, paddle.logsumexp), X.astype("float64"), dynamic=()),
    case("int64", each(*BASIC), ints(2, 4, 5, low=-3, high=9), dynamic=(0, 2)),
    case("int32_static", each(*BASIC), ints(2, 4, 5, low=1, high=9, dtype="int32"), dynamic=()),
    case("large_int64", each(*BASIC, axes=(0, 1)), LARGE),
    case("zero_d", each(*BASIC, paddle.logsumexp, axes=(None, 0)), np.array(1.5, "float32")),
    case("nan_and_inf", each(*BASIC, paddle.logsumexp, axes=(0, 1)), ODD),
    case("nansum", lambda x: ops.nansum(x, [1], None, False), ODD, marks=since(3, 3)),
    case("nanmean", lambda x: paddle.nanmean(x, 1), ODD),
    case("empty", each(paddle.sum, paddle.mean, paddle.prod, paddle.logsumexp), X, more=[(X[:0],)]),
    case("empty_int64", each(paddle.sum, paddle.prod), ints(2, 4, 5), more=[(ints(0, 4, 5),)]),
    case("bool", each(paddle.all, paddle.any, paddle.sum), bools(2, 2, 2), more=[(bools(0, 2, 2),)]),
    case("sum_dtype", sums_with_dtype, X * 3),
    case("axis_at_run_time", lambda x, a: (x.sum(a), x.max(a, keepdim=True)), X, np.array([1]), dynamic=[(0,), ()]),
    case("reduce_as", lambda x, y: paddle.reduce_as(x, y), X, floats(4, 1), dynamic=()),
    case("reduce_as_dynamic", paddle.reduce_as, X, floats(4, 1), dynamic="all", more=[(X, floats(1, 5))]),
    case("p_norm", norms, X, more=[(X.round(),), (X[:0],)]),
    case("p_norm_float64", norms, X.astype("float64")),
    case("frobenius", lambda x: [paddle.linalg.norm(x, "fro", [0, 2], keep) for keep in (False, True)], X),
    case("dist", lambda x, y: [paddle.dist(x, y, p) for p in (0, 1, 2, 2.5, np.inf, -np.inf)], X, floats(4, 1)),
    case("moments", moments, X, marks=since(3, 3)),
    case("fused", fused, X),
    case("capped", capped, X),
    case("legacy", legacy, X, legacy=True),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
