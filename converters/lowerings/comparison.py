"""Comparisons, logical and bitwise operators, and choosing by a mask."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.lowerings.unary import is_integral
from converters.paddle_model.program import Op

_ORDERINGS = {
    "less_than": "Less", "less_equal": "LessOrEqual", "greater_than": "Greater", "greater_equal": "GreaterOrEqual",
}  # fmt: skip
_CONNECTIVES = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_NEGLIGIBLE = 1e-15  # Paddle calls floats equal when they are closer than this.


@lowering(*_ORDERINGS)
def ordering(g: Builder, x: Var, y: Var, *, op: Op) -> Var:
    return g.emit(_ORDERINGS[op.name], x, y.astype(x.dtype))


@lowering("equal")
def equal(g: Builder, x: Var, y: Var) -> Var:
    y = y.astype(x.dtype)
    if x.dtype not in (np.float32, np.float64) or _has_no_close_neighbour(y):
        return g.Equal(x, y)
    return g.Equal(x, y) | (g.Abs(x - y) < _NEGLIGIBLE)


def _has_no_close_neighbour(x: Var) -> bool:
    return x.const is not None and bool((np.abs(x.const) * np.finfo(x.dtype).eps > 4 * _NEGLIGIBLE).all())


@lowering("not_equal")
def not_equal(g: Builder, x: Var, y: Var) -> Var:
    return ~equal(g, x, y)


def _everywhere(g: Builder, mask: Var) -> Var:
    return g.Equal(g.ReduceSum((~mask).astype(np.float32), keepdims=0), 0)


@lowering("equal_all")
def equal_all(g: Builder, x: Var, y: Var) -> Var:
    """Tensors of different shapes are unequal, rather than broadcast."""
    if x.rank != y.rank:
        return g.const(False)
    same_shape = _everywhere(g, g.Equal(x.sizes(), y.sizes()))
    x, y = x.reshape(-1), y.reshape(-1)
    count = g.Min(x.size(0), y.size(0))
    return same_shape & _everywhere(g, equal(g, x[:count], y[:count]))


@lowering("isclose")
def isclose(g: Builder, x: Var, y: Var, rtol: Var, atol: Var, *, equal_nan: bool) -> Var:
    if is_integral(x):
        x, y = x.astype(np.float64), y.astype(np.float64)
    allowed = atol.scalar().astype(np.float64) + rtol.scalar().astype(np.float64) * g.Abs(y).astype(np.float64)
    close = g.Equal(x, y) | (g.Abs(x - y) <= allowed.astype(x.dtype) + _NEGLIGIBLE)
    return close | (g.IsNaN(x) & g.IsNaN(y)) if equal_nan else close


@lowering("allclose")
def allclose(g: Builder, x: Var, y: Var, rtol: Var, atol: Var, *, equal_nan: bool) -> Var:
    return _everywhere(g, isclose(g, x, y, rtol, atol, equal_nan=equal_nan))


@lowering(*(f"logical_{name}" for name in _CONNECTIVES))
def logical(g: Builder, *operands: Var, op: Op) -> Var:
    return g.emit(_CONNECTIVES[op.name.removeprefix("logical_")], *(x.astype(bool) for x in operands))


@lowering(*(f"bitwise_{name}" for name in _CONNECTIVES))
def bitwise(g: Builder, *operands: Var, op: Op) -> Var:
    connective, dtype = _CONNECTIVES[op.name.removeprefix("bitwise_")], operands[0].dtype
    return g.emit(connective if dtype.kind == "b" else f"Bitwise{connective}", *(x.astype(dtype) for x in operands))


def _shift_in_zeros(g: Builder, x: Var, count: Var, direction: str) -> Var:
    """BitShift takes only unsigned integers. A count outside the type's width leaves no bits."""
    bits = x.astype(f"uint{8 * x.dtype.itemsize}").astype(np.uint64)
    shifted = g.BitShift(bits, count.astype(np.uint64), direction=direction).astype(x.dtype)
    return g.Where((count >= 0) & (count < 8 * x.dtype.itemsize), shifted, 0)


@lowering("bitwise_left_shift")
def left_shift(g: Builder, x: Var, count: Var) -> Var:
    return _shift_in_zeros(g, x, count, "LEFT")


@lowering("bitwise_right_shift")
def right_shift(g: Builder, x: Var, count: Var, *, is_arithmetic: bool) -> Var:
    if not is_arithmetic or x.dtype.kind == "u":
        return _shift_in_zeros(g, x, count, "RIGHT")
    sign = -(x < 0).astype(x.dtype)  # Flipping a negative number's bits before and after shifts in ones.
    return g.BitwiseXor(_shift_in_zeros(g, g.BitwiseXor(x, sign), count, "RIGHT"), sign)


@lowering("where")
def where(g: Builder, condition: Var, x: Var, y: Var) -> Var:
    return g.Where(condition.astype(bool), x, y.astype(x.dtype))


@lowering("masked_fill")
def masked_fill(g: Builder, x: Var, mask: Var, value: Var) -> Var:
    return g.Where(mask.astype(bool), value.astype(x.dtype), x)
