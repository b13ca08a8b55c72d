"""Decides whether several runs of one session may be on a GPU at once.

The arena keeps a freed buffer for the stream that may still be using it. But some of ONNX Runtime's CUDA kernels take
their temporaries without naming a stream, so another run can be given one and write over it.
"""

from __future__ import annotations

import onnx_ir as ir

from converters.graph.kinds import CONVOLUTIONS, PRODUCTS

_ALWAYS_CARELESS = ("Einsum", "Attention", "Loop", "Scan")
_CARELESS_OFF_THE_LAST_AXIS = ("Softmax", "LogSoftmax")
_STOP_A_TRANSPOSE = (*PRODUCTS, *CONVOLUTIONS, "LayerNormalization", "Shape")


def runs_may_overlap(graph: ir.Graph) -> bool:
    return not any(map(_is_careless, graph.all_nodes()))


def _is_careless(node: ir.Node) -> bool:
    if node.op_type in _ALWAYS_CARELESS:
        return True
    if "Sequence" in node.op_type:
        return True
    if any(isinstance(value.type, ir.SequenceType) for value in node.outputs):
        return True
    if node.op_type not in _CARELESS_OFF_THE_LAST_AXIS:
        return False
    if not _is_on_the_last_axis(node):
        return True
    return _follows_a_transpose(node)


def _is_on_the_last_axis(node: ir.Node) -> bool:
    axis, shape = node.attributes.get_int("axis", -1), node.outputs[0].shape
    if shape is None:
        return axis == -1
    return axis in (-1, len(shape) - 1)


def _follows_a_transpose(node: ir.Node) -> bool:
    """ONNX Runtime may move it past the node, which then works on another axis."""
    pending, seen = [node], {node}
    while pending:
        for earlier in pending.pop().predecessors():
            if earlier.op_type == "Transpose":
                return True
            if earlier not in seen and not earlier.domain and earlier.op_type not in _STOP_A_TRANSPOSE:
                seen.add(earlier)
                pending.append(earlier)
    return False
