"""Kernels that fail, hang or leave their buffers on some values."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.graph.matching import Node

_FAR_OUTSIDE = -1e9  # Of any image.


def select_from_nothing(g: Builder, node: Node) -> Var:
    """CUDA's Compress fails on an empty mask, as when nothing is detected."""
    x, axis = (node[0], node.attrs["axis"]) if "axis" in node.attrs else (node[0].reshape(-1), 0)
    return g.Gather(x, g.NonZero(node[1][: x.size(axis)])[0], axis=axis)


def scatter_without_nan(g: Builder, node: Node) -> Var | None:
    """CUDA's threads retry until they find the value that they read, and NaN never equals itself. So none is stored."""
    data, indices, updates = node[0], node[1], node[2]
    reduction = node.attrs.get("reduction", "none")
    if data.dtype.kind != "f" or reduction in ("none", "add"):
        return None
    if reduction != "mul":
        worst = -np.inf if reduction == "max" else np.inf
        best = node.on(g.Where(g.IsNaN(data), worst, data), indices, g.Where(g.IsNaN(updates), worst, updates))
        return g.Where(g.Equal(best, worst), data, best)

    def is_hit_by(mask: Var) -> Var:
        return node.on(g.full(data.sizes(), 0, np.float32), indices, mask.astype(np.float32), reduction="add") > 0

    # Zeros and infinities are multiplied in afterwards. A NaN counts as both.
    is_zero, is_infinite = ~(g.Abs(updates) > 0), ~(g.Abs(updates) < np.inf)
    one = g.const(1, data.dtype)
    factors = g.Where(is_zero | is_infinite, g.Where(updates < 0, -one, one), updates)
    product = data * node.on(g.full(data.sizes(), 1, data.dtype), indices, factors)
    return product * g.Where(is_hit_by(is_zero), 0, one) * g.Where(is_hit_by(is_infinite), np.inf, one)


def sample_nowhere_at_nan(g: Builder, node: Node) -> Var | None:
    """In float64, CUDA's DeformConv turns a NaN offset into an address."""
    offsets = node[2]
    if offsets.dtype != np.float64:
        return None
    return node.on(node[0], node[1], g.Where(g.IsNaN(offsets), _FAR_OUTSIDE, offsets))


def check_step_size(g: Builder, node: Node) -> list[Var] | None:
    """cuDNN reads as many features as the weights have, whatever the input has."""
    x, weights = node[0], node[1]
    checked = failing_if(g, ~g.Equal(x.size(2), weights.size(2)), x, "its input has another size than its weights")
    if checked is x:
        return None
    return g.emit(node.op_type, checked, *node.inputs[1:], outputs=len(node.raw.outputs), **node.attrs)
