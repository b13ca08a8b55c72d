"""float16 for the GPU, on request. Not exact, so the result is verified with a tolerance that allows for it.

Convolutions and matrix products go to float16, and so do the cheap operators between them. Everything else, such as
softmax, norms, reductions, division and a detector's box arithmetic, stays float32.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from converters.graph import graphs, kinds
from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, is_float32, maker, try_rule

_HEAVY = (*kinds.CONVOLUTIONS, *kinds.PRODUCTS, "Attention")
_CHEAP = (*kinds.ACTIVATIONS, *kinds.POOLS, *kinds.GLOBAL_POOLS, *kinds.REARRANGING, "Add", "Mul", "Resize")
_LARGEST = float(np.finfo(np.float16).max)


def to_half(graph: ir.Graph, keep: Collection[str], emulate: bool = False) -> None:
    """`keep` names Paddle operators. `emulate` rounds each result instead, which is how a CPU can check it."""
    leads_to_heavy: set[ir.Node] = set()
    for raw in reversed(graph):
        if raw.op_type in _HEAVY or (raw.op_type in _CHEAP and leads_to_heavy.intersection(raw.successors())):
            leads_to_heavy.add(raw)
    halves: dict[ir.Value, ir.Value] = {}  # From a float32 value to the float16 one that it is a cast of.

    def replace(g: Builder, node: Node) -> Var | None:
        # Resize's scales are float32 whatever its data is.
        floats = {
            k: x
            for k, x in enumerate(node.inputs)
            if x is not None and is_float32(x) and not (k and node.op_type == "Resize")
        }
        follows = any(x.value in halves for x in floats.values())
        if not is_float32(node.out) or len(node.raw.outputs) > 1 or not (node.raw.op_type in _HEAVY or follows):
            return None
        if any(x.const is not None and np.abs(x.const).max(initial=0) > _LARGEST for x in floats.values()):
            return None
        inputs = list(node.inputs)
        for index, x in floats.items():
            half = Var(g, halves[x.value]) if x.value in halves else x.astype(np.float16)
            inputs[index] = half.astype(np.float32) if emulate else half
        result = node.on(*inputs)
        result.value.type = result.value.type or ir.TensorType(ir.DataType.FLOAT if emulate else ir.DataType.FLOAT16)
        restored = (half := result.hint(node.out.shape).astype(np.float16)).astype(np.float32)
        halves[restored.value] = half.value
        return restored

    for raw in [raw for raw in graph if raw in leads_to_heavy and (raw.name or "").partition(" ")[0] not in keep]:
        try_rule(replace, raw)
    graphs.prune(graph)


def with_half_edges(graph: ir.Graph) -> None:
    """Makes the float32 inputs and outputs float16."""
    g = Builder()
    for value in [value for value in graph.inputs if value.dtype == ir.DataType.FLOAT]:
        uses, value.type = list(value.uses()), ir.TensorType(ir.DataType.FLOAT16)
        widened = Var(g, value).astype(np.float32)
        graph.insert_before(graph[0], g.nodes.pop())
        for user, slot in uses:
            user.replace_input_with(slot, widened.value)
    for value in [value for value in graph.outputs if value.dtype == ir.DataType.FLOAT]:
        copy = maker(Var(g, value), "Identity", shared=True)
        assert copy is not None
        copy.raw.replace_input_with(0, copy[0].astype(np.float16).value)
        graph.insert_before(copy.raw, g.nodes)
        value.type, g.nodes = ir.TensorType(ir.DataType.FLOAT16), []
