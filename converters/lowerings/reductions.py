"""Sums, extremes, moments and norms over some axes.

ONNX Runtime adds and multiplies integers in float64, and its int64 ReduceMax and ReduceMin misorder values beyond 32
bits. So integers take other routes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.cumulative import after_identity, scan
from converters.lowerings.operands import product
from converters.lowerings.registry import lowering
from converters.lowerings.unary import floating, is_integral

Axis = Var | Sequence[Var] | Sequence[int]


def reduced_axes(g: Builder, x: Var, axis: Axis) -> list[int]:
    """Sorted and not negative. Naming no axis means all of them."""
    named = g.ints(axis).known("the axis").tolist()
    return sorted({item % x.rank for item in named}) if named and x.rank else list(range(x.rank))


def element_count(x: Var, axes: Sequence[int]) -> Var:
    count = product([x.size(axis) for axis in axes])
    return count if isinstance(count, Var) else x.g.const(count)


def as_rows(x: Var, axes: Sequence[int]) -> Var:
    """Merges `axes` into one last axis."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    moved = x.transpose(*kept, *axes)
    return moved if len(axes) == 1 else moved.reshape([x.size(axis) for axis in kept], element_count(x, axes))


def _over_rows(g: Builder, x: Var, axis: Axis, keepdim: bool, function: Callable[[Var], Var]) -> Var:
    axes = reduced_axes(g, x, axis)
    result = function(as_rows(x, axes))
    return result.unsqueeze(*axes) if keepdim else result


def _reduce(op_type: str, g: Builder, x: Var, axis: Axis = (), keepdim: bool = False) -> Var:
    if x.rank == 0:
        return g.emit(op_type, x.reshape(1), keepdims=0)
    axes = g.ints(axis)
    if axes.const is not None:
        return g.emit(op_type, x, reduced_axes(g, x, axes), keepdims=int(keepdim))
    if axes.shape[0] is None:
        raise Decline("the number of axes is not known until run time")
    return g.emit(op_type, x, axes, keepdims=int(keepdim)).hint([None] * (x.rank - (0 if keepdim else axes.shape[0])))


@lowering("sum")
def total(g: Builder, x: Var, axis: Axis = (), *, dtype: np.dtype | None = None, keepdim: bool = False) -> Var:
    x = x if dtype is None or (is_integral(x) and dtype == np.int64) else x.astype(dtype)
    if x.dtype == np.int64:
        return _over_rows(g, x, axis, keepdim, lambda rows: rows @ g.full([rows.size(-1)], 1, np.int64))
    return _reduce("ReduceSum", g, x.astype(np.int64) if is_integral(x) else floating(x), axis, keepdim)


@lowering("nansum")
def nansum(g: Builder, x: Var, *, axis: list[int], dtype: np.dtype | None, keepdim: bool) -> Var:
    return total(g, x if is_integral(x) else g.Where(g.IsNaN(x), 0, x), axis, dtype=dtype, keepdim=keepdim)


@lowering("reduce_as")
def reduce_as(g: Builder, x: Var, target: Var) -> Var:
    """Sums over the axes along which `target` would broadcast to `x`."""
    if x.rank > target.rank:
        x = total(g, x, range(x.rank - target.rank))
    for axis, size in enumerate(target.shape):
        if size in (1, None):
            summed = total(g, x, [axis], keepdim=True)
            x = summed if size == 1 else g.Where(g.Equal(target.size(axis), 1), summed, x.astype(summed.dtype))
            x = x if size == 1 else g.Slice(x, [0], g.ints(target.size(axis)), [axis]).hint([None] * target.rank)
    return x


@lowering("mean", "mean_all")
def mean(g: Builder, x: Var, axis: Axis = (), *, keepdim: bool = False) -> Var:
    """Paddle averages integers in float32."""
    result = _reduce("ReduceMean", g, floating(x), axis, keepdim)
    axes = reduced_axes(g, x, axis) if g.ints(axis).const is not None else range(x.rank)
    if all(x.shape[index] for index in axes):
        return result
    # The mean of nothing is NaN in Paddle and 0 in ONNX Runtime.
    return g.Where(g.Equal(g.Size(x), 0), math.nan, result)


@lowering("prod")
def prod(g: Builder, x: Var, axis: Axis, *, keepdim: bool, reduce_all: bool = False) -> Var:
    def multiplied(rows: Var) -> Var:
        rows = rows if rows.shape[-1] else after_identity(g, rows, 1)
        return scan(g, [rows], lambda earlier, later: [earlier[0] * later[0]])[0][..., -1]

    axis = () if reduce_all else axis
    if is_integral(x):
        return _over_rows(g, x, axis, keepdim, multiplied)
    return _reduce("ReduceProd", g, x, axis, keepdim)


def extreme(largest: bool, g: Builder, x: Var, axis: Axis = (), *, keepdim: bool = False) -> Var:
    if x.dtype == np.int64:
        return _over_rows(
            g, x, axis, keepdim, lambda rows: g.TopK(rows, [1], largest=int(largest), outputs=2)[0][..., 0]
        )
    result = _reduce("ReduceMax" if largest else "ReduceMin", g, x, axis, keepdim)
    if is_integral(x):
        return result
    # ONNX Runtime skips most NaNs. A sum of magnitudes is NaN exactly when an element is.
    return g.Where(g.IsNaN(_reduce("ReduceSum", g, g.Abs(x), axis, keepdim)), math.nan, result)


def _extreme_over_attribute(largest: bool, g: Builder, x: Var, *, axis: list[int], keepdim: bool) -> Var:
    return extreme(largest, g, x, axis, keepdim=keepdim)


def _logical(op_type: str, g: Builder, x: Var, *, axis: list[int], keepdim: bool) -> Var:
    """The limits of uint8 give the right answers for an empty tensor."""
    return _reduce(op_type, g, x.astype(bool).astype(np.uint8), axis, keepdim)


for _name, _largest in {"max": True, "min": False}.items():
    lowering(_name)(functools.partial(extreme, _largest))
    lowering(f"a{_name}")(functools.partial(_extreme_over_attribute, _largest))
lowering("all")(functools.partial(_logical, "ReduceMin"))
lowering("any")(functools.partial(_logical, "ReduceMax"))


@lowering("logsumexp")
def logsumexp(g: Builder, x: Var, *, axis: list[int], keepdim: bool, reduce_all: bool = False) -> Var:
    """Spelled out, because Paddle gives NaN where the largest value is infinite."""
    x, axes = floating(x), [] if reduce_all else axis
    peak = _reduce("ReduceMax", g, x, axes, keepdim=True)
    result = peak + g.Log(_reduce("ReduceSum", g, g.Exp(x - peak), axes, keepdim=True))
    return result if keepdim else result.squeeze(*reduced_axes(g, x, axes))


@lowering("var", "variance")
def variance(g: Builder, x: Var, *, axis: list[int], keepdim: bool, correction: float = 0) -> Var:
    centred = x - mean(g, x, axis, keepdim=True)
    freedom = g.Max(element_count(x, reduced_axes(g, x, axis)).astype(x.dtype) - correction, 0)
    return _reduce("ReduceSumSquare", g, centred, axis, keepdim) / freedom


@lowering("std")
def deviation(g: Builder, x: Var, *, axis: list[int], keepdim: bool, correction: float) -> Var:
    return g.Sqrt(variance(g, x, axis=axis, keepdim=keepdim, correction=correction))


def _norm(g: Builder, x: Var, order: float, axis: Axis = (), keepdim: bool = False) -> Var:
    x = floating(x)
    if order in (1, 2):
        return _reduce(f"ReduceL{order:.0f}", g, x, axis, keepdim)
    if order == 0:
        return _reduce("ReduceSum", g, x.astype(bool).astype(x.dtype), axis, keepdim)
    if math.isinf(order):
        result = _reduce("ReduceMax" if order > 0 else "ReduceMin", g, g.Abs(x), axis, keepdim)
    else:
        powers = g.Pow(g.Abs(x), g.const(order, x.dtype))
        result = g.Pow(_reduce("ReduceSum", g, powers, axis, keepdim), g.const(np.float32(1 / order), x.dtype))
    return result if all(x.shape) else g.Where(g.Equal(g.Size(x), 0), 0, result)


@lowering("p_norm")
def p_norm(g: Builder, x: Var, *, porder: float, axis: int, keepdim: bool, asvector: bool = False) -> Var:
    return _norm(g, x, porder, [] if asvector else [axis], keepdim)


@lowering("frobenius_norm")
def frobenius_norm(g: Builder, x: Var, axis: Axis, *, keep_dim: bool, reduce_all: bool) -> Var:
    return _norm(g, x, 2, [] if reduce_all else axis, keep_dim)


@lowering("l1_norm")
def l1_norm(g: Builder, x: Var) -> Var:
    return _norm(g, x, 1)


@lowering("squared_l2_norm")
def squared_l2_norm(g: Builder, x: Var) -> Var:
    return _reduce("ReduceSumSquare", g, x).reshape(1)


@lowering("dist")
def dist(g: Builder, x: Var, y: Var, *, p: float) -> Var:
    return _norm(g, x - y, p)


@lowering("clip_by_norm")
def clip_by_norm(g: Builder, x: Var, *, max_norm: float) -> Var:
    norm = _norm(g, x, 2)
    return x * g.Where(norm <= max_norm, 1, max_norm / norm).astype(x.dtype)


@lowering("renorm")
def renorm(g: Builder, x: Var, *, p: float, axis: int, max_norm: float) -> Var:
    if p == 0 or math.isinf(p):
        raise Decline(f"Paddle does not compute a norm for p={p}")
    others = [index for index in range(x.rank) if index != axis % x.rank]
    norm = _norm(g, x, p, others, keepdim=True) if others else g.Abs(x)
    return x * g.Where(norm > max_norm, max_norm / norm, 1).astype(x.dtype)  # A NaN norm leaves its slice as it is.
