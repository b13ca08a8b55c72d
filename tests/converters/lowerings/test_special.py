import numpy as np
import paddle
import pytest

from tests.oracle import case, check, floats


def gamma(x):
    return paddle.lgamma(x), paddle.gammaln(x.abs()), paddle.digamma(x), *(paddle.polygamma(x, n) for n in (1, 2, 4))


def bessel(x):
    return paddle.i0(x), paddle.i0e(x), paddle.i1(x), paddle.i1e(x)


def in_dtype(dtype):
    x = floats(2, 50, low=-1, high=1, dtype=dtype)
    edges = np.resize(np.array([np.nan, 0, 1, -1, 2, -2, 0.999999], dtype), (1, 50))
    return [
        case(f"erf_{dtype}", lambda x: (paddle.erf(x), paddle.erfinv(x)), x, more=[(x * 7,), (x * 1e-5,), (edges,)]),
        case(f"gamma_{dtype}", gamma, x * 6, more=[(x + 1.5,), (x * 400 + 401,), (x * 0.01,), (edges,), (x[:0],)]),
        case(f"bessel_{dtype}", bessel, x * 3, more=[(x + 15,), (x * 60,), (x * 1e-9,), (edges,)]),
    ]


CASES = [*in_dtype("float32"), *in_dtype("float64"), case("zero_d", gamma, np.array(0.7, "float32"))]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
