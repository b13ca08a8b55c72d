"""Moves between channels and space: shuffles, and images to patches and back."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import product
from converters.lowerings.registry import lowering
from converters.lowerings.windows import Slide, channels_first, in_layout, is_channels_last, patches


@lowering("pixel_shuffle")
def pixel_shuffle(g: Builder, x: Var, *, upscale_factor: int, data_format: str) -> Var:
    x = channels_first(x, data_format)
    return in_layout(g.DepthToSpace(x, blocksize=upscale_factor, mode="CRD"), data_format)


@lowering("pixel_unshuffle")
def pixel_unshuffle(g: Builder, x: Var, *, downscale_factor: int, data_format: str) -> Var:
    """SpaceToDepth orders the channels differently."""
    x, factor = channels_first(x, data_format), downscale_factor
    height, width = x.size(2) / factor, x.size(3) / factor
    blocks = x.reshape(x.sizes(0, 2), height, factor, width, factor).transpose(0, 1, 3, 5, 2, 4)
    return in_layout(blocks.reshape(x.size(0), x.size(1) * factor**2, height, width), data_format)


@lowering("channel_shuffle")
def channel_shuffle(g: Builder, x: Var, *, groups: int, data_format: str) -> Var:
    axis = 3 if is_channels_last(data_format) else 1
    order = g.arange(x.size(axis)).reshape(groups, -1).transpose(1, 0).reshape(-1)
    return g.Gather(x, order, axis=axis)


@lowering("shuffle_channel")
def shuffle_channel(g: Builder, x: Var, *, group: int) -> Var:
    return channel_shuffle(g, x, groups=group, data_format="NCHW")


@lowering("unfold")
def unfold(
    g: Builder, x: Var, *, kernel_sizes: list[int], strides: list[int], paddings: list[int], dilations: list[int]
) -> Var:
    slides = patch_slides(g, [x.size(2), x.size(3)], kernel_sizes, strides, paddings, dilations)
    depth = x.size(1) * kernel_sizes[0] * kernel_sizes[1]
    return patches(g, x, slides).reshape(x.size(0), depth, product([slide.count for slide in slides]))


@lowering("fold")
def fold(
    g: Builder,
    x: Var,
    *,
    output_sizes: list[int],
    kernel_sizes: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Var:
    if x.dtype != np.float64:
        return g.Col2Im(x, output_sizes, kernel_sizes, strides=strides, pads=paddings, dilations=dilations)
    # Unfolding the pixels' own numbers tells where each value goes. They count from 1, so padding lands in slot 0.
    area, taps = output_sizes[0] * output_sizes[1], kernel_sizes[0] * kernel_sizes[1]
    slides = patch_slides(g, [g.const(size) for size in output_sizes], kernel_sizes, strides, paddings, dilations)
    slots = patches(g, (g.arange(area) + 1).reshape(1, 1, output_sizes), slides).reshape(-1)
    planes = (x.size(0), x.size(1) / taps)
    values = x.reshape(planes, x.size(2) * taps)
    zeros = g.full([planes, area + 1], 0, x.dtype)
    sums = g.ScatterElements(zeros, slots.expand(values.sizes()), values, axis=2, reduction="add")
    return sums[:, :, 1:].reshape(planes, output_sizes)


def patch_slides(
    g: Builder, sizes: list[Var], kernel: list[int], strides: list[int], paddings: list[int], dilations: list[int]
) -> list[Slide]:
    """`paddings` is top, left, bottom, right."""
    return [
        Slide(size, g.const(kernel[axis]), strides[axis], paddings[axis], paddings[axis + 2], dilations[axis])
        for axis, size in enumerate(sizes)
    ]
