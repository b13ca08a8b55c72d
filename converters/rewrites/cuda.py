"""Rewrites for the CUDA provider."""

from __future__ import annotations

import functools

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, rule
from converters.rewrites.affine import is_padded, per_channel, weights_of


@rule("Conv")
def pointwise_conv_as_matmul(g: Builder, node: Node) -> Var | None:
    """cuDNN plans a convolution again for each new image size; cuBLAS needs no plan."""
    weights, x = weights_of(node), node[0]
    if not weights or None not in x.shape[2:] or node.attrs.get("group", 1) != 1 or is_padded(node):
        return None
    kernel, bias = weights
    if {*kernel.shape[2:], *node.attrs.get("strides", [1])} != {1}:
        return None
    pixels = functools.reduce(g.Mul, (x.sizes(axis, axis + 1) for axis in range(2, x.rank)))
    product = g.MatMul(kernel.reshape(kernel.shape[:2]), x.reshape(x.sizes(0, 2), pixels))  # -1 fails on no images.
    result = product.reshape(x.sizes(0, 1), len(kernel), x.sizes(2))
    return result + per_channel(bias, x.rank) if bias.any() else result
