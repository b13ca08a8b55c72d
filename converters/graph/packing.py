"""Serialises a graph, with its large tensors in one buffer beside it."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from converters.atomic_files import writing
from converters.converted import ALIGNMENT, WEIGHTS_FILE, Buffer, ConvertedModel, aligned_buffer
from converters.graph.nodes import onnx_dtype
from converters.report import ConversionReport
from converters.runtime.control import OP_TYPE

_INLINE_BYTES = 1024  # ONNX Runtime reads shapes and the like from the graph itself.
MAX_PROTOBUF_BYTES = 2**31 - 2**20


def pack(model: ir.Model, report: ConversionReport) -> ConvertedModel:
    """The model's large initializers are left pointing at the weights."""
    tensors = {
        value: value.const_value.numpy() for value in model.graph.initializers.values() if value.const_value is not None
    }
    large = {value: array for value, array in tensors.items() if array.nbytes > _INLINE_BYTES}
    offsets = [0, *itertools.accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in large.values())]
    weights = aligned_buffer(offsets[-1])
    for (value, array), offset in zip(large.items(), offsets):
        np.ndarray(array.shape, array.dtype, weights, offset)[...] = array
        value.const_value = ir.ExternalTensor(
            WEIGHTS_FILE,
            offset,
            array.nbytes,
            onnx_dtype(array.dtype),
            shape=ir.Shape(array.shape),
            name=value.name or "",
        )
    copied = sum(array.nbytes for value, array in large.items() if any(map(_rearranges, value.consumers())))
    return ConvertedModel(report, ir.to_proto(model).SerializeToString(), weights, copied)


def _rearranges(node: ir.Node) -> bool:
    return node.op_type not in ("Gather", OP_TYPE)


def unpack(graph: Buffer, weights: Buffer) -> ir.Model:
    """The reverse of `pack`. Tensors are views of `weights`."""
    return with_weights(onnx.load_from_string(bytes(graph)), weights)


def with_weights(proto: onnx.ModelProto, weights: Buffer) -> ir.Model:
    model = ir.from_proto(proto)
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            array = np.frombuffer(weights, tensor.dtype.numpy(), tensor.size, tensor.offset or 0)
            value.const_value = ir.Tensor(array.reshape(tensor.shape.numpy()), name=value.name)
    return model


def save_job(channel: object, converted: ConvertedModel, path: Path) -> list[Path]:
    """Writes one ONNX file, plus NAME.data for a model above 2 GB. A failure leaves existing files as they were."""
    model = unpack(converted.graph, converted.weights)
    is_large = len(converted.graph) + len(converted.weights) > MAX_PROTOBUF_BYTES
    data = f"{path.name}.data"
    with writing(path) as partial:
        ir.save(model, partial, format="protobuf", external_data=data if is_large else None)
    return [path.with_name(data), path] if is_large else [path]
