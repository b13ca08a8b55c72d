"""Whole-graph chores: dropping dead nodes, adopting constants and naming."""

from __future__ import annotations

import collections
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from converters.graph.nodes import IR_VERSION, OPSET, detach

logging.getLogger("onnx_ir").setLevel(logging.WARNING)  # Paddle would print each step of its passes.


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its operands, and the values that its subgraphs take from around it."""
    inner = [raw for graph in subgraphs(node) for raw in graph.all_nodes()]
    own = {value for raw in inner for value in raw.outputs}
    return [value for raw in (node, *inner) for value in raw.inputs if value is not None and value not in own]


def insert_after(graph: ir.Graph, value: ir.Value, added: list[ir.Node]) -> None:
    if producer := value.producer():
        graph.insert_after(producer, added)
    else:
        graph.insert_before(graph[0], added)


def prune(graph: ir.Graph, keeping: Iterable[ir.Value] = ()) -> None:
    """Removes the nodes that neither an output nor one of those values depends on.

    Unlike onnx-ir's pass, it also frees what their subgraphs read.
    """
    kept = set(keeping)
    for node in reversed(graph):
        if any(output.uses() or output.is_graph_output() or output in kept for output in node.outputs):
            for inner in subgraphs(node):
                prune(inner)
            continue
        for inner in subgraphs(node):
            for nested in inner.all_nodes():
                detach(nested)
        detach(node)
        graph.remove(node)


def finish(graph: ir.Graph, opset: int = OPSET) -> None:
    """Makes the constants in use the graph's initializers, one copy of each, and names every value and node anew."""
    prune(graph)
    graph.initializers.clear()
    public = {*graph.inputs, *graph.outputs}
    taken = {value.name for value in public}
    names = (name for index in itertools.count() if (name := f"v{index}") not in taken)
    for inner in all_graphs(graph):
        for value in (*inner.inputs, *(output for node in inner for output in node.outputs)):
            if value not in public:
                value.name = next(names)
    for index, node in enumerate(graph.all_nodes()):
        node.name = f"{(node.name or node.op_type).partition('~')[0]}~{index}"
        for operand in node.inputs:
            if operand is not None and operand.const_value is not None and not operand.is_initializer():
                operand.name = operand.name if operand in public else next(names)
                graph.register_initializer(operand)
    graph.opset_imports.update({node.domain: 1 for node in graph.all_nodes()} | graph.opset_imports | {"": opset})
    _merge_equal_constants(graph)


def _merge_equal_constants(graph: ir.Graph) -> None:
    """Unlike onnx-ir's pass, it hashes only those that begin alike, and so hardly any large weight."""
    alike = collections.defaultdict(list)
    for value in graph.initializers.values():
        if value.const_value is not None and not value.is_graph_input() and not value.is_graph_output():
            array = value.const_value.numpy()
            alike[value.const_value.dtype, array.shape, array.flat[:64].tobytes()].append((value, array))
    for group in (group for group in alike.values() if len(group) > 1):
        first: dict[bytes, ir.Value] = {}
        for value, array in group:
            if (kept := first.setdefault(hashlib.sha256(array.tobytes()).digest(), value)) is not value:
                value.replace_all_uses_with(kept)
                del graph.initializers[str(value.name)]


def as_model(graph: ir.Graph) -> ir.Model:
    finish(graph)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="paddle-ort")
