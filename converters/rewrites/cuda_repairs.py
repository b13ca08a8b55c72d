"""Spells out what ONNX Runtime's CUDA kernels get wrong or refuse. These apply even where rewrites are off."""

from __future__ import annotations

import onnx_ir as ir

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, size_of, try_rule


def repair_for_cuda(graph: ir.Graph) -> None:
    for raw in list(graph.all_nodes()):
        if not raw.domain and (repair := _REPAIRS.get(raw.op_type)):
            try_rule(repair, raw)


def _broadcast_batches(g: Builder, node: Node) -> Var | None:
    """CUDA takes any two batches of as many matrices, such as [3, 1] and [3], to be alike."""
    left, right = node[0], node[1]
    if min(left.rank, right.rank) < 3:
        return None
    rank = max(left.rank, right.rank)
    sizes = [[size_of(x, axis) if -axis <= x.rank else 1 for axis in range(-rank, -2)] for x in (left, right)]
    differing = [pair for pair in zip(*sizes) if pair[0] != pair[1]]
    if len(differing) < 2:  # Then the counts of matrices differ too.
        return None
    if any(all(size == 1 for size in side) for side in zip(*differing)):  # Only that side grows.
        return None
    return node.on(
        *(g.Expand(x, g.ints(other.sizes(0, other.rank - 2), 1, 1)) for x, other in ((left, right), (right, left)))
    )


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


_REPAIRS = {
    "MatMul": _broadcast_batches,
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), _keep_reduced_axes),
}
