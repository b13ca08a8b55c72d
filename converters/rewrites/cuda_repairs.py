"""Spells out what ONNX Runtime's CUDA kernels get wrong or refuse. These apply even where rewrites are off."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, Replace, size_of, try_rule
from converters.graph.nodes import OPSET

_FIRST_OPSET_TO_SLICE_BY_INPUTS = 10
_LONGEST_STABLE_SORT = 256


def repair_for_cuda(graph: ir.Graph, opset: int = OPSET) -> int:
    """Returns how many nodes it replaced."""
    repairs: dict[str, Replace] = {}
    if opset >= _FIRST_OPSET_TO_SLICE_BY_INPUTS:
        repairs["MatMul"] = _broadcast_batches
    if opset >= OPSET:
        repairs |= dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), _keep_reduced_axes)
        repairs["TopK"] = _break_ties_by_position
    suspects = [raw for raw in graph.all_nodes() if not raw.domain and raw.op_type in repairs]
    return sum(try_rule(repairs[raw.op_type], raw) for raw in suspects)


def _broadcast_batches(g: Builder, node: Node) -> Var | None:
    """CUDA takes any two batches of as many matrices, such as [3, 1] and [3], to be alike."""
    left, right = node[0], node[1]
    if not _may_be_mistaken(left, right):
        return None
    return node.on(_with_batch_of(g, left, right), _with_batch_of(g, right, left))


def _may_be_mistaken(left: Var, right: Var) -> bool:
    ranks = [x.rank for x in (left, right) if x.value.shape is not None]
    if min(ranks, default=3) < 3:
        return False
    if len(ranks) < 2:
        return True
    sizes = [[size_of(x, axis) if -axis <= x.rank else 1 for axis in range(-max(ranks), -2)] for x in (left, right)]
    differing = [pair for pair in zip(*sizes) if pair[0] != pair[1]]
    if len(differing) < 2:  # Then the counts of matrices differ too.
        return False
    return not any(all(size == 1 for size in side) for side in zip(*differing))  # Or only that side grows.


def _with_batch_of(g: Builder, x: Var, other: Var) -> Var:
    """For any ranks, in operators that old opsets have too. A vector stays as it is."""
    own = g.Shape(x)
    batch_end = g.Where(g.Shape(own) > 1, g.ints(-2), g.ints(0))
    batch, matrix = g.Slice(g.Shape(other), [0], batch_end), g.Slice(own, [-2], [np.iinfo(np.int64).max])
    return g.Expand(x, g.Concat(batch, matrix, axis=0))


def _keep_reduced_axes(g: Builder, node: Node) -> Var | None:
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


def _break_ties_by_position(g: Builder, node: Node) -> list[Var] | None:
    """Of a long row, CUDA takes equal values in any order. So a second sort is by their rank, and then their place."""
    x = node[0]
    axis = node.attrs.get("axis", -1) % x.rank
    if not node.raw.outputs[1].uses() or (x.shape[axis] or np.inf) <= _LONGEST_STABLE_SORT:
        return None

    def along(rows: Var, start: int, stop: int = np.iinfo(np.int64).max) -> Var:
        return g.Slice(rows, [start], [stop], [axis])

    values, chosen = g.TopK(x, node[1], axis=axis, largest=node.attrs.get("largest", 1), outputs=2)
    padded = g.Concat(along(x, 0, 1), values, axis=axis)  # So that it has a last value, even when none is asked for.
    steps = g.Not(g.Equal(along(padded, 0, -1), values)).astype(np.int64)
    ranks, count = g.CumSum(steps, np.int64(axis)), x.size(axis)
    last_rank = g.ReduceSum(steps.astype(np.float64), [axis]).astype(np.int64)
    every_rank = last_rank + g.Not(g.Equal(x, along(padded, -1))).astype(np.int64)
    places = g.arange(count).reshape(count, *[1] * (x.rank - axis - 1))
    keys = g.ScatterElements(every_rank, chosen, ranks, axis=axis) * count + places
    order = g.TopK(keys, node[1], axis=axis, largest=0, outputs=2)[1]
    return [g.GatherElements(x, order, axis=axis), order]
