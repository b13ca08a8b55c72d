"""ONNX's elementwise operators on vectors. Each keeps NaN and the infinities, and the digits of small results."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from converters.kernels.arithmetic import WHOLE
from converters.kernels.language import Value, at_least, at_most, choose, clamp, convert, fma, like, on_floats

_LN2_HIGH = 0.693359375  # Few bits, so that its multiples are exact.
_EXP_RANGE = (-104.0, 89.0)  # Beyond it, exp is 0 or infinite in float32.
_ERF_SPLIT, _ERF_LIMIT = 0.9, 4.0


@functools.cache
def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients from the constant up, of a polynomial that is nearly the best."""
    fit = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(map(float, fit.convert(kind=Polynomial).coef))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, term: fma(total, x, term), coefficients[-2::-1], like(x, coefficients[-1]))


def _exp_excess(r: float) -> float:
    return (math.expm1(r) - r) / (r * r) if abs(r) > 1e-6 else 0.5


def _reduced(x: Value) -> tuple[Value, Value]:
    """n, rounded as by WHOLE, and exp(x - n ln 2) - 1."""
    rounded = fma(x, 1 / math.log(2), WHOLE)
    n = rounded - WHOLE
    r = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    return rounded, fma(r * r, _polynomial(r, _fitted(_exp_excess, -0.35, 0.35, 4)), r)


def _power_of_two(n: Value) -> Value:
    """For integers from -126 to 127. Only their low bits count."""
    return convert((n << 23) + (127 << 23), "bitcast", "float")


def exp(x: Value) -> Value:
    rounded, excess = _reduced(clamp(x, *_EXP_RANGE))
    n = convert(rounded, "bitcast", "i32")
    half = n >> 1  # In two steps, so that the result can overflow or fade away as it should.
    first = _power_of_two(half)
    return fma(excess, first, first) * _power_of_two(n - half)


def exp_of_negative(x: Value) -> Value:
    """For x up to 0. What would be too small for a normal float is 0."""
    rounded, excess = _reduced(at_least(x, -88.0))
    power = _power_of_two(convert(rounded, "bitcast", "i32"))
    return fma(excess, power, power)


def _expm1_of_negative(x: Value) -> Value:
    rounded, excess = _reduced(at_least(x, -20.0))
    power = _power_of_two(convert(rounded, "bitcast", "i32"))
    return fma(excess, power, power - 1.0)


def _magnitude(x: Value) -> Value:
    return on_floats("fabs", x)


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(-_magnitude(x))
    return choose(x < 0.0, small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    less_one = _expm1_of_negative(_magnitude(x) * -2.0)
    return on_floats("copysign", less_one / (less_one + 2.0), x)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log2_erfc_over_x(x: float) -> float:
    return math.log2(math.erfc(x)) / x


def _erfc(size: Value) -> Value:
    """For a size that is not negative. Its error is about 1e-7, and it is 0 where 1 - erfc rounds to 1."""
    limited = at_most(size, _ERF_LIMIT)
    exponent = _polynomial(limited, _fitted(_log2_erfc_over_x, 0, _ERF_LIMIT, 9)) * limited
    rounded = exponent + WHOLE
    fraction = _polynomial(exponent - (rounded - WHOLE), _fitted(math.exp2, -0.5, 0.5, 5))
    return fraction * _power_of_two(convert(rounded, "bitcast", "i32"))


def erf(x: Value) -> Value:
    near_zero = _polynomial(x * x, _fitted(_erf_over_x, 0, _ERF_SPLIT**2, 5)) * x
    return choose(_magnitude(x) < _ERF_SPLIT, near_zero, on_floats("copysign", 1.0 - _erfc(_magnitude(x)), x))


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * sigmoid(x * fma(x * x, 0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi)))
    half = x * 0.5
    return fma(_magnitude(half), 1.0 - _erfc(_magnitude(x) * math.sqrt(0.5)), half)


def mish(x: Value) -> Value:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    power = exp(at_most(x, 20.0))
    rise = power * (power + 2.0)
    return x * (rise / (rise + 2.0))


def hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(fma(x, alpha, beta), 0.0, 1.0)


def elu(x: Value, alpha: float = 1.0) -> Value:
    return choose(x < 0.0, _expm1_of_negative(at_most(x, 0.0)) * alpha, x)


def _extreme(bound: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(lambda a, b: choose(b != b, b, bound(a, b)), operands)


def _choice(test: Callable[[Value, Value], Value], one: Value, other: Value, then: Value, otherwise: Value) -> Value:
    return choose(test(one, other), then, otherwise)


# Each takes its operands, then its attributes by name. The number says roughly how many instructions it is.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "Add": (lambda a, b: a + b, 1),
    "Sub": (lambda a, b: a - b, 1),
    "Mul": (lambda a, b: a * b, 1),
    "Div": (lambda a, b: a / b, 6),
    "Max": (_extreme(at_least), 3),
    "Min": (_extreme(at_most), 3),
    "Neg": (lambda x: -x, 1),
    "Abs": (_magnitude, 1),
    "Round": (lambda x: on_floats("roundeven", x), 1),
    "Floor": (lambda x: on_floats("floor", x), 1),
    "Sign": (lambda x: choose(x > 0.0, like(x, 1.0), choose(x < 0.0, like(x, -1.0), x + 0.0)), 4),
    "Sqrt": (lambda x: on_floats("sqrt", x), 8),
    "Reciprocal": (lambda x: 1.0 / x, 6),
    "Relu": (lambda x: at_least(x, 0.0), 1),
    "ThresholdedRelu": (lambda x, alpha=1.0: choose(x > alpha, x, 0.0), 1),
    "LeakyRelu": (lambda x, alpha=0.01: choose(x < 0.0, x * alpha, x), 2),
    "PRelu": (lambda x, slope: choose(x < 0.0, x * slope, x), 2),
    "Clip": (clamp, 2),
    "HardSigmoid": (hard_sigmoid, 3),
    "HardSwish": (lambda x: x * hard_sigmoid(x, 1 / 6), 4),
    "Exp": (exp, 18),
    "Sigmoid": (sigmoid, 22),
    "Tanh": (tanh, 22),
    "Erf": (erf, 32),
    "Gelu": (gelu, 26),
    "Mish": (mish, 28),
    "Elu": (elu, 18),
}
# A Where with the comparison that decides it: the two that are compared, then the two to choose from.
CHOICES = {"Greater": operator.gt, "GreaterOrEqual": operator.ge, "Less": operator.lt, "LessOrEqual": operator.le}
FUNCTIONS |= {f"Where {name}": (functools.partial(_choice, test), 2) for name, test in CHOICES.items()}
