"""Reductions and norms."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node


def keep_reduced_axes(g: Builder, node: Node) -> Var | None:
    """Otherwise CUDA refuses an empty axis."""
    x, axes = node[0], node.optional(1)
    if node.attrs.get("keepdims", 1) or x.rank == 0 or all(x.shape):
        return None
    if axes is None and node.attrs.get("noop_with_empty_axes"):
        return None
    if axes is not None and (axes.const is None or not axes.const.size):
        return None
    kept = node.on(*node.inputs, keepdims=1)
    return kept.squeeze(*(range(x.rank) if axes is None or axes.const is None else axes.const.tolist()))


def reach_infinity(g: Builder, node: Node) -> Var | None:
    """cuDNN starts a maximum or minimum from the worst finite number."""
    x = node[0]
    if x.dtype not in (np.float32, np.float64):
        return None
    worst = -np.inf if node.op_type == "ReduceMax" else np.inf
    better = g.ReduceSum((~g.Equal(x, worst)).astype(np.float32), *node.inputs[1:], **node.attrs)
    return g.Where(better > 0, node.on(*node.inputs), worst)


def normalize_one_pixel(g: Builder, node: Node) -> Var | None:
    """cuDNN's variance divides by one less than the count."""
    x, bias = node[0], node[2]
    if any(size not in (None, 1) for size in x.shape[2:]):
        return None
    spatial = list(range(2, x.rank))
    first = g.Slice(x, [0] * len(spatial), [1] * len(spatial), spatial)
    alone = first * 0 + bias.reshape(-1, *[1] * len(spatial))
    return g.Where(g.Equal(g.Size(x), g.Size(first)), alone, node.on(*node.inputs))


def normalize_in_float64(g: Builder, node: Node) -> Var | None:
    """CUDA keeps the mean and variance in float32."""
    x, scale, bias = node[0], node[1], node.optional(2)
    if x.dtype != np.float64 or len(node.raw.outputs) > 1:
        return None
    axes = list(range(node.attrs.get("axis", -1) % x.rank, x.rank))
    centred = x - g.ReduceMean(x, axes)
    epsilon = float(np.float32(node.attrs.get("epsilon", 1e-5)))
    y = centred / g.Sqrt(g.ReduceMean(centred * centred, axes) + epsilon) * scale
    return y if bias is None else y + bias
