"""Convolutions and their transposes, in any number of dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import product, sizes_of
from converters.lowerings.registry import lowering
from converters.lowerings.windows import (
    Slide,
    all_static,
    channels_first,
    in_layout,
    onnx_padding,
    patches,
    slides_over,
    spatial_sizes,
    zero_padded,
)
from converters.paddle_model.program import Op


@lowering("conv2d", "conv3d", "depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias")
def conv(
    g: Builder,
    x: Var,
    weight: Var,
    bias: Var | None = None,
    *,
    strides: list[int],
    paddings: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Var:
    x = channels_first(x, data_format)
    slides = slides_over(spatial_sizes(x), spatial_sizes(weight), strides, paddings, padding_algorithm, dilations)
    if x.dtype == np.float64:
        y = _conv_by_matmul(g, x, weight, slides, groups)
        return in_layout(y if bias is None else y + bias.reshape(-1, [1] * len(slides)), data_format)
    padding = onnx_padding(slides, padding_algorithm == "SAME")
    if padding is None:
        x, padding = zero_padded(g, x, slides), {}
    return in_layout(g.Conv(x, weight, bias, group=groups, **_geometry(slides), **padding), data_format)


@lowering("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    g: Builder,
    x: Var,
    weight: Var,
    output_size: Var | list[Var] | None = None,
    *,
    strides: list[int],
    paddings: list[int],
    output_padding: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
    op: Op,
) -> Var:
    x = channels_first(x, data_format)
    # For SAME, Paddle pads as it would for a forward convolution of this input.
    slides = slides_over(spatial_sizes(x), spatial_sizes(weight), strides, paddings, padding_algorithm, dilations)
    wanted = g.ints(op.attrs.get("output_size", []) if output_size is None else output_size)
    natural = [slide.transposed_size for slide in slides]
    if wanted.shape == (0,):
        extras = [g.const(extra) for extra in output_padding or [0] * len(slides)]
    else:
        extras = [wanted[axis] - size for axis, size in enumerate(natural)]
    padding, known_extras = onnx_padding(slides, False), all_static(extras)
    if padding and known_extras and x.dtype != np.float64:
        padding["output_padding"] = known_extras if any(known_extras) else None
        return in_layout(g.ConvTranspose(x, weight, group=groups, **_geometry(slides), **padding), data_format)
    cuts = [slice(slide.before, size + extra + slide.before) for slide, size, extra in zip(slides, natural, extras)]
    return in_layout(_uncropped_transpose(g, x, weight, slides, groups)[:, :, *cuts], data_format)


def _geometry(slides: list[Slide]) -> dict[str, Any]:
    return {
        "kernel_shape": all_static([slide.kernel for slide in slides]),
        "strides": [slide.stride for slide in slides],
        "dilations": [slide.dilation for slide in slides],
    }


def _conv_by_matmul(g: Builder, x: Var, weight: Var, slides: list[Slide], groups: int) -> Var:
    """ONNX Runtime has no float64 convolution."""
    counts = [slide.count for slide in slides]
    depth = product(sizes_of(weight)[1:])
    columns = patches(g, x, slides).reshape(x.size(0), groups, depth, product(counts))
    return (weight.reshape(groups, -1, depth) @ columns).reshape(x.size(0), weight.size(0), counts)


def _uncropped_transpose(g: Builder, x: Var, weight: Var, slides: list[Slide], groups: int) -> Var:
    """The transposed convolution with no padding removed and the most output padding that a stride allows."""
    if x.dtype != np.float64:
        most = [slide.stride - 1 for slide in slides]
        return g.ConvTranspose(x, weight, group=groups, output_padding=most, **_geometry(slides))
    # It equals a forward convolution of the input spread out with zeros, by the mirrored kernel.
    for axis, slide in enumerate(slides, 2):
        spread = g.Pad(x.unsqueeze(axis + 1), [0, slide.stride - 1], None, [axis + 1])
        x = spread.reshape(x.sizes(0, axis), slide.size * slide.stride, x.sizes(axis + 1))
    mirrored = weight[:, :, *[slice(None, None, -1)] * len(slides)]
    swapped = mirrored.reshape(groups, -1, weight.sizes(1)).moveaxis(2, 1)
    kernel = swapped.reshape(weight.size(1) * groups, weight.size(0) / groups, weight.sizes(2))
    forward = [Slide(s.size * s.stride, s.kernel, 1, s.span - 1, s.span - 1, s.dilation) for s in slides]
    return _conv_by_matmul(g, x, kernel, forward, groups)
