import numpy as np
import paddle
import pytest
from paddle import _C_ops as ops

from tests.oracle import case, check, floats, ints

X = floats(2, 5, 7)
SIZES = [(floats(1, 1, 33),), (floats(3, 8, 2),)]
FLAGS = [(False, False), (True, False), (False, True), (True, True)]
ODD = np.array([[1, np.nan, 2, np.nan], [-np.inf, -np.inf, 90, -200]], "float32")


def sums_and_products(x):
    sums = [ops.cumsum(x, 1, False, *flags) for flags in FLAGS]
    return *sums, *(ops.cumprod(x, -1, *flags) for flags in FLAGS), paddle.cumprod(x, 0)


def log_sums(x):
    return [ops.logcumsumexp(x, 1, False, *flags) for flags in FLAGS]


def extremes(x):
    return paddle.cummax(x, 1), paddle.cummin(x, -1, dtype="int32"), paddle.cummax(x)


CASES = [
    case("dynamic", sums_and_products, X, dynamic="all", more=[*SIZES, (X[:0],)]),
    case("int64", sums_and_products, ints(2, 5, 7, low=1, high=9000), dynamic=()),
    case("flattened", lambda x: (paddle.cumsum(x), paddle.logcumsumexp(x)), X),
    case("zero_d", lambda x: (paddle.cumsum(x), paddle.cumsum(x, 0), paddle.cumprod(x, 0)), np.array(2, "float32")),
    case("logcumsumexp", log_sums, X * 60, dynamic="all", more=SIZES),
    case("logcumsumexp_float64", log_sums, X.astype("float64")),
    case("extremes_with_ties", extremes, X.round(), dynamic="all", more=SIZES),
    case("extremes_int64", extremes, ints(2, 9) * (2**31 + 1)),
    case("nan_and_inf", extremes, ODD),
    case("logcumsumexp_of_inf", log_sums, ODD[1:]),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
