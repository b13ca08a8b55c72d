"""Brings any ONNX model to the form of our own graphs, which is what rewrites and kernels expect."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from converters import runtime
from converters.converted import ConvertedModel
from converters.errors import Decline
from converters.graph import graphs, kinds, nodes
from converters.graph.packing import pack, with_weights
from converters.report import ConversionReport
from converters.samples.inputs import recorded_probes
from converters.sources.files import OnnxSource


def read(source: OnnxSource, libraries: Sequence[Path] = (), for_rewrites: bool = True) -> ConvertedModel:
    """The same graph, with its weights gathered beside it. Raises Decline for one that is better left alone."""
    # First, since ONNX Runtime refuses weights that lie outside the model's folder.
    session = runtime.open_session(source.model, b"", runtime.quiet_options(libraries))
    has_defaults = bool(session.get_overridable_initializers())
    if has_defaults and for_rewrites:
        raise Decline("its weights are inputs too, so they may change")
    reported = {output.name: output.shape for output in session.get_outputs()}
    del session
    path = source.model
    model = ir.load(path, "protobuf") if isinstance(path, Path) else ir.from_proto(onnx.load_from_string(path))
    if for_rewrites and any(node.op_type in kinds.QUANTIZED for node in model.graph.all_nodes()):
        raise Decline("it is quantised, and ONNX Runtime looks for such layers as they are")
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    if not has_defaults:
        passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, nodes.IR_VERSION)
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            if Path(tensor.path) not in source.weight_files():
                raise Decline(f"a change to {tensor.location} would go unnoticed")
            value.const_value = ir.Tensor(tensor.numpy(), name=value.name)
    for value in model.graph.outputs:  # Users must see the shapes that they would see without us.
        value.shape = ir.Shape(reported[value.name]) if reported[value.name] else value.shape
    return pack(model, ConversionReport())


def editable(portable: ConvertedModel, keeps_opset: bool = False) -> ir.Model:
    """At our opset, with each value's type and shape, and with each output a copy. Values keep their names."""
    proto = onnx.load_from_string(bytes(portable.graph))
    if _is_as_converted(proto):
        return with_weights(proto, portable.weights)
    declared = [ir.serde.deserialize_type_proto_for_shape(output.type) for output in proto.graph.output]
    _forget_shapes(proto.graph)
    proto = proto if keeps_opset else _at_our_opset(proto)
    model = with_weights(onnx.shape_inference.infer_shapes(proto, data_prop=True), portable.weights)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.IdentityEliminationPass()(model)
    graph = model.graph
    for index, node in enumerate(graph.all_nodes()):
        node.name = f"{node.name or f'{node.op_type} #{index}'}/{node.op_type}"
    for inner in graphs.all_graphs(graph):
        for index, value in enumerate(list(inner.outputs)):
            if value not in graph.inputs:
                inner.append(added := nodes.identity(value))
                inner.outputs[index] = added.outputs[0]
                value.name, added.outputs[0].name = f"{value.name}.before_its_copy", value.name
    for value, shape in zip(graph.outputs, declared):
        value.shape = shape
    return model


def _at_our_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's converter loses external data, so meanwhile those weights are inputs."""
    graph, input_count = proto.graph, len(proto.graph.input)
    external = [copy.copy(tensor) for tensor in graph.initializer if tensor.external_data]
    inline = [copy.copy(tensor) for tensor in graph.initializer if not tensor.external_data]
    del graph.initializer[:]
    graph.initializer.extend(inline)
    graph.input.extend(onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims) for item in external)
    converted = onnx.version_converter.convert_version(proto, nodes.OPSET)
    del converted.graph.input[input_count:]
    converted.graph.initializer.extend(external)
    return converted


def _is_as_converted(proto: onnx.ModelProto) -> bool:
    """Then it records shapes that ONNX cannot infer. Other tools keep our metadata when they edit a graph."""
    recorded = recorded_probes({item.key: item.value for item in proto.metadata_props})
    if recorded is None or ("", nodes.OPSET) not in ((item.domain, item.version) for item in proto.opset_import):
        return False
    sizes = [[size.dim_value or None for size in item.type.tensor_type.shape.dim] for item in proto.graph.input]
    pairs = zip(recorded.inputs, sizes)
    return len(sizes) == len(recorded.inputs) and all(list(x.shape) == given[: len(x.shape)] for x, given in pairs)


def _forget_shapes(graph: onnx.GraphProto) -> None:
    """They go stale when someone frees an input's sizes by hand, and ONNX Runtime lets that pass."""
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g)
