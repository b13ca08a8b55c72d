"""Whole-graph chores: dropping dead nodes, adopting constants and naming."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from converters.nodes import IR_VERSION, OPSET, detach


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def insert_after(graph: ir.Graph, value: ir.Value, added: list[ir.Node]) -> None:
    if producer := value.producer():
        graph.insert_after(producer, added)
    else:
        graph.insert_before(graph[0], added)


def prune(graph: ir.Graph) -> None:
    """Removes the nodes that no output depends on."""
    for node in reversed(graph):
        if any(output.uses() or output.is_graph_output() for output in node.outputs):
            for inner in subgraphs(node):
                prune(inner)
            continue
        for inner in subgraphs(node):
            for nested in inner.all_nodes():
                detach(nested)
        detach(node)
        graph.remove(node)


def finish(graph: ir.Graph) -> ir.Model:
    """A model with the constants in use as its initializers, and unique names for values and nodes."""
    prune(graph)
    graph.initializers.clear()
    public = {*graph.inputs, *graph.outputs}
    taken = {value.name for value in public}
    names = (name for index in range(2**62) if (name := f"v{index}") not in taken)
    for inner in all_graphs(graph):
        for value in (*inner.inputs, *(output for node in inner for output in node.outputs)):
            if value not in public:
                value.name = next(names)
    adopted: dict[object, ir.Value] = {}
    for index, node in enumerate(graph.all_nodes()):
        node.name = f"{(node.name or node.op_type).partition('~')[0]}~{index}"
        if node.op_type == "Conv" and node.outputs[0] not in public:
            node.outputs[0].name = node.name  # ONNX Runtime renames a convolution after its result.
        for slot, operand in enumerate(node.inputs):
            if operand is None or (tensor := operand.const_value) is None:
                continue
            key = (tensor.dtype, tuple(tensor.shape), tensor.tobytes()) if tensor.size <= 16 else operand
            if key not in adopted:
                adopted[key] = operand
                operand.name = next(names)
                graph.register_initializer(operand)
            node.replace_input_with(slot, adopted[key])
    graph.opset_imports.update({node.domain: 1 for node in graph.all_nodes()} | {"": OPSET})
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="paddle-ort")
