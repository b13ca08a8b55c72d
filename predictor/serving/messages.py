"""The protocol's gRPC messages, built at import: generated code would tie us to one version of protobuf."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Fields in the order of their numbers, from 1. A star marks a repeated one. On the wire, a map is a list of entries.
_MESSAGES = {
    "Empty": "",
    "ServerLiveResponse": "bool live",
    "ReadyResponse": "bool ready",
    "ServerMetadataResponse": "string name, string version, string* extensions",
    "ModelRequest": "string name, string version",
    "TensorMetadata": "string name, string datatype, int64* shape",
    "ModelMetadataResponse": "string name, string* versions, string platform, TensorMetadata* inputs, "
    "TensorMetadata* outputs",
    "Parameter": "bool bool_param, int64 int64_param, string string_param, double double_param, uint64 uint64_param",
    "Entry": "string key, Parameter value",
    "Contents": "bool* bools, int32* ints, int64* int64s, uint32* uints, uint64* uint64s, float* floats, "
    "double* doubles, bytes* strings",
    "Tensor": "string name, string datatype, int64* shape, Entry* parameters, Contents contents",
    "RequestedOutput": "string name, Entry* parameters",
    "ModelInferRequest": "string model_name, string model_version, string id, Entry* parameters, Tensor* inputs, "
    "RequestedOutput* outputs, bytes* raw_input_contents",
    "ModelInferResponse": "string model_name, string model_version, string id, Entry* parameters, Tensor* outputs, "
    "bytes* raw_output_contents",
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (kind, field_name) in enumerate((text.split() for text in fields.split(",") if text), 1):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # Our own, so that a client library in the same process cannot clash.
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


MESSAGES = _build()
