"""Pooling and unpooling.

One ONNX node serves where it is exact. The rest is pooled an axis at a time from each window's first and last position.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.operands import product
from converters.lowerings.registry import lowering
from converters.lowerings.windows import (
    Slide,
    all_static,
    along,
    channels_first,
    in_layout,
    onnx_padding,
    slides_over,
    spatial_sizes,
    static,
)
from converters.paddle_model.program import Op

_LOWEST = float(np.finfo(np.float32).min)  # Where Paddle's maximum of a window starts, in float64 too.


@dataclass(frozen=True)
class _Windows:
    """The windows along one axis."""

    starts: Var
    ends: Var
    longest: Var
    divisors: Var


@dataclass(frozen=True)
class _Plan:
    """Either the attributes of one ONNX pooling node, or the windows of each axis."""

    node: dict[str, Any] | None = None
    axes: tuple[_Windows, ...] = ()


@lowering("pool2d", "pool3d", "lp_pool2d")
def pool(
    g: Builder,
    x: Var,
    kernel: Var | list[Var] | None = None,
    *,
    pooling_type: str,
    data_format: str,
    global_pooling: bool,
    adaptive: bool,
    norm_type: float = 0.0,
    op: Op,
) -> Var:
    x = channels_first(x, data_format)
    kind = "max" if norm_type == math.inf else pooling_type
    if kind == "max" and adaptive:
        raise Decline("Paddle's CPU kernel slides a fixed window when this operator asks for an adaptive maximum")
    sizes = spatial_sizes(x) if global_pooling else per_spatial_axis(g, op.attrs.get("kernel_size", kernel), x)
    if kind == "lp":
        sums = _pooled(g, g.Pow(x, g.const(norm_type, x.dtype)), "sum", sizes, op.attrs)
        return in_layout(g.Pow(sums, g.const(1 / norm_type, x.dtype)), data_format)
    pooled = _pooled(g, x, kind, sizes, op.attrs)
    if kind == "max" and x.dtype.itemsize >= 4 and not follows_a_floor(op):
        pooled = g.Max(pooled, _LOWEST)
    return in_layout(pooled, data_format)


def follows_a_floor(op: Op) -> bool:
    """Most pools read an operator that cannot give -inf, and so need no further pass for windows of only that."""
    source = op.operands[0].producer if op.operands[0] else None
    return source is not None and source.name in ("relu", "relu6", "sigmoid", "hardsigmoid", "tanh")


@lowering("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(g: Builder, x: Var, *, kernel_size: list[int], global_pooling: bool, op: Op) -> tuple[Var, Var]:
    """The indices get nodes of their own, which are dropped when nothing reads them."""
    x = _floored(g, x)
    kernel = spatial_sizes(x) if global_pooling else per_spatial_axis(g, kernel_size, x)
    plan = _plan(g, x, "max", kernel, op.attrs)
    if plan.node:
        _, flat = g.MaxPool(x, outputs=2, **plan.node)
        indices = flat % g.Max(product(spatial_sizes(x)), 1)
    else:
        indices = _positions_of_maxima(g, x, plan.axes)
    return _found(g, _pooled(g, x, "max", kernel, op.attrs), indices)


def _floored(g: Builder, x: Var) -> Var:
    """Paddle's pools with indices pass over a NaN wherever it stands. In ONNX Runtime's it hides its neighbours."""
    return g.Where(x > _LOWEST, x, _LOWEST).hint(x.shape)


def _found(g: Builder, maxima: Var, indices: Var) -> tuple[Var, Var]:
    """In a window with nothing above the lowest float32, Paddle finds no element."""
    return maxima, g.Where(maxima > _LOWEST, indices, -1)


@lowering("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    g: Builder, x: Var, *, output_size: list[int], kernel_size: list[int], random_u: float
) -> tuple[Var, Var]:
    if not random_u:
        raise Decline("it draws its windows at random; export it with random_u set")
    x = _floored(g, x)
    per_axis = zip(spatial_sizes(x), output_size, kernel_size or [0] * len(output_size))
    axes = tuple(_fractional_windows(g, size, count, kernel, random_u) for size, count, kernel in per_axis)
    return _found(g, _reduced(g, x, "max", axes), _positions_of_maxima(g, x, axes))


@lowering("unpool", "unpool3d")
def unpool(g: Builder, x: Var, indices: Var, output_size: Var | list[Var] | None = None, *, op: Op) -> Var:
    sizes = per_spatial_axis(g, op.attrs["output_size"] if output_size is None else output_size, x)
    if any((static(size) or 0) < 0 for size in sizes):
        raise Decline("its output size was computed from sizes unknown at export")
    flat = (x.sizes(0, 2), product(spatial_sizes(x)))
    zeros = g.full([x.sizes(0, 2), product(sizes)], 0, x.dtype)
    return g.ScatterElements(zeros, indices.reshape(*flat), x.reshape(*flat), axis=2).reshape(x.sizes(0, 2), sizes)


def per_spatial_axis(g: Builder, sizes: Any, x: Var) -> list[Var]:
    """One 0-D value for each spatial axis of `x`."""
    if isinstance(sizes, list):
        return [g.ints(size).scalar() for size in sizes[2 - x.rank :]]
    return [g.ints(sizes)[axis] for axis in range(2 - x.rank, 0)]


def _pooled(g: Builder, x: Var, kind: str, kernel: list[Var], attrs: dict[str, Any]) -> Var:
    is_global = all_static(kernel) == [1] * len(kernel) if attrs["adaptive"] else attrs["global_pooling"]
    if is_global:
        if kind != "sum" and x.dtype != np.float64:
            return g.GlobalMaxPool(x) if kind == "max" else g.GlobalAveragePool(x)
        reduction = {"max": "ReduceMax", "avg": "ReduceMean", "sum": "ReduceSum"}[kind]
        return g.emit(reduction, x, list(range(2, x.rank)))
    plan = _plan(g, x, kind, kernel, attrs)
    if plan.node:
        return g.MaxPool(x, **plan.node) if kind == "max" else g.AveragePool(x, **plan.node)
    return _reduced(g, x, kind, plan.axes)


def _plan(g: Builder, x: Var, kind: str, kernel: list[Var], attrs: dict[str, Any]) -> _Plan:
    sizes = spatial_sizes(x)
    has_node = kind == "max" or (kind == "avg" and x.dtype != np.float64)
    if attrs["adaptive"] or attrs["global_pooling"]:
        counts = kernel if attrs["adaptive"] else [g.const(1)] * len(sizes)
        known, wanted = all_static(sizes), all_static(counts)
        if has_node and known and wanted and all(size and size % n == 0 for size, n in zip(known, wanted)):
            widths = [size // n for size, n in zip(known, wanted)]
            return _Plan({"kernel_shape": widths, "strides": widths})
        return _Plan(axes=tuple(_adaptive_windows(g, size, count) for size, count in zip(sizes, counts)))
    algorithm = attrs.get("padding_algorithm", "EXPLICIT")
    slides = slides_over(sizes, kernel, attrs["strides"], attrs["paddings"], algorithm)
    if ceil_mode := attrs.get("ceil_mode", False):
        slides = [_rounded_up(g, slide) for slide in slides]
    counts_padding = kind == "avg" and not attrs["exclusive"] and any(static(s.before) != 0 for s in slides)
    if has_node and (node := _node_attributes(slides, algorithm == "SAME" and not ceil_mode, counts_padding)):
        return _Plan(node)
    return _Plan(axes=tuple(_sliding_windows(g, slide, counts_padding) for slide in slides))


def _rounded_up(g: Builder, slide: Slide) -> Slide:
    """Ceil mode as extra padding. ONNX's own ceil mode drops a last window that starts beyond the input."""
    slide = dataclasses.replace(slide, after=slide.after + slide.stride - 1)
    if static(slide.count) is None:
        return slide
    reach = (slide.count - 1) * slide.stride + slide.kernel - slide.before
    return dataclasses.replace(slide, after=g.Max(reach - slide.size, 0))


def _node_attributes(slides: list[Slide], is_same: bool, counts_padding: bool) -> dict[str, Any] | None:
    kernel, padding = all_static([slide.kernel for slide in slides]), onnx_padding(slides, is_same)
    if kernel is None or padding is None:
        return None
    if any(pad >= width for pad, width in zip(padding.get("pads", ()), kernel * 2)):
        return None
    if counts_padding and not all(map(_divides_by_kernel, slides)):
        return None
    strides = [slide.stride for slide in slides]
    return {"kernel_shape": kernel, "strides": strides, "count_include_pad": 1 if counts_padding else None, **padding}


def _divides_by_kernel(slide: Slide) -> bool:
    """Whether no window is cut short. Paddle counts only as much trailing padding as there is leading padding."""
    known = all_static([slide.before, slide.after, slide.kernel])
    if known is None:
        return False
    before, after, kernel = known
    return after <= before and (slide.stride == 1 or kernel <= (static(slide.size) or 1) + 2 * before)


def _sliding_windows(g: Builder, slide: Slide, counts_padding: bool) -> _Windows:
    first = g.arange(slide.count) * slide.stride - slide.before
    last = g.Min(first + slide.kernel, slide.size + slide.before)
    starts, ends = g.Max(first, 0), g.Min(last, slide.size)
    return _Windows(starts, ends, slide.kernel, last - first if counts_padding else ends - starts)


def _adaptive_windows(g: Builder, size: Var, count: Var) -> _Windows:
    steps, divisor = g.arange(count), g.Max(count, 1)
    starts, ends = steps * size / divisor, ((steps + 1) * size + count - 1) / divisor
    return _uneven_windows(g, starts, ends)


def _fractional_windows(g: Builder, size: Var, count: int, kernel: int, u: float) -> _Windows:
    def real(n: Var) -> Var:
        return n.astype(np.float32)

    step = real(size - kernel) / max(count - bool(kernel), 1)
    offset = g.const(u)
    if not kernel:
        base = size / count
        offset = offset * g.Min(real(base + 2) / step - 1, real(size + 1 - base) / step - (count - 1))
    edges = ((real(g.arange(count + 1)) + offset) * step).astype(np.int64) - (offset * step).astype(np.int64)
    return _uneven_windows(g, g.Max(edges[:-1], 0), g.Min(edges[:-1] + kernel if kernel else edges[1:], size))


def _uneven_windows(g: Builder, starts: Var, ends: Var) -> _Windows:
    lengths = ends - starts
    longest = g.ReduceMax(lengths, keepdims=0) if lengths.const is None else g.const(lengths.const.max(initial=0))
    return _Windows(starts, ends, longest, lengths)


def _gathered(g: Builder, x: Var, axis: int, windows: _Windows, filler: float) -> Var:
    """Splits an axis into (window, position in the window); short windows are completed with `filler`."""
    positions = windows.starts[:, None] + g.arange(windows.longest)
    is_inside = positions < windows.ends[:, None]
    if is_inside.const is None or not is_inside.const.all():
        positions = g.Where(is_inside, positions, x.size(axis))
        x = g.Pad(x, [int(at == x.rank + axis) for at in range(2 * x.rank)], g.const(filler, x.dtype))
    return g.Gather(x, positions, axis=axis)


def _reduced(g: Builder, x: Var, kind: str, axes: tuple[_Windows, ...]) -> Var:
    reduction, filler = ("ReduceMax", _LOWEST) if kind == "max" else ("ReduceSum", 0.0)
    for axis, windows in enumerate(axes, 2):
        x = g.emit(reduction, _gathered(g, x, axis, windows, filler), [axis + 1], keepdims=0)
    if kind != "avg":
        return x
    divisors = (along(windows.divisors, axis, x.rank) for axis, windows in enumerate(axes, 2))
    return x / functools.reduce(g.Mul, divisors).astype(x.dtype)


def _positions_of_maxima(g: Builder, x: Var, axes: tuple[_Windows, ...]) -> Var:
    """Flat positions within a channel. Going from the last axis to the first finds the earliest of equal maxima."""
    positions = g.arange(product(spatial_sizes(x))).astype(np.int32).reshape(x.sizes(2)).expand(x.sizes())
    for axis, windows in reversed(list(enumerate(axes, 2))):
        candidates = _gathered(g, x, axis, windows, _LOWEST), _gathered(g, positions, axis, windows, -1)
        best = g.ArgMax(candidates[0], axis=axis + 1)
        x, positions = (g.GatherElements(item, best, axis=axis + 1).squeeze(axis + 1) for item in candidates)
    return positions
