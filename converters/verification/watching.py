"""Shows the inner values of an ONNX graph, for the second stage's check."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from converters.converted import ConvertedModel
from converters.graph import graphs, kinds, nodes
from converters.options import Feeds

_LOOK_BACK = 8


@dataclass
class Watched:
    graph: bytes  # The portable one, with the values as further outputs.
    names: list[str]  # Of the values.
    output_names: list[str]
    is_random: bool

    @property
    def output_count(self) -> int:
        """Of the model's own."""
        return len(self.output_names) - len(self.names)

    def outputs_among(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return arrays[: self.output_count]

    def replace_in(self, graph: ir.Graph) -> None:
        """Makes outputs of the values, and has their users read further inputs."""
        _watch(graph, self.names, replace_them=True)

    def given(self, arrays: list[np.ndarray]) -> Feeds:
        """Those inputs, from what `graph` gave."""
        return dict(zip(map(_given_name, self.names), arrays[self.output_count :]))


def watched(portable: ConvertedModel, values: list[ir.Value]) -> Watched:
    """`values` are of the graph in its editable form, which may have some of its own."""
    model = ir.from_proto(onnx.load_from_string(bytes(portable.graph)))
    present = {value.name for node in model.graph for value in node.outputs}
    names = [name for value in values if (name := value.name or "") in present]
    is_random = any(node.op_type in kinds.RANDOM for node in model.graph.all_nodes())
    _watch(model.graph, names, replace_them=False)
    output_names = [value.name or "" for value in model.graph.outputs]
    return Watched(ir.to_proto(model).SerializeToString(), names, output_names, is_random)


def every_value(graph: ir.Graph) -> list[ir.Value]:
    """The floats that depend on the values of an input."""
    varying = dict.fromkeys(graph.inputs)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and any(value in varying for value in graphs.read_by(node)):
            varying |= dict.fromkeys(node.outputs)
    return [
        value
        for value in varying
        if value.type == ir.TensorType(ir.DataType.FLOAT) and value.producer() and value.uses()
    ]


def values_before_losses(graph: ir.Graph) -> list[ir.Value]:
    """The operands of whatever is discontinuous, and of the last few nodes that lose information."""
    values = every_value(graph)
    decisive = {value for node in graph if _is_discontinuous(node) for value in graphs.read_by(node)}
    lossy = [value for value in values if any(node.op_type in kinds.SATURATING for node in value.consumers())]
    return [value for value in values if value in decisive or value in lossy[-_LOOK_BACK:]]


def _is_discontinuous(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return bool(node.domain or graphs.subgraphs(node)) or node.op_type in kinds.DISCONTINUOUS


def _watch(graph: ir.Graph, names: list[str], replace_them: bool) -> None:
    """Makes outputs of the named values, and fixes the seed of random numbers."""
    by_name = {value.name: value for node in graph for value in node.outputs}
    for name in names:
        value = by_name[name]
        if replace_them:
            given = ir.Value(name=_given_name(name), type=value.type, shape=value.shape and value.shape.copy())
            graph.inputs.append(given)
            value.replace_all_uses_with(given)
        graph.append(copy := nodes.identity(value))
        label = (by_name[name].producer() or copy).name or ""
        copy.outputs[0].name = f"the result of {label.partition('/')[0] or 'a node'} ({name})"
        graph.outputs.append(copy.outputs[0])
    for node in graph.all_nodes():
        if node.op_type in kinds.RANDOM and node.op_type != "Dropout":
            node.attributes.add(ir.AttrFloat32("seed", 1))


def _given_name(name: str) -> str:
    return f"the given value {name}"
