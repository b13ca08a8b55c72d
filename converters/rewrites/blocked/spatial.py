"""Operators that move or mix the pixels of a blocked tensor."""

from __future__ import annotations

import numpy as np

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked import convolution
from converters.rewrites.blocked.geometry import Size, Unknown, after_window, extent_of, scaled
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import (
    Blocked,
    Pointwise,
    Resized,
    dense,
    interleave,
    typed,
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


def mean(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    """Over the height and the width. Row by row, since one float32 sum of a large, even map would drift."""
    if (axes := node.const(1)) is None or sorted(np.ravel(axes) % 4) != [2, 3]:
        return None
    means = x.var(g)
    if x.extent[1] != 1:
        batch, height, width = means.sizes(0, 1), means.sizes(2, 3), means.sizes(3)
        rows = g.GlobalAveragePool(means.reshape(batch, height * x.width, 1, width), domain=NCHWC)
        means = typed(rows, None).reshape(batch, x.width, 1, height)
    return x.holding(g.GlobalAveragePool(means, domain=NCHWC), extent=(x.extent[0], 1, 1))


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
    target = node.optional(3) if scales is None else None
    if scales is None and (target is None or node.out.shape[1] != node[0].shape[1]):
        return None
    sizes = extent_of(node.out)[1:] if target is None else _sizes_in(target, node)

    def resized(g: Builder, x: Blocked) -> Blocked:
        # Each block is an image with its channels last.
        images = x.var(g).size(0) * (x.width // block_size())
        blocks = x.var(g).reshape(images, x.var(g).sizes(2), block_size())
        factors = None if scales is None else scales[[0, 2, 3, 1]]
        shape = None if target is None else g.ints(images, Var(g, sides.value), block_size())
        result = g.Resize(blocks, None, factors, shape, **attrs)
        result = result.reshape(x.var(g).sizes(0, 1), x.width, result.hint([None] * 4).sizes(1, 3))
        return x.holding(result, extent=(x.extent[0], *sizes), origin=Resized(x, resized))

    sides = g.ints() if target is None else target[2:]
    return resized(g, x)


def reshape(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    """One that only gives an image's pixels another height and width moves nothing."""
    first = (Sizes().held_in(node[1]) or [None])[0]
    keeps_batch = first == x.extent[0] or (first == 0 and not node.attrs.get("allowzero"))
    if not keeps_batch or node.out.shape[1] != len(x.positions):
        return None
    extent = x.extent[0], *_sizes_in(node[1], node)
    if extent == x.extent:
        return x
    return x.holding(node.on(x.var(g), g.ints(node[1][:1], x.width, node[1][2:])), extent=extent)


def depth_to_space(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    factor, channels = node.attrs["blocksize"], node.out.shape[1]
    if node.attrs.get("mode", "DCR") != "DCR" or not x.is_dense or not channels or channels % block_size():
        return None
    cells = g.Split(x.by_blocks(g), axis=1, num_outputs=factor * factor, outputs=factor * factor)
    extent = x.extent[0], scaled(x.extent[1], factor), scaled(x.extent[2], factor)
    return dense(interleave(g, cells, x.var(g), channels), channels, extent)


def _sizes_in(target: Var, node: Node) -> tuple[Size, ...]:
    """The new height and width. They are usually another map's, which the result is then joined to."""
    sizes: list[Size] = list(extent_of(node.out)[1:])
    for index, token in enumerate((Sizes().held_in(target) or [])[2:]):
        if isinstance(token, tuple) and token[1] > 1 and (source := Var(target.g, token[0])).rank == 4:
            token = extent_of(source)[token[1] - 1]
        if isinstance(token, Unknown) and isinstance(sizes[index], Unknown):
            sizes[index] = token
    return tuple(sizes)
