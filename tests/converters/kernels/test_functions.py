"""Each elementwise function, against float64, from the smallest numbers to the largest."""

import math

import numpy as np
import pytest

from converters.kernels.functions import FUNCTIONS
from tests.converters.kernels.harness import GPU_TARGETS, TARGETS, Fused, graph_of

erf = np.vectorize(math.erf)
sizes = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 110, 22000)])
X = np.resize(np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan]), (1, 16, 3130, 1)) + 0  # With no -0.
Y = np.roll(X, 7777)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


EXACT = {
    "Add": lambda x: x + Y, "Sub": lambda x: x - Y, "Mul": lambda x: x * Y, "Div": lambda x: x / Y,
    "Max": lambda x: np.maximum(x, Y), "Min": lambda x: np.minimum(x, Y), "PRelu": lambda x: np.where(x < 0, x * Y, x),
    "Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt, "Round": np.rint, "Floor": np.floor, "Sign": np.sign,
    "Reciprocal": np.reciprocal, "Relu": lambda x: np.maximum(x, 0), "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
    "LeakyRelu": lambda x: np.where(x < 0, x * 0.01, x), "Clip": lambda x: x,
    "Exp": np.exp, "Sigmoid": sigmoid, "Tanh": np.tanh, "Erf": erf, "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}  # fmt: skip
# These subtract nearly equal numbers, in Paddle too, so their error is a share of the operand.
CANCELLING = {
    "HardSigmoid": lambda x: np.clip(x * 0.2 + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
}
OPERATORS = [name for name in FUNCTIONS if not name.startswith("Where")]  # Those are among the layers' tests.
BINARY = ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")


def test_every_function_has_a_row():
    assert {*EXACT, *CANCELLING} == set(OPERATORS)


@pytest.mark.parametrize("target", TARGETS + GPU_TARGETS)
def test_digits_and_special_values(target):
    def network(g, x, y):
        inside = g.Conv(x, np.ones((16, 1, 1, 1), "f"), group=16)
        return [g.emit(name, inside, *[y] * (name in BINARY)) for name in OPERATORS]

    fused = Fused(graph_of(network, X.shape, X.shape), target)
    assert fused.left == ["Region"]
    for name, got in zip(OPERATORS, fused.run([X, Y])):
        with np.errstate(all="ignore"):
            want = (EXACT | CANCELLING)[name](X.astype(np.float64)).astype("f")
            slack = np.nan_to_num(np.minimum(np.abs(X), 8) * 2e-7) * (name in CANCELLING) + 1e-35
            wrong = ~np.isclose(got, want, rtol=2e-6, atol=slack, equal_nan=True)
        assert not wrong.any(), (name, X[wrong][:4], got[wrong][:4], want[wrong][:4], wrong.sum())
