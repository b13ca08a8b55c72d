import numpy as np
import paddle
import pytest

from tests.oracle import bools, case, check, floats, ints

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, 1e-20, 1e-9, 1.0, 1.000001, -2.5], "float32")
HUGE = np.array([2**60 + 1, 2**60, 2**31 + 5, -(2**31) - 7, 7, 0, 2**32 - 1, -1])
X = floats(3, 4)


def compared(x):
    y = x.unsqueeze(1)
    return x == y, x != y, x < y, x <= y, x > y, x >= y


def logical(x, y):
    return paddle.logical_and(x, y), paddle.logical_or(x, y), paddle.logical_xor(x, y), paddle.logical_not(x)


def bitwise(x, y):
    return paddle.bitwise_and(x, y), paddle.bitwise_or(x, y), paddle.bitwise_xor(x, y), paddle.bitwise_not(x)


def shifts(x, y):
    functions = paddle.bitwise_left_shift, paddle.bitwise_right_shift
    return [function(x, y, is_arithmetic) for function in functions for is_arithmetic in (True, False)]


def closeness(x, y):
    options = {}, {"rtol": 0.1, "atol": 0.5, "equal_nan": True}
    return [function(x, y, **option) for function in (paddle.isclose, paddle.allclose) for option in options]


def chosen(mask, x, y):
    return paddle.where(mask, x, y), paddle.masked_fill(x, mask, 1)


CASES = [
    case("floats", compared, SPECIAL),
    case("float64", compared, SPECIAL.astype("float64")),
    case("with_numbers", lambda x: (x == 0, x != 1, x > 0), SPECIAL),
    case("ints", compared, HUGE),
    case("bools", compared, bools(5)),
    case("equal_all", paddle.equal_all, X, X, more=[(X, -X), (X, X[:1]), (X[:0], X[:0])]),
    case("isclose", closeness, SPECIAL, SPECIAL, more=[(SPECIAL, np.roll(SPECIAL, shift)) for shift in (1, -1)]),
    case("logical", logical, bools(3, 4), bools(4)),
    case("logical_on_numbers", logical, SPECIAL, SPECIAL[::-1].copy()),
    case("bitwise_bool", bitwise, bools(3, 4), bools(4)),
    case("bitwise_int", bitwise, HUGE[:, None], HUGE),
    case("bitwise_uint8", bitwise, ints(3, 4, high=255, dtype="uint8"), ints(4, high=255, dtype="uint8")),
    *(
        case(f"shifts_{dtype}", shifts, HUGE[:, None].astype(dtype), np.array([0, 1, 7, 31, 63, 64, -1]).astype(dtype))
        for dtype in ("int8", "uint8", "int32", "int64")
    ),
    case("where", chosen, bools(3, 1), X, floats(4), more=[(bools(0, 1), floats(0, 4), floats(4))]),
    case("where_int", chosen, bools(8), HUGE, -HUGE),
    case("where_bool", paddle.where, bools(3, 4), bools(3, 4, seed=1), bools(3, 4, seed=2)),
    case("fill_with_infinity", lambda x: x.masked_fill(x > 0, float("-inf")), X),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
