"""Arithmetic between tensors, and between a tensor and a number."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import result_dtype
from converters.lowerings.registry import lowering
from converters.lowerings.unary import has_minus_sign, is_integral
from converters.paddle_model.program import Op

Binary = Callable[[Builder, Var, Var], Var]

_SINGLE_NODES = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min",
}  # fmt: skip


def _of_one_dtype(x: Var, y: Var, op: Op) -> tuple[Var, Var]:
    """Legacy programs mix dtypes."""
    dtype = x.dtype if x.dtype == y.dtype else result_dtype(op)
    return x.astype(dtype), y.astype(dtype)


def _binary(name: str) -> Callable[[Binary], Binary]:
    """Registers a function of two tensors of one dtype."""

    def register(function: Binary) -> Binary:
        @lowering(name)
        def convert(g: Builder, x: Var, y: Var, *, op: Op) -> Var:
            return function(g, *_of_one_dtype(x, y, op))

        return function

    return register


def _equals(x: Var, number: float) -> bool:
    return x.const is not None and bool(x.const == number)


@lowering(*_SINGLE_NODES)
def single_node(g: Builder, x: Var, y: Var, *, op: Op) -> Var:
    return g.emit(_SINGLE_NODES[op.name], *_of_one_dtype(x, y, op))


@lowering("add_n")
def add_n(g: Builder, items: list[Var]) -> Var:
    return functools.reduce(operator.add, items)


@lowering("cast")
def cast(g: Builder, x: Var, *, dtype: np.dtype) -> Var:
    return x.astype(dtype)


@lowering("scale")
def scale(g: Builder, x: Var, factor: Var, *, bias: Any = 0.0, bias_after_scale: bool = True) -> Var:
    """Both numbers are first converted to the dtype of `x`, so an integer tensor loses their fractions."""
    factor, offset = factor.scalar().astype(x.dtype), g.const(np.asarray(bias)).astype(x.dtype)
    if not bias_after_scale and not _equals(offset, 0):
        x = x + offset
    if not _equals(factor, 1):
        x = x * factor
    return x + offset if bias_after_scale and not _equals(offset, 0) else x


@lowering("increment")
def increment(g: Builder, x: Var, *, value: float) -> Var:
    return x + g.const(value).astype(x.dtype)


@lowering("clip")
def clip(g: Builder, x: Var, low: Var, high: Var) -> Var:
    return g.Clip(x, low.scalar().astype(x.dtype), high.scalar().astype(x.dtype))


@lowering("lerp")
def lerp(g: Builder, x: Var, y: Var, weight: Var) -> Var:
    return x + weight.astype(x.dtype) * (y - x)


@lowering("pow")
def power_of_number(g: Builder, x: Var, *, y: float) -> Var:
    if y == 0.5 and not is_integral(x):
        return g.Sqrt(x)
    return power(g, x, g.const(np.asarray(y)).astype(x.dtype))


@_binary("elementwise_pow")
def power(g: Builder, x: Var, y: Var) -> Var:
    if not is_integral(x) or (y.const is not None and (y.const >= 0).all()):
        return g.Pow(x, y)
    return g.Where(g.Equal(x, 0) & (y < 0), 0, g.Pow(x, y))


def _truncated_remainder(g: Builder, x: Var, y: Var) -> tuple[Var, Var]:
    """C's remainder of floats, and where its sign is not the divisor's."""
    rest = g.Mod(x, y, fmod=1)
    return rest, g.Where(y < 0, -rest, rest) < 0


@_binary("remainder")
def remainder(g: Builder, x: Var, y: Var) -> Var:
    if is_integral(x):
        return x % y
    rest, overshot = _truncated_remainder(g, x, y)
    return g.Where(overshot, rest + y, rest)


@_binary("floor_divide")
def floor_divide(g: Builder, x: Var, y: Var) -> Var:
    if is_integral(x):
        quotient = x / y
        return g.Where(g.Equal(x - quotient * y, x % y), quotient, quotient - 1)
    # Floor(x / y) is one too high when the division rounds up to a whole number, as in 1 // 0.1.
    rest, overshot = _truncated_remainder(g, x, y)
    return g.Where(g.Equal(y, 0), x / y, g.Round((x - rest) / y) - overshot.astype(x.dtype))


@_binary("trunc_divide")
def trunc_divide(g: Builder, x: Var, y: Var) -> Var:
    quotient = x / y
    return quotient if is_integral(x) else g.Where(quotient < 0, g.Ceil(quotient), g.Floor(quotient))


@_binary("fmax")
def fmax(g: Builder, x: Var, y: Var) -> Var:
    return g.Max(x, y) if is_integral(x) else g.Where((x > y) | g.IsNaN(y), x, y)


@_binary("fmin")
def fmin(g: Builder, x: Var, y: Var) -> Var:
    return g.Min(x, y) if is_integral(x) else g.Where((x < y) | g.IsNaN(y), x, y)


@_binary("heaviside")
def heaviside(g: Builder, x: Var, y: Var) -> Var:
    return g.Where(g.Equal(x, 0), y, (x > 0).astype(x.dtype))


@_binary("copysign")
def copysign(g: Builder, x: Var, y: Var) -> Var:
    if x.dtype.kind in "bu":
        return x
    is_negative = y < 0 if is_integral(y) else has_minus_sign(g, y)
    return g.Abs(x) * g.Where(is_negative, g.const(-1, x.dtype), 1)
