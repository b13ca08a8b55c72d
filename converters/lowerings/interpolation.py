"""Resizing by nearest, linear and cubic interpolation.

One Resize serves where it samples the same positions as Paddle. The rest gathers and blends an axis at a time. Where
that depends on sizes known only at run time, an If chooses between the two.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.lowerings.releases import paddle_before
from converters.lowerings.unary import floating
from converters.lowerings.windows import all_static, along, channels_first, in_layout, spatial_sizes, static

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_CHECKED_SIZE = 2**15  # For an unknown size, roundings are compared up to here.
# Resize divides by a float32 scale where Paddle multiplies by a float32 step. The four roundings move a position below
# 128 by up to 2.3e-5 pixels, so two axes move a value by under 1e-4 of the largest. By the number of spatial axes:
_SMALL_SIZE = {1: 256, 2: 128, 3: 64}
_LARGE_POWER_OF_TWO = 2**16
_FLOAT32_HALVES = 2**23  # Beyond this, float32 holds no half. Only a signal is that long.
_CUBIC_A, _ANTIALIAS_CUBIC_A = -0.75, -0.5
_INTEGERS_ARE_TRUNCATED = "Paddle truncates blended integers, so its answer depends on the order of roundings"
_FLOAT32_GEOMETRY = paddle_before(3, 3)  # Older kernels round new sizes and linear weights in float32, for every dtype.


@dataclass(frozen=True)
class _Axis:
    size: Var
    new_size: Var
    scale: Var | None  # Where there is one, it sets the sampling step even if it gives no whole size.

    @property
    def is_misshapen_when_empty(self) -> bool:
        """An empty result keeps the size that Paddle inferred for it, which is not always the one its kernel finds."""
        if self.scale is None or self.scale.const is None:  # Inference cannot see a target that comes at run time.
            return static(self.new_size) is None
        size = static(self.size)
        sizes = np.arange(1, _CHECKED_SIZE) if size is None else np.array([size])
        inferred = sizes.astype(np.float32) * self.scale.const.astype(np.float32)
        found = sizes.astype(self.scale.dtype) * self.scale.const
        return not np.array_equal(np.floor(inferred), np.floor(found))


@dataclass(frozen=True)
class _Sampling:
    mode: str
    align_corners: bool
    half_pixel: bool
    pins_single: bool  # An axis resized to 1 is sampled with a step of 0, which since Paddle 3.3 only 2-D kernels do.


@lowering("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def interpolate(
    g: Builder,
    x: Var,
    *targets: Any,
    interp_method: str,
    align_corners: bool,
    align_mode: int,
    data_format: str,
    **attrs: Any,
) -> Var:
    x, mode = channels_first(x, data_format), _MODES[interp_method]
    if mode != "nearest" and x.dtype.kind in "iu":
        raise Decline(_INTEGERS_ARE_TRUNCATED)
    half_pixel = not align_corners and (mode == "cubic" or (mode == "linear" and align_mode == 0))
    how = _Sampling(mode, align_corners, half_pixel, pins_single=x.rank == 4 or paddle_before(3, 3))
    axes = resized_axes(g, x, *targets, attrs=attrs)
    if (sizes := all_static([axis.size for axis in axes])) and sizes == all_static([axis.new_size for axis in axes]):
        return in_layout(x, data_format)
    by_resize = _resizer(g, x, axes, how)
    if by_resize is None:
        resized = _by_gathering(g, x, axes, how)
    else:
        is_accurate = _all(g, [_is_resize_accurate(g, axis, how, len(axes)) for axis in axes])
        (resized,) = g.cond(is_accurate, lambda: [by_resize()], lambda: [_by_gathering(g, x, axes, how)])
    return in_layout(resized.hint([*x.shape[:2], *(static(axis.new_size) for axis in axes)]), data_format)


@lowering("interp_antialias")
def antialias(
    g: Builder, x: Var, *targets: Any, interp_method: str, align_corners: bool, data_format: str, **attrs: Any
) -> Var:
    """A filter that widens with the step. Resize has one too, but its positions drift on a large image."""
    x = channels_first(x, data_format)
    if x.dtype.kind != "f":
        raise Decline(_INTEGERS_ARE_TRUNCATED)
    how = _Sampling(_MODES[interp_method], align_corners, half_pixel=True, pins_single=False)
    axes, x = resized_axes(g, x, *targets, attrs=attrs), floating(x)
    for index, axis in enumerate(axes, 2):
        step = _step(g, axis, how).astype(x.dtype)
        centres, width = (g.arange(axis.new_size).astype(x.dtype)[:, None] + 0.5) * step, g.Max(step, 1)
        reach = width if how.mode == "linear" else width * 2
        pixels = g.Floor(centres - reach + 0.5) + g.arange(g.Ceil(reach * 2) + 1).astype(x.dtype)
        stops = g.Min(g.Floor(centres + reach + 0.5), axis.size.astype(x.dtype))
        weights = _filter(g, g.Abs(pixels + 0.5 - centres) / width, how.mode)
        weights = g.Where((pixels >= 0) & (pixels < stops), weights, 0)
        weights = (weights / g.ReduceSum(weights, [1])).unsqueeze(*range(2, x.rank - index + 1))
        seen = g.Gather(x, g.Max(g.Min(pixels, stops - 1), 0).astype(np.int64), axis=index)
        x = g.ReduceSum(seen * weights, [index + 1], keepdims=0)
    return in_layout(x, data_format)


def _filter(g: Builder, distance: Var, mode: str) -> Var:
    if mode == "linear":
        return g.Max(1 - distance, 0)
    far = g.Where(distance < 2, _cubic_far(distance, _ANTIALIAS_CUBIC_A), 0)
    return g.Where(distance < 1, _cubic_near(distance, _ANTIALIAS_CUBIC_A), far)


def resized_axes(
    g: Builder, x: Var, out_size: Var | None, size_list: list[Var] | None, scale: Var | None, *, attrs: dict[str, Any]
) -> list[_Axis]:
    """Paddle takes the new sizes from the first that is present: a list, a tensor, scales, attributes."""
    sizes = spatial_sizes(x)
    if size_list:
        return [_Axis(size, g.ints(new).scalar(), None) for size, new in zip(sizes, size_list)]
    precision = np.float32 if _FLOAT32_GEOMETRY else np.float64
    scales: list[Var | None] = [None] * len(sizes)
    if scale is not None:
        scales = list(scale.astype(precision).reshape(-1).expand(len(sizes)).hint([len(sizes)]))
    elif len(given := np.ravel(attrs.get("scale", []))) and given.min() > 0:
        scales = [g.const(item, precision) for item in np.resize(given, len(sizes))]
    axes = []
    for index, (size, factor, name) in enumerate(zip(sizes, scales, ("out_d", "out_h", "out_w")[-len(sizes) :])):
        if out_size is not None:
            new_size = g.ints(out_size)[index]
        else:
            new_size = g.const(attrs[name]) if factor is None else (size.astype(precision) * factor).astype(np.int64)
        axes.append(_Axis(size, new_size, factor))
    return axes


def _resizer(g: Builder, x: Var, axes: list[_Axis], how: _Sampling) -> Callable[[], Var] | None:
    """What adds the one Resize node, if Resize can sample this way."""
    scales = _exact_scales(axes)
    if how.mode == "nearest":
        if x.dtype != np.float32 or how.align_corners or not scales or not all(map(_picks_same_pixels, axes, scales)):
            return None
        sampling = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return functools.partial(g.Resize, x, None, *_resize_inputs(g, x, axes, scales), mode="nearest", **sampling)
    # ONNX Runtime moves neighbouring Transposes through a Resize, and then cannot run a cubic one.
    if how.mode == "cubic" or x.dtype == np.float64:
        return None
    if scales is None and axes[0].scale is not None and not how.align_corners:
        return None
    coordinates = "align_corners" if how.align_corners else "half_pixel" if how.half_pixel else "asymmetric"
    new_sizes = [static(axis.new_size) or int(scales[at] if scales else 0) for at, axis in enumerate(axes)]
    if how.half_pixel and how.pins_single and min(new_sizes) <= 1:
        coordinates = "pytorch_half_pixel"
    target = _resize_inputs(g, x, axes, scales)
    return functools.partial(g.Resize, x, None, *target, mode="linear", coordinate_transformation_mode=coordinates)


def _is_resize_accurate(g: Builder, axis: _Axis, how: _Sampling, axis_count: int) -> Var:
    scale = None if axis.scale is None or axis.scale.const is None else float(axis.scale.const)
    if scale is not None and math.log2(scale).is_integer() and not how.align_corners:  # Nothing is rounded.
        return axis.size < _FLOAT32_HALVES if axis_count == 1 else g.const(True)
    if how.mode == "nearest":
        is_compared = static(axis.size) is not None
        return g.const(True) if is_compared else (axis.size < _CHECKED_SIZE) & (axis.new_size < _CHECKED_SIZE)
    is_small = axis.size <= _SMALL_SIZE[axis_count]
    if how.align_corners or scale is not None or is_small.const:
        return is_small
    return is_small | _is_ratio_power_of_two(g, g.Max(axis.size, 1), g.Max(axis.new_size, 1))


def _is_ratio_power_of_two(g: Builder, size: Var, other: Var) -> Var:
    return g.Equal(size * _LARGE_POWER_OF_TWO % other, 0) & g.Equal(other * _LARGE_POWER_OF_TWO % size, 0)


def _all(g: Builder, conditions: list[Var]) -> Var:
    """A constant, where the constants among them settle it."""
    if any(condition.const is not None and not condition.const for condition in conditions):
        return g.const(False)
    unknown = [condition for condition in conditions if condition.const is None]
    return functools.reduce(operator.and_, unknown) if unknown else g.const(True)


def _resize_inputs(g: Builder, x: Var, axes: list[_Axis], scales: list[float] | None) -> tuple[Var | None, ...]:
    if scales is None:
        return None, g.ints(x.sizes(0, 2), [axis.new_size for axis in axes])
    return (g.const([1, 1, *scales], np.float32),)


def _exact_scales(axes: list[_Axis]) -> list[float] | None:
    """Constant scales from which Resize, working in float32, derives Paddle's sizes."""
    scales = []
    for axis in axes:
        size, new_size = static(axis.size), static(axis.new_size)
        if axis.scale is not None and axis.scale.const is not None:
            scale = float(axis.scale.const)
        elif axis.scale is None and size and new_size:
            scale = new_size / size
        else:
            return None
        sizes = np.arange(1, _CHECKED_SIZE) if size is None else np.array([size])
        derived = (sizes.astype(np.float32) * np.float32(scale)).astype(np.int64)
        if np.any(derived != ((sizes * scale).astype(np.int64) if new_size is None else new_size)):
            return None
        if size and int(size * float(np.float32(scale))) != derived[0]:  # ONNX's shape inference works in float64.
            return None
        if scale != 1 and np.any((derived == sizes) & (sizes > 1)):  # Whether that is a copy depends on other axes.
            return None
        scales.append(scale)
    return scales


def _picks_same_pixels(axis: _Axis, scale: float) -> bool:
    """Resize divides by the scale and Paddle multiplies by its inverse, which can round to another pixel."""
    targets = np.arange(static(axis.new_size) or _CHECKED_SIZE, dtype=np.float32)
    return np.array_equal(np.floor(targets / np.float32(scale)), np.floor(targets * np.float32(1 / scale)))


def _by_gathering(g: Builder, x: Var, axes: list[_Axis], how: _Sampling) -> Var:
    is_copy = _all(g, [g.Equal(axis.size, axis.new_size) for axis in axes])
    dtype, x = x.dtype, x if how.mode == "nearest" else floating(x)
    # The last axis is the slowest to gather, so it goes while an enlarged image is still small.
    for index, axis in reversed(list(enumerate(axes, 2))):
        step = g.Where(is_copy, g.const(1.0), _step(g, axis, how))
        targets, last = g.arange(axis.new_size).astype(np.float32), axis.size - 1
        if how.mode == "nearest":
            sources = (targets * step).astype(np.float64) + (0.5 if how.align_corners else 0.0)
            x = g.Gather(x, g.Min(sources.astype(np.int64), last), axis=index)
            continue
        sources = _sources(x, index, targets, step, how)
        x = _blended(g, x, index, sources if how.mode == "cubic" else g.Max(sources, 0), how.mode)
    return x.astype(dtype)


def _sources(x: Var, axis: int, targets: Var, step: Var, how: _Sampling) -> Var:
    """Where to sample, in the dtype of the weights. Paddle's kernels differ in precision, which shows in float64."""
    if how.mode == "linear" and _FLOAT32_GEOMETRY:
        return _centres(targets, step, np.float32) if how.half_pixel else targets * step
    if not how.half_pixel:
        return (targets * step).astype(x.dtype)
    if how.mode == "cubic" or x.rank == 3:
        return _centres(targets, step, np.float64).astype(x.dtype)
    precision = np.float64 if (x.rank, axis) == (4, 2) else np.float32
    return _centres(targets, step, precision).astype(np.float32).astype(x.dtype)


def _centres(targets: Var, step: Var, precision: type) -> Var:
    return (targets + 0.5).astype(precision) * step.astype(precision) - 0.5


def _step(g: Builder, axis: _Axis, how: _Sampling) -> Var:
    """The distance between samples. Paddle keeps it in float32 for every dtype."""
    size, new_size = axis.size.astype(np.float32), axis.new_size.astype(np.float32)
    if how.align_corners:
        return (size - 1) / g.Max(new_size - 1, 1)
    step = size / new_size if axis.scale is None else (1 / axis.scale).astype(np.float32)
    return g.Where(new_size > 1, step, 0) if how.pins_single else step


def _blended(g: Builder, x: Var, axis: int, sources: Var, mode: str) -> Var:
    below = g.Floor(sources)
    t = sources - below
    if mode == "linear":
        weights = {0: 1 - t, 1: t}
    else:
        weights = {-1: _cubic_far(t + 1), 0: _cubic_near(t), 1: _cubic_near(1 - t), 2: _cubic_far(2 - t)}
    terms = []
    for offset, weight in weights.items():
        positions = g.Min(g.Max(below.astype(np.int64) + offset, 0), x.size(axis) - 1)
        terms.append(g.Gather(x, positions, axis=axis) * along(weight.astype(x.dtype), axis, x.rank))
    return g.Sum(*terms)


def _cubic_near(distance: Var, a: float = _CUBIC_A) -> Var:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Var, a: float = _CUBIC_A) -> Var:
    return (((distance - 5) * distance + 8) * distance - 4) * a
