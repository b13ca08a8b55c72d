import numpy as np
import paddle
import pytest

from tests.oracle import case, check, export, floats, ints, legacy_op, plain_graph, since

X, Y = floats(3, 4), floats(4, seed=1)
N, M = ints(3, 4, low=-9, high=9), np.array([3, -2, 5, -7])
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.5], "float32")
# Values that float64 cannot hold, and values whose low 32 bits look negative.
HUGE = np.array([2**60 + 1, -(2**60) - 3, 2**31 + 5, 2**32 - 1, -(2**31) - 7, 16777219, 3, 2**31])


def basic(x, y):
    return x + y, x - y, x * y, paddle.divide(x, y), paddle.maximum(x, y), paddle.minimum(x, y)


def divisions(x, y):
    return paddle.floor_divide(x, y), paddle.remainder(x, y)


def truncated_division(x, y):
    return paddle._C_ops.trunc_divide(x, y)


def scales(x):
    return x * 3, (x + 1) * 2, 2 - x, paddle.scale(x, 2.7, -1.5), paddle.scale(x, 0.1, 3.3, bias_after_scale=False)


def selections(x, y):
    return paddle.maximum(x, y), paddle.minimum(x, y), paddle.fmax(x, y), paddle.fmin(x, y), paddle.heaviside(x, y)


def along_axis(x, y):
    kinds = ("add", "sub", "mul", "div", "max", "min", "pow", "mod", "floordiv")
    return [legacy_op(f"elementwise_{kind}", {"X": x, "Y": y}, axis=1) for kind in kinds]


CASES = [
    case("basic", basic, X, Y, more=[(floats(0, 4), Y)]),
    case("basic_0d", basic, floats(), floats(seed=1)),
    case("basic_float64", basic, X.astype("float64"), Y.astype("float64")),
    case("basic_int32", basic, N.astype("int32"), M.astype("int32")),
    case("basic_huge", basic, HUGE, np.array([7])),
    case("narrow", lambda x: (x + x, x * 3), ints(3, 4, high=255, dtype="uint8")),
    case("bool", lambda x, y: (paddle.add(x, y), paddle.multiply(x, y)), X > 0, Y > 0),
    case("legacy_axis", along_axis, floats(2, 3, 4, low=0.1), floats(3), more=[(floats(1, 3, 4, low=0.1), floats(3))],
         dynamic=[(0,), ()], legacy=True),
    case("legacy_axis_dynamic", along_axis, floats(2, 3, 4, 5, low=0.1), floats(3, 4), dynamic="all", legacy=True),
    case("divisions", divisions, X * 5, Y, more=[(np.ones((1, 4), "float32"), np.float32([0.1, -0.1, 0, 0.5]))]),
    case("divisions_special", lambda x: divisions(x[:, None], x), SPECIAL),
    case("divisions_int", divisions, N, M),
    case("divisions_huge", divisions, HUGE, np.array([10]), more=[(HUGE, np.array([-7]))]),
    case("trunc_divide", truncated_division, X * 5, Y, marks=since(3, 3),
         more=[(np.ones((1, 4), "float32"), np.float32([0.1, -0.1, 0, 0.5]))]),
    case("trunc_divide_special", lambda x: truncated_division(x[:, None], x), SPECIAL, marks=since(3, 3)),
    case("trunc_divide_int", truncated_division, N, M, marks=since(3, 3)),
    case("trunc_divide_huge", truncated_division, HUGE, np.array([10]), more=[(HUGE, np.array([-7]))],
         marks=since(3, 3)),
    case("scale", scales, X),
    case("scale_float64", scales, X.astype("float64")),
    case("scale_int", scales, HUGE // 4),
    case("scale_by_tensor", lambda x, s: paddle.scale(x, s, 0.5), floats(), floats(1)),
    case("increment", lambda x, n: (paddle.increment(x * 2, 0.5), paddle.increment(n * 2, 3)), floats(), ints()),
    case("clip", lambda x: (x.clip(-1, 0.5), x.clip(min=0), x.clip(max=0)), SPECIAL),
    case("clip_by_tensors", lambda x, low: x.clip(low, low + 1), X, floats(1)),
    case("clip_int", lambda x: (x.clip(0, 2**33), x.clip(min=4), x.astype("int32").clip(max=4)), HUGE),
    case("pow", lambda x, y: (x**2, x**0.5, x**-1.5, x**0, x**y, 2**x), X, Y),
    case("pow_int", lambda x, y: (x**2, x**3, x**5, paddle.pow(x, y)), np.array([[0], [-1], [1], [3]]), M),
    case("selections", lambda x: selections(x[:, None], x), SPECIAL),
    case("selections_int", selections, N, M),
    case("copysign", lambda x: paddle.copysign(x[:, None], x[1:]), SPECIAL),
    case("copysign_int", paddle.copysign, N, M),
    case("lerp", lambda x, y: (paddle.lerp(x, y, 0.3), paddle.lerp(y, x, x[:, :1])), X, Y),
    case("add_n", lambda x, n: (paddle.add_n([x, x * 2, x]), paddle.add_n([n, n]), paddle.add_n(x)), X, N),
    case("cast", lambda x: [x.astype(to) for to in ("bool", "int8", "int32", "int64", "float16", "float64")], X * 9),
]  # fmt: skip


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: x * 2, ["Mul"]), (lambda x: (x + 2).tanh(), ["Add", "Tanh"]), (lambda x: x / x, ["Div"])],
)
def test_adds_no_needless_nodes(tmp_path, function, expected):
    graph = plain_graph(export(tmp_path, function, X))
    assert [node.op_type for node in graph if node.op_type != "Identity"] == expected
