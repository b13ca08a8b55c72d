import numpy as np
import paddle
import pytest

from tests.oracle import case, check, floats, ints, legacy_op, since

X = floats(2, 3)


def numbers(dtype, *rows):
    return [tuple(np.array(number, dtype) for number in row) for row in rows]


def constants(x):
    values = ((0.1, "float64"), (float("-inf"), "float32"), (-3, "int8"), (2**40, "int64"), (True, "bool"))
    return x * 2, [paddle.full([2], value, dtype) for value, dtype in values], paddle.assign(np.array([[1, 2**60 + 1]]))


def alike(x):
    return (
        paddle.zeros_like(x),
        paddle.ones_like(x, "bool"),
        paddle.full_like(x, 2.7, "int32"),
        paddle.full_like(x, 0.1),
    )


def of_runtime_shape(x):
    sizes = paddle.shape(x)
    return (
        paddle.ones(sizes),
        paddle.full([sizes[0], 2], 7, "int64"),
        paddle.full([2], x.sum()),
        paddle.zeros(sizes[:1]),
    )


def overwritten(x):
    return paddle._C_ops.fill(paddle.empty_like(x), 2.0), paddle._C_ops.fill(paddle.empty(paddle.shape(x)), 3.0)


def batch_like(x):
    attrs = {"shape": [2, -1], "value": 1.5, "dtype": 5, "input_dim_idx": 0, "output_dim_idx": 1}
    return legacy_op("fill_constant_batch_size_like", {"Input": x}, **attrs)


def ranges(dtype):
    return lambda *bounds: paddle.arange(*bounds, dtype=dtype)


def spaces(start, stop, count):
    dtypes = "float32", "float64", "int64"
    return [paddle.linspace(start, stop, count, dtype) for dtype in dtypes], paddle.logspace(start, stop, count, 2)


WHOLE = numbers("int64", (0, 5, 1), (7, -3, -3), (2, 2, 1), (2**60, 2**60 + 3, 2))
FRACTIONS = [(0, 1, 0.1), (0, 0.3, 0.1), (1, 1.3, 0.1), (0, 0.6, 0.2), (0, 2.1, 0.3), (2, -1, -0.7), (0, 0.09, 0.01)]
SINGLES, DOUBLES = numbers("float32", *FRACTIONS), numbers("float64", *FRACTIONS)
SPANS = [(np.float32([a]), np.float32([b]), np.int32([n])) for a, b, n in ((0, 10, 8), (5.5, -9, 15), (3, 4, 1))]

CASES = [
    case("constants", constants, X),
    case("alike", alike, X, more=[(floats(0, 3),)]),
    case("runtime_shape", of_runtime_shape, X, more=[(floats(0, 3),)]),
    case("empty_then_fill", overwritten, X),
    case("batch_size_like", batch_like, X, more=[(floats(5, 3),)], legacy=True),
    case("arange_int", ranges("int64"), *WHOLE[0], more=WHOLE[1:]),
    case("arange_float32", ranges("float32"), *SINGLES[0], more=SINGLES[1:]),
    case("arange_float64", ranges("float64"), *DOUBLES[0], more=DOUBLES[1:]),
    case("arange_numbers", lambda x: (x * 2, [paddle.arange(*row, dtype="float32") for row in FRACTIONS]), X),
    case("arange_mixed", lambda n: (paddle.arange(n, dtype="float32"), paddle.arange(0, n, 0.5, "float32"),
                                    paddle.arange(0.5, n, 1.5, "int32")), ints(low=4)),
    case("arange_to_int", lambda x: (x * 2, paddle.arange(0.5, 7.7, 1.5, "int64")), X),
    case("range", lambda x: (x * 2, paddle.range(1, 7, 2), [paddle.range(*row) for row in FRACTIONS]), X,
         marks=since(3, 2)),
    case("spaces", spaces, *SPANS[0], more=SPANS[1:], dynamic=()),
]  # fmt: skip


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
