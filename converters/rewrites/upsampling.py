"""Moves work from after an upsampling to before it, where ordinary convolutions can do it."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.kinds import ACTIVATIONS
from converters.graph.matching import Node, maker, rule
from converters.rewrites.affine import is_padded, weights_of


@rule("ConvTranspose")
def transposed_conv_as_pointwise(g: Builder, node: Node) -> Var | None:
    """With windows that do not overlap, it is a 1x1 convolution whose channels are then spread out in space."""
    weights, attrs = weights_of(node), node.attrs
    if not weights or weights[0].ndim != 4 or is_padded(node) or attrs.get("group", 1) != 1:
        return None
    kernel, bias = weights
    size = kernel.shape[2]
    plain = set(attrs.get("dilations", [1])) == {1} and not any(attrs.get("output_padding", ()))
    if not plain or "output_shape" in attrs or {*kernel.shape[2:], *attrs.get("strides", [1])} != {size} or size == 1:
        return None
    pointwise = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel), 1, 1)
    spread = g.Conv(node[0], np.ascontiguousarray(pointwise), np.tile(bias, size * size).astype(np.float32))
    return g.DepthToSpace(spread, blocksize=size, mode="DCR")


@rule(*ACTIVATIONS)
def activate_before_spreading(g: Builder, node: Node) -> Var | None:
    """So that the activation fuses with the convolution before."""
    spread = maker(node[0], "DepthToSpace")
    return spread.on(node.on(spread[0])) if spread else None


@rule("DepthToSpace")
def spread_once(g: Builder, outer: Node) -> Var | None:
    """Spread, 1x1 convolution to a few channels, spread: one block-diagonal convolution and one spread do the same."""
    activation = maker(outer[0], *ACTIVATIONS)
    conv = maker(activation[0] if activation else outer[0], "Conv")
    inner = conv and maker(conv[0], "DepthToSpace")
    weights = conv and weights_of(conv)
    if not conv or not inner or not weights or {node.attrs.get("mode", "DCR") for node in (inner, outer)} != {"DCR"}:
        return None
    kernel, bias = weights
    first, second = inner.attrs["blocksize"], outer.attrs["blocksize"]
    is_pointwise = kernel.shape[2:] == (1, 1) and set(conv.attrs.get("strides", [1])) == {1} and not is_padded(conv)
    # The zeros off the diagonal cost nothing while all the outputs fit the few vectors that one would fill anyway.
    if not is_pointwise or conv.attrs.get("group", 1) != 1 or len(kernel) * first * first > 32:
        return None
    eye, taps = np.eye(first, dtype=np.float32), kernel.reshape(second, second, -1, kernel.shape[1])
    merged = np.einsum("ac,bd,pqoi->apbqocdi", eye, eye, taps).reshape(len(kernel) * first * first, -1, 1, 1)
    biases = np.broadcast_to(bias.reshape(1, second, 1, second, -1), (first, second, first, second, taps.shape[2]))
    x = g.Conv(inner[0], np.ascontiguousarray(merged), biases.astype(np.float32).ravel())
    return outer.on(activation.on(x) if activation else x, blocksize=first * second)


RULES = [transposed_conv_as_pointwise, activate_before_spreading, spread_once]
