"""Elementary functions of one tensor, and atan2."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering

Function = Callable[[Builder, Var], Var]

_LOGIT_FLOOR = -64.0  # Paddle's CPU softmax raises a logit that is further than this below the largest.
# Through these, a probability of 0 in the first operand can stay 0.
_KEEPS_ZEROS = (
    "Cast", "Gather", "GatherElements", "GatherND", "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "Slice",
    "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip


def is_integral(x: Var) -> bool:
    return x.dtype.kind in "biu"


def floating(x: Var) -> Var:
    """Paddle computes functions of integers and half floats in float32."""
    return x if x.dtype == np.float64 else x.astype(np.float32)


def clipped_logits(g: Builder, x: Var, axis: int) -> Var:
    return g.Clip(x - g.ReduceMax(x, [axis]), _LOGIT_FLOOR)


@lowering("log")
def log(g: Builder, x: Var) -> Var:
    return g.Log(floating(_with_softmax_floor(g, x)))


def _with_softmax_floor(g: Builder, x: Var) -> Var:
    """Paddle's probabilities stop near 1e-28. A sum cannot tell that from 0, so only a logarithm pays for it."""
    node = x.value.producer()
    if node is None or node.op_type not in ("Softmax", *_KEEPS_ZEROS):
        return x
    source, *others = (Var(g, value) for value in node.inputs if value is not None)
    attrs = {name: attr.value for name, attr in node.attributes.items()}
    if node.op_type == "Softmax":
        return g.Softmax(clipped_logits(g, source, attrs.get("axis", -1)), **attrs)
    floored = _with_softmax_floor(g, source)
    return x if floored is source else g.emit(node.op_type, floored, *others, **attrs).hint(x.shape)


@lowering("expm1")
def expm1(g: Builder, x: Var) -> Var:
    x = floating(x)
    half = g.Tanh(x * 0.5)  # Keeps the digits that exp(x) - 1 cancels near zero.
    return g.Where(g.Abs(x) < 0.5, 2 * half / (1 - half), g.Exp(x) - 1)


@lowering("log1p")
def log1p(g: Builder, x: Var) -> Var:
    x = floating(x)
    rounded = 1 + x
    # The quotient undoes the rounding of 1 + x.
    return g.Where(g.Equal(rounded, 1) | g.Equal(x, math.inf), x, g.Log(rounded) * (x / (rounded - 1)))


def _atan(g: Builder, x: Var) -> Var:
    """Refines the float32 answer by one Newton step."""
    x = g.Where(g.Abs(x) > 1e30, g.Sign(x) * 1e30, x)
    rough = g.Atan(x.astype(np.float32)).astype(np.float64)
    sine, cosine = g.Sin(rough), g.Cos(rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _cosh(g: Builder, x: Var) -> Var:
    """By way of a square root, since exp overflows before cosh does."""
    root = g.Exp(g.Abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


def _asinh(g: Builder, x: Var) -> Var:
    size = g.Abs(x)
    moderate = log1p(g, size + x * x / (1 + g.Sqrt(1 + x * x)))
    return g.Sign(x) * g.Where(size > 1e8, g.Log(size) + math.log(2), moderate)


# Each ONNX operator, with the formula for float64 where ONNX Runtime has only a float32 kernel.
_FUNCTIONS: dict[str, Function | None] = {
    **dict.fromkeys(("Exp", "Sqrt", "Reciprocal", "Sin", "Cos", "Tanh")),
    "Tan": lambda g, x: g.Sin(x) / g.Cos(x),
    "Asin": lambda g, x: _atan(g, x / g.Sqrt((1 - x) * (1 + x))),
    "Acos": lambda g, x: 2 * _atan(g, g.Sqrt((1 - x) / (1 + x))),
    "Atan": _atan,
    "Sinh": lambda g, x: g.Tanh(x) * _cosh(g, x),
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": lambda g, x: log1p(g, x - 1 + g.Sqrt(x - 1) * g.Sqrt(x + 1)),
    "Atanh": lambda g, x: (log1p(g, x) - log1p(g, -x)) * 0.5,
}


def elementary(op_type: str, g: Builder, x: Var) -> Var:
    formula = _FUNCTIONS[op_type]
    return formula(g, x) if formula and x.dtype == np.float64 else g.emit(op_type, floating(x))


def _rounded(op_type: str, g: Builder, x: Var) -> Var:
    return x if is_integral(x) else g.emit(op_type, x)


for _op_type in _FUNCTIONS:
    lowering(_op_type.lower())(functools.partial(elementary, _op_type))
for _name, _op_type in {"floor": "Floor", "ceil": "Ceil", "rint": "Round"}.items():
    lowering(_name)(functools.partial(_rounded, _op_type))


@lowering("abs")
def absolute(g: Builder, x: Var) -> Var:
    return g.Abs(x)


@lowering("square")
def square(g: Builder, x: Var) -> Var:
    return x * x


@lowering("rsqrt")
def rsqrt(g: Builder, x: Var) -> Var:
    return g.Reciprocal(g.Sqrt(floating(x)))


@lowering("log2")
def log2(g: Builder, x: Var) -> Var:
    return _logarithm(g, x, 2)


@lowering("log10")
def log10(g: Builder, x: Var) -> Var:
    return _logarithm(g, x, 10)


def _logarithm(g: Builder, x: Var, base: int) -> Var:
    """Exact at powers of the base, because models take the floor of it to pick a pyramid level or a bucket."""
    x = floating(x)
    rough = log(g, x.astype(np.float64)) / math.log(base)
    if x.dtype != np.float64:
        return rough
    whole = g.Round(rough)
    return g.Where(g.Equal(g.Pow(g.const(base, np.float64), whole), x), whole, rough)


@lowering("sign")
def sign(g: Builder, x: Var) -> Var:
    return g.Sign(x)


@lowering("round")
def round_half_to_even(g: Builder, x: Var, *, decimals: int = 0) -> Var:
    if is_integral(x) or decimals == 0:
        return _rounded("Round", g, x)
    power = 10.0 ** abs(decimals)
    return g.Round(x * power) / power if decimals > 0 else g.Round(x / power) * power


@lowering("trunc")
def trunc(g: Builder, x: Var) -> Var:
    """Paddle passes integers through float64."""
    return x.astype(np.float64) if is_integral(x) else g.Sign(x) * g.Floor(g.Abs(x))


@lowering("isnan")
def isnan(g: Builder, x: Var) -> Var:
    return g.IsNaN(floating(x))


@lowering("isinf")
def isinf(g: Builder, x: Var) -> Var:
    return g.IsInf(floating(x))


@lowering("isfinite")
def isfinite(g: Builder, x: Var) -> Var:
    return g.Abs(floating(x)) < math.inf


@lowering("logit")
def logit(g: Builder, x: Var, *, eps: float) -> Var:
    x = floating(x)
    if eps:
        x = g.Max(g.Min(x, 1 - eps), eps)
    return g.Log(x / (1 - x))


@lowering("atan2")
def atan2(g: Builder, y: Var, x: Var) -> Var:
    y, x = (item.astype(np.float64) if is_integral(item) else floating(item) for item in (y, x))
    rise, run = g.Abs(y), g.Abs(x)
    slope = g.Where(g.Equal(rise, run), g.Sign(rise), rise / run)  # Settles 0 / 0 and inf / inf.
    acute = elementary("Atan", g, slope)
    angle = g.Where(has_minus_sign(g, x), math.pi - acute, acute)
    return g.Where(has_minus_sign(g, y), -angle, angle)


def has_minus_sign(g: Builder, x: Var) -> Var:
    """True for -0.0 too."""
    return x + g.Reciprocal(x) < 0
