"""Small results keep their digits: a logarithm, a quotient or a ranking would show what a tensor's tolerance hides."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.oracle import export, paddle_outputs, plain_graph, session_for


def everywhere(x):
    return np.ones(x.shape, bool)


def beside_zero(x):
    return paddle.stack([x, paddle.zeros_like(x)], -1)


ELEMENTARY = """exp expm1 log log2 log10 log1p reciprocal sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
logit erfinv digamma i0e i1e stanh""".split()  # noqa: SIM905
ACTIVATIONS = "sigmoid silu swish relu6 softsign softshrink hardsigmoid leaky_relu".split()  # noqa: SIM905

# Each function, and where Paddle's own formula neither cancels nor overflows.
FUNCTIONS = {
    **{name: (getattr(paddle, name), everywhere) for name in ELEMENTARY},
    **{name: (getattr(F, name), everywhere) for name in ACTIVATIONS},
    **{name: (getattr(paddle, name), lambda x: abs(x) < 1e37) for name in ("sqrt", "rsqrt")},
    **{name: (getattr(paddle, name), lambda x: abs(x) < 88) for name in ("i0", "i1")},
    **{name: (getattr(F, name), lambda x: (x > 0) | (x < -0.01)) for name in ("elu", "selu", "celu")},
    **{name: (getattr(F, name), lambda x: x > -3) for name in ("softplus", "mish", "gelu")},
    "erf": (paddle.erf, lambda x: abs(x) > 1e-36),
    "lgamma": (paddle.lgamma, lambda x: (abs(x) < 1e37) & (abs(x - 1) > 1e-5)),
    "gelu_tanh": (lambda x: F.gelu(x, approximate=True), lambda x: x > -3),
    "log_sigmoid": (F.log_sigmoid, lambda x: x < 3),
    "tanhshrink": (F.tanhshrink, lambda x: abs(x) > 0.2),
    "swiglu": (lambda x: paddle._C_ops.swiglu(x, paddle.ones_like(x)), everywhere),
    "softmax": (lambda x: F.softmax(beside_zero(x))[:, 0], lambda x: x > -64),
    "log_softmax": (lambda x: F.log_softmax(beside_zero(x))[:, 0], lambda x: x < 3),
    "power": (lambda x: x**2.5, everywhere),
    "exponential": (lambda x: paddle.full_like(x, 1.7) ** x, everywhere),
}


@pytest.mark.parametrize("dtype, decades, bound", [("float32", 37, 1e-4), ("float64", 300, 1e-7)])
def test_over_the_whole_range(tmp_path, dtype, decades, bound):
    near_one = np.logspace(-15, -1, 30)
    sizes = np.r_[np.logspace(-decades, decades, 600), np.linspace(0.01, 110, 900), np.linspace(700, 750, 150)]
    x = np.outer([1, -1], np.r_[sizes, 1 - near_one, 1 + near_one]).ravel().astype(dtype)
    export(tmp_path, lambda x: [function(x) for function, _ in FUNCTIONS.values()], x)
    results = session_for(plain_graph(tmp_path)).run(None, {"x0": x}), paddle_outputs(tmp_path, {"x0": x})
    for (name, (_, is_accurate)), got, want in zip(FUNCTIONS.items(), *results, strict=True):
        kept = is_accurate(x)
        denormal = np.finfo(dtype).tiny * 1000  # With room for silu's factor.
        np.testing.assert_allclose(got[kept], want[kept], rtol=bound, atol=denormal, err_msg=name)
