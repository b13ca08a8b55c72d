"""Spells out what ONNX Runtime's CUDA kernels get wrong or refuse. These apply even where rewrites are off."""

from __future__ import annotations

import onnx_ir as ir

from converters.graph.kinds import RECURRENT, REDUCTIONS
from converters.graph.matching import Replace, try_rule
from converters.graph.nodes import OPSET
from converters.rewrites.cuda_repairs import elementwise, indexing, products, reductions, sorting

_FIRST_OPSET_TO_SLICE_BY_INPUTS = 10
# Each with the first opset that it can be written in. A repair also sees the nodes that earlier ones made.
_REPAIRS: list[tuple[Replace, tuple[str, ...], int]] = [
    (products.broadcast_batches, ("MatMul",), _FIRST_OPSET_TO_SLICE_BY_INPUTS),
    (reductions.reach_infinity, ("ReduceMax", "ReduceMin"), OPSET),
    (reductions.keep_reduced_axes, REDUCTIONS, OPSET),
    (reductions.normalize_one_pixel, ("InstanceNormalization",), OPSET),
    (reductions.normalize_in_float64, ("LayerNormalization",), OPSET),
    (sorting.sort_nan_last, ("TopK",), OPSET),
    (sorting.break_ties_by_position, ("TopK",), OPSET),
    (indexing.select_from_nothing, ("Compress",), OPSET),
    (indexing.scatter_without_nan, ("ScatterElements", "ScatterND"), OPSET),
    (indexing.sample_nowhere_at_nan, ("DeformConv",), OPSET),
    (indexing.check_step_size, RECURRENT, OPSET),
    (elementwise.keep_nan, ("Sign",), OPSET),
    (elementwise.give_an_axis, ("Gelu",), OPSET),
]


def repair_for_cuda(graph: ir.Graph, opset: int = OPSET) -> int:
    """Returns how many nodes it replaced."""
    count = 0
    for repair, op_types, first_opset in _REPAIRS:
        suspects = [raw for raw in graph.all_nodes() if not raw.domain and raw.op_type in op_types]
        count += sum(try_rule(repair, raw) for raw in suspects if opset >= first_opset and raw.graph is not None)
    return count
