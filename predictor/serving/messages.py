"""The protocol's gRPC messages, built at import: generated code would tie us to one version of protobuf."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from predictor.serving.telemetry import STAGES

# Each field has the next number, from 1, unless it gives its own. A star marks a repeated one. On the wire, a map is
# a list of entries. An enum is its number.
_MESSAGES = {
    "Empty": "",
    "Answer": "bool yes",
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
    "InputConfig": "string name, int32 data_type, int64* dims 4, bool optional 8",
    "OutputConfig": "string name, int32 data_type, int64* dims",
    "InstanceGroup": "string name, int32 count",
    "ModelConfig": "string name, string platform, int32 max_batch_size 4, InputConfig* input, OutputConfig* output, "
    "InstanceGroup* instance_group, Empty dynamic_batching 11, string backend 17",
    "ModelConfigResponse": "ModelConfig config",
    "Duration": "uint64 count, uint64 ns",
    "Durations": ", ".join(f"Duration {stage}" for stage in STAGES),
    "ModelStatistics": "string name, string version, uint64 last_inference, uint64 inference_count, "
    "uint64 execution_count, Durations inference_stats, Empty* batch_stats",
    "ModelStatisticsResponse": "ModelStatistics* model_stats",
    "RepositoryIndexRequest": "string repository_name, bool ready",
    "ModelIndex": "string name, string version, string state, string reason",
    "RepositoryIndexResponse": "ModelIndex* models",
    "Key": "string key",
    "RepositoryModelRequest": "string repository_name, string model_name, Key* parameters",
    "HealthCheckRequest": "string service",
    "HealthCheckResponse": "int32 status",
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Parameter":
            message.oneof_decl.add(name="choice")
        number = 0
        for kind, field_name, *own_number in (text.split() for text in fields.split(",") if text):
            number = int(own_number[0]) if own_number else number + 1
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if name == "Parameter":  # It holds one of its fields, and a 0 must still say which.
                field.oneof_index = 0
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # Our own, so that a client library in the same process cannot clash.
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


MESSAGES = _build()
