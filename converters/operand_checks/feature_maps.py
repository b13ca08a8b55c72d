"""Convolution, pooling, padding and normalisation. ONNX Runtime's blocked kernels die where a result would be empty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from converters.graph.builder import Builder, Var
from converters.lowerings.interpolation import resized_axes
from converters.lowerings.operands import Int, IntArray, entries, product, sizes_of
from converters.lowerings.pooling import per_spatial_axis
from converters.lowerings.rearranging import patch_slides
from converters.lowerings.windows import Slide, channels_first, is_channels_last, slides_over, spatial_sizes, static
from converters.operand_checks.conditions import any_of, differ, not_empty
from converters.operand_checks.registry import Check, Checks, checks
from converters.paddle_model.program import Op


def _at_least(x: Var, sizes: Sequence[Var], least: Sequence[Int]) -> Check:
    """No feature map may be empty: Paddle fills the result with zeros or NaN."""
    return Check([size < x.g.Max(bound, 1) for size, bound in zip(sizes, least)], x, "the feature map is too small")


def _fits(x: Var, slides: list[Slide], algorithm: str = "EXPLICIT", slack: int = 0) -> Check:
    """A window may overhang by less than `slack` strides."""
    least = [1 if algorithm == "SAME" else slide.least_size - slack * (slide.stride - 1) for slide in slides]
    return _at_least(x, [slide.size for slide in slides], least)


def _conv_slides(x: Var, weight: Var, attrs: dict[str, Any]) -> list[Slide]:
    geometry = (attrs[name] for name in ("strides", "paddings", "padding_algorithm", "dilations"))
    return slides_over(spatial_sizes(x, attrs["data_format"]), spatial_sizes(weight), *geometry)


@checks("conv2d", "conv3d", "depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias")
def conv(g: Builder, x: Var, weight: Var, *_: Var | None, op: Op) -> Checks:
    yield not_empty(weight)
    yield _fits(x, _conv_slides(x, weight, op.attrs), op.attrs["padding_algorithm"])


@checks("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(g: Builder, x: Var, weight: Var, output_size: IntArray | None = None, *, op: Op) -> Checks:
    slides = _conv_slides(x, weight, op.attrs)
    yield not_empty(weight)
    wanted = g.ints(op.attrs.get("output_size", []) if output_size is None else output_size)
    least: list[Int] = [1] * len(slides)
    if wanted.shape != (0,):
        extras = [(wanted[axis] - slide.transposed_size, slide.stride) for axis, slide in enumerate(slides)]
        faults = any_of(g, ((extra < 0) | (extra >= stride) for extra, stride in extras))
        yield Check(faults, x, "the output size does not suit the feature map")
    elif op.attrs["padding_algorithm"] != "SAME":  # The padding must leave something of the result.
        cropped = [
            s.before + s.after - s.span - extra for s, extra in zip(slides, op.attrs["output_padding"] or [0] * 3)
        ]
        least = [(excess + slide.stride) / slide.stride + 1 for excess, slide in zip(cropped, slides)]
    yield _at_least(x, [slide.size for slide in slides], least)


@checks("pool2d", "pool3d", "lp_pool2d", "max_pool2d_with_index", "max_pool3d_with_index")
def pool(g: Builder, x: Var, kernel: IntArray | None = None, *, op: Op) -> Checks:
    attrs = op.attrs
    sizes = spatial_sizes(x, attrs.get("data_format", "NCHW"))
    widths = sizes if attrs["global_pooling"] else per_spatial_axis(g, attrs.get("kernel_size", kernel), x)
    if attrs["global_pooling"] or attrs["adaptive"]:
        yield _at_least(x, sizes, [1] * len(sizes))
    else:
        algorithm = attrs.get("padding_algorithm", "EXPLICIT")
        slides = slides_over(sizes, widths, attrs["strides"], attrs["paddings"], algorithm)
        yield _fits(x, slides, algorithm, slack=2 if attrs.get("ceil_mode") else 1)
    if not attrs["global_pooling"]:
        yield Check(any_of(g, (width < 1 for width in widths if static(width) is None)), x, "a window is empty")


@checks("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_pool(g: Builder, x: Var, *, output_size: list[int], kernel_size: list[int]) -> Checks:
    least = [count - 1 + width for count, width in zip(output_size, kernel_size or [0] * 3)]
    yield _at_least(x, spatial_sizes(x), least)


@checks("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp", "interp_antialias")
def interpolate(g: Builder, x: Var, *targets: Any, data_format: str, op: Op) -> Checks:
    axes = resized_axes(g, channels_first(x, data_format), *targets, attrs=op.attrs)
    yield _at_least(x, [axis.size for axis in axes], [1] * len(axes))
    if is_channels_last(data_format):
        yield not_empty(x, [-1])  # Paddle wants something on every axis after the second, whatever the layout.
    if any(axis.is_misshapen_when_empty for axis in axes):
        yield not_empty(x)
    for axis in axes:
        is_enlarged = axis.scale is not None and axis.scale.const is not None and axis.scale.const >= 1
        if not is_enlarged:
            yield Check(axis.new_size < 1, x, "the resized feature map would be empty")


@checks("unfold")
def unfold(g: Builder, x: Var, *, op: Op) -> Checks:
    geometry = (op.attrs[name] for name in ("kernel_sizes", "strides", "paddings", "dilations"))
    yield _fits(x, patch_slides(g, spatial_sizes(x), *geometry))


@checks("pad3d")
def pad3d(g: Builder, x: Var, paddings: IntArray, *, mode: str, data_format: str) -> Checks:
    """`paddings` holds (before, after) for the last axis first."""
    amounts, sizes = g.ints(entries(g, paddings, 6)), spatial_sizes(x, data_format)[::-1]
    pairs = [(amounts[2 * at], amounts[2 * at + 1]) for at in range(3)]
    if mode != "constant":
        yield _at_least(x, sizes, [g.Max(*pair) + 1 if mode == "reflect" else 1 for pair in pairs])
    if amounts.const is None or amounts.const.min() < 0:
        crops = (size + before + after < 0 for size, (before, after) in zip(sizes, pairs))
        yield Check(any_of(g, crops), x, "it crops more than there is")


@checks("instance_norm", "group_norm")
def per_sample(g: Builder, x: Var, *_: Var | None, data_format: str = "NCHW") -> Checks:
    sizes = spatial_sizes(x, data_format)
    yield _at_least(x, sizes, [1] * len(sizes))


@checks("batch_norm")
def old_batch_norm(g: Builder, x: Var, *_: Var | None, is_legacy: bool) -> Checks:
    if is_legacy:
        yield not_empty(x)


@checks("lrn", "affine_channel")
def whole_batch(g: Builder, x: Var, *_: Var) -> Checks:
    yield not_empty(x)


def _has_one_for_each(x: Var, count: Int, parameters: Sequence[Var | None]) -> Check:
    """ONNX would broadcast an axis of size 1 to the parameters."""
    faults = (differ(x.g, product(sizes_of(item)), count) for item in parameters if item is not None)
    return Check(any_of(x.g, faults), x, "its parameters do not fit the tensor")


@checks("batch_norm", "sync_batch_norm", "instance_norm", "group_norm", "affine_channel")
def per_channel(
    g: Builder, x: Var, *parameters: Var | None, data_format: str = "NCHW", data_layout: str = "NCHW", op: Op
) -> Checks:
    is_last = data_layout != "NCHW" if op.name == "affine_channel" else is_channels_last(data_format)
    yield _has_one_for_each(x, x.size(-1 if is_last else min(1, x.rank - 1)), parameters)


@checks("layer_norm")
def layer_norm(g: Builder, x: Var, *parameters: Var | None, begin_norm_axis: int) -> Checks:
    yield _has_one_for_each(x, product(sizes_of(x)[begin_norm_axis:]), parameters)


@checks("fused_rms_norm_quant")
def fused_rms_norm(
    g: Builder, x: Var, bias: Any, residual: Any, *parameters: Var | None, begin_norm_axis: int
) -> Checks:
    yield from layer_norm(g, x, *parameters, begin_norm_axis=begin_norm_axis)
