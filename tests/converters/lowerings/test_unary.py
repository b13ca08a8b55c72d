import numpy as np
import paddle
import pytest

from tests.oracle import case, check, export, floats, ints, plain_graph, session_for

SMOOTH = ["exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "square", "reciprocal", "abs", "sin", "cos"]
SMOOTH += ["tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "logit"]
STEPS = ["floor", "ceil", "round", "trunc", "sign", "isnan", "isinf", "isfinite"]
EDGES = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5])


def each(*names):
    return lambda x: [getattr(paddle, name)(x) for name in names]


def rounded(x):
    return [*(paddle.round(x, decimals) for decimals in (2, -1)), paddle._C_ops.rint(x)]


def in_dtype(dtype):
    x, edges = floats(3, 40, low=-3, high=3, dtype=dtype), EDGES.astype(dtype)
    others = [(x * 1e-12,), (x * 20,), (np.resize(edges, (1, 40)),), (x[:0],)]
    return [
        # Paddle's vectorised float32 sqrt of infinity is NaN.
        case(
            f"smooth_{dtype}",
            each(*SMOOTH),
            x,
            more=[*others[:2], (np.nan_to_num(others[2][0], nan=np.nan, posinf=9, neginf=-9),)],
        ),
        case(f"unbounded_{dtype}", each(*(name for name in SMOOTH if "sqrt" not in name)), x, more=others[2:]),
        case(f"steps_{dtype}", each(*STEPS), x, more=others),
        case(f"decimals_{dtype}", rounded, x * 30, more=others),
        case(f"logit_clipped_{dtype}", lambda x: paddle.logit(x, 0.1), x, more=others),
        case(f"atan2_{dtype}", paddle.atan2, x, x[::-1], dynamic="all", more=[np.meshgrid(edges, edges)]),
    ]


CASES = [
    *in_dtype("float32"),
    *in_dtype("float64"),
    case("zero_d", each(*SMOOTH, *STEPS), np.array(0.3, "float32")),
    case("float16", each("isnan", "isinf", "isfinite"), EDGES.astype("float16")),
    case("integers", each("square", *STEPS), ints(2, 6, low=-3)),
    case("large_int64", each("abs", "sign", "trunc"), np.array([2**31 + 5, -(2**31) - 4, 2**62 + 1, 0] * 4)),
    case("atan2_integers", paddle.atan2, ints(2, 6, low=-3), ints(2, 6, low=-3, seed=1)),
    case("log2_of_powers", lambda x: paddle.log2(x).floor().astype("int64"), 2 ** np.arange(-20, 40, dtype="float32")),
    case("log2_of_powers_float64", lambda x: paddle.log2(x).floor().astype("int64"), 2.0 ** np.arange(-70, 70)),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_float64_keeps_relative_accuracy_at_every_scale(tmp_path):
    names = {"tan": np.tan, "asin": np.arcsin, "atan": np.arctan, "sinh": np.sinh, "asinh": np.arcsinh}
    names |= {"acosh": np.arccosh, "atanh": np.arctanh, "expm1": np.expm1, "log1p": np.log1p, "acos": np.arccos}
    x = np.outer([1, -1], np.r_[np.logspace(-200, 2, 500), 1 + np.logspace(-14, 0, 30), 1 - np.logspace(-14, -1, 30)])
    results = session_for(plain_graph(export(tmp_path, each(*names), x))).run(None, {"x0": x})
    with np.errstate(all="ignore"):
        for got, (name, function) in zip(results, names.items()):
            np.testing.assert_allclose(got, function(x), rtol=1e-9, err_msg=name)
