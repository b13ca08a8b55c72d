"""Operators that move or mix the pixels of a blocked tensor."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.rewrites.blocked import convolution
from converters.rewrites.blocked.geometry import Size, Unknown, after_window, extent_of, scaled
from converters.rewrites.blocked.machine import NCHWC, block_size
from converters.rewrites.blocked.tensor import (
    Blocked,
    Pointwise,
    dense,
    interleave,
    is_channel_axis,
    recorded_extent,
    upsample,
)
from converters.rewrites.engine import Node
from converters.rewrites.sizes import Sizes

_MIN_RESIZED_CHANNELS = 8  # With fewer, most of the work would go into filler.


def pool(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    if len(node.raw.outputs) > 1 or set(node.attrs.get("dilations", [1])) != {1}:
        return None
    if node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad"):  # It counts the overhang too.
        return None
    attrs = {name: value for name, value in node.attrs.items() if name not in ("storage_order", "dilations")}
    kernel = attrs.get("kernel_shape")
    extent = after_window(x.extent, node, kernel) if kernel else (x.extent[0], 1, 1)
    if node.op_type == "GlobalAveragePool" and isinstance(source := x.origin, Pointwise) and source.x.width < x.width:
        pooled = source.x.holding(g.GlobalAveragePool(source.x.var(g), domain=NCHWC), extent=extent)
        return convolution.full(g, pooled, source.kernel, source.bias, extent)
    return x.holding(g.emit(node.op_type, x.var(g), domain=NCHWC, **attrs), extent=extent)


def resize(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    scales, attrs = node.const(2), node.attrs
    mode, mapping = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    nearest = mode == "nearest" and mapping == "asymmetric" and attrs.get("nearest_mode") == "floor"
    linear = mode == "linear" and mapping in ("asymmetric", "half_pixel", "align_corners")
    if attrs.get("antialias") or "axes" in attrs or (scales is not None and list(scales[:2]) != [1, 1]):
        return None
    if scales is not None and (nearest or linear) and not (scales % 1).any():
        return upsample(g, x, [int(scale) for scale in scales[2:]], mode, mapping)
    if mode != "linear" or len(x.positions) < _MIN_RESIZED_CHANNELS:
        return None
    # Each block is an image with its channels last.
    images = x.var(g).size(0) * (x.width // block_size())
    blocks = x.var(g).reshape(images, x.var(g).sizes(2), block_size())
    sizes: tuple[Size, ...]
    if scales is not None:
        result, sizes = node.on(blocks, None, scales[[0, 2, 3, 1]]), extent_of(node.out)[1:]
    elif (target := node.optional(3)) is not None and node.out.shape[1] == node[0].shape[1]:
        result = node.on(blocks, None, None, g.ints(images, target[2:], block_size()))
        sizes = _sizes_in(target, node)
    else:
        return None
    result = result.reshape(x.var(g).sizes(0, 1), x.width, result.hint([None] * 4).sizes(1, 3))
    return x.holding(result, extent=(x.extent[0], *sizes))


def depth_to_space(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    factor, channels = node.attrs["blocksize"], node.out.shape[1]
    if node.attrs.get("mode", "DCR") != "DCR" or not x.is_dense or not channels or channels % block_size():
        return None
    cells = g.Split(x.by_blocks(g), axis=1, num_outputs=factor * factor, outputs=factor * factor)
    extent = x.extent[0], scaled(x.extent[1], factor), scaled(x.extent[2], factor)
    return dense(interleave(g, cells, x.var(g), channels), channels, extent)


def reduce_channels(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    """Spatial attention's sum, mean or maximum over the channels."""
    axes, count = node.const(1), len(x.positions)
    if not is_channel_axis(axes):
        return None
    if node.op_type != "ReduceMax":
        weights = np.full((1, count, 1, 1), 1 / count if node.op_type == "ReduceMean" else 1, np.float32)
        return convolution.full(g, x, weights, np.zeros(1), x.extent)
    if count != x.width:
        return None
    size, sides = block_size(), x.var(g).sizes(2)
    # Beside a 0, ONNX Runtime would turn the product into -1, which fails on an empty batch.
    by_block = x.var(g).reshape(x.var(g).sizes(0, 1), size, x.width // size, sides[:1] * sides[1:])
    lanes = g.MaxPool(by_block, kernel_shape=[x.width // size, 1], domain=NCHWC)
    lanes.value.type = x.value.type
    plane = g.ReduceMax(g.Reshape(lanes, g.ints(0, 1, sides, size)), [4], keepdims=0)
    return convolution.from_plain(g, plane, np.ones((1, 1, 1, 1)), np.zeros(1), x.extent)


def in_every_lane(g: Builder, plane: Blocked) -> Var:
    """A one-channel map, as a view by blocks that broadcasts over any channels."""
    ones = np.ones((block_size(), 1, 1, 1), np.float32)
    return convolution.full(g, plane, ones, np.zeros(len(ones)), plane.extent).by_blocks(g)


def _sizes_in(target: Var, node: Node) -> tuple[Size, ...]:
    """The new height and width. They are usually another map's, which the result is then joined to."""
    sizes: list[Size] = list(extent_of(node.out)[1:])
    for index, token in enumerate((Sizes().held_in(target) or [])[2:]):
        if isinstance(token, tuple) and isinstance(token[0], ir.Value) and isinstance(sizes[index], Unknown):
            source = Var(target.g, token[0])
            sizes[index] = recorded_extent(source)[token[1] - 1] if source.rank == 4 and token[1] > 1 else sizes[index]
    return tuple(sizes)
