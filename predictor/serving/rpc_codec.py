"""Inference requests and responses as gRPC messages."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from predictor.serving import tensors
from predictor.serving.calls import Call, Output, Parameters, Request
from predictor.serving.messages import MESSAGES
from predictor.serving.protocol import MAX_ENTRIES, MAX_RANK, MAX_STRINGS, PIECE_BYTES, Buffer, Limits, RequestError
from predictor.serving.tensors import WireTensor

_CONTENTS = {
    "BOOL": "bools", "INT8": "ints", "INT16": "ints", "INT32": "ints", "INT64": "int64s", "UINT8": "uints",
    "UINT16": "uints", "UINT32": "uints", "UINT64": "uint64s", "FP32": "floats", "FP64": "doubles", "BYTES": "strings",
}  # fmt: skip
# In the order of Triton's enum, from 1.
_CONFIG_TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
# Protobuf's wire types, and what each thing takes once it is parsed.
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_RAW_OUTPUT_TAG = bytes([6 << 3 | _DELIMITED])
_PACKED_BYTES = {"shape": 8, "int64s": 8, "uint64s": 8, "ints": 4, "uints": 4, "bools": 1}
_MAX_FIELDS = MAX_STRINGS + 64 * MAX_ENTRIES


def parse(kind: str, data: bytes, limits: Limits) -> Any:
    """A message can parse to 50 times its size, so a long one is measured first."""
    try:
        if len(data) > PIECE_BYTES:
            _check_parsed_size(memoryview(data), MESSAGES[kind].DESCRIPTOR, limits)
        return MESSAGES[kind].FromString(data)
    except (DecodeError, IndexError):
        raise RequestError(f"The message is not a valid {kind}.") from None


def request_from(message: Any) -> Request:
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise RequestError(f"raw_input_contents has {len(raw)} entries for {len(message.inputs)} inputs.")
    inputs = []
    for index, tensor in enumerate(_entries(message.inputs)):
        data = raw[index] if raw else functools.partial(_contents, tensor)
        inputs.append(WireTensor(tensor.name, tensor.datatype, tensor.shape[: MAX_RANK + 1], _parameters(tensor), data))
    outputs = {output.name: _parameters(output) for output in _entries(message.outputs)}
    return Request(message.id, _parameters(message), inputs, outputs)


def render(about: dict[str, str], call: Call, outputs: Sequence[Output], limits: Limits) -> list[Buffer]:
    response = MESSAGES["ModelInferResponse"](**about, id=call.id)
    for output in outputs:
        parameters = [{"key": key, "value": {"string_param": value}} for key, value in output.parameters.items()]
        response.outputs.add(**output.header, parameters=parameters)
    parts = [response.SerializeToString()]
    for data in (tensors.to_bytes(output.array) for output in outputs):  # Protobuf would copy each four times.
        parts += [_RAW_OUTPUT_TAG, _as_varint(len(data)), data]
    return [b"".join(parts)]


def configuration(described: dict[str, Any]) -> dict[str, Any]:
    for tensor in described["input"] + described["output"]:
        tensor["data_type"] = _CONFIG_TYPES.split().index(tensor["data_type"].removeprefix("TYPE_")) + 1
        tensor.pop("format", None)
    return {"config": described}


def _entries(entries: Any) -> Any:
    if len(entries) > MAX_ENTRIES:
        raise RequestError(f"The request is past the limit of {MAX_ENTRIES} inputs, outputs or parameters.", 413)
    return entries


def _parameters(owner: Any) -> Parameters:
    return {entry.key: value for entry in _entries(owner.parameters) for _, value in entry.value.ListFields()}


def _contents(tensor: Any) -> Iterator[Sequence[Any]]:
    if tensor.datatype not in _CONTENTS:
        raise RequestError(f"{tensor.datatype} can be sent only in raw_input_contents.")
    return tensors.in_pieces(getattr(tensor.contents, _CONTENTS[tensor.datatype]))


def _check_parsed_size(data: memoryview, descriptor: Any, limits: Limits) -> None:
    messages = numbers = 0
    for count, (field, content) in enumerate(_fields(data, descriptor)):
        if field and field.message_type:
            messages += 1
        elif field and field.name in _PACKED_BYTES:  # Each number ends with a byte below 128.
            numbers += _PACKED_BYTES[field.name] * int(np.count_nonzero(np.frombuffer(content, np.uint8) < 128))
        if count > _MAX_FIELDS or messages > 64 * MAX_ENTRIES or numbers > limits.body_bytes:
            raise RequestError("The message has too many fields or numbers. Send tensors in raw_input_contents.", 413)


def _fields(data: memoryview, descriptor: Any) -> Iterator[tuple[Any, memoryview]]:
    """Each field at any depth, with its content. None stands for a field that we do not know."""
    end = 0
    while end < len(data):
        tag, start = _varint(data, end)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3 & 0xFFFF), tag & 7
        if wire_type == _VARINT:
            end = _varint(data, start)[1]
        elif wire_type == _DELIMITED:
            size, start = _varint(data, start)
            end = start + size
        elif wire_type in (_FIXED_32, _FIXED_64):
            end = start + (4 if wire_type == _FIXED_32 else 8)
        else:
            raise DecodeError
        yield field, data[start:end]
        if field and field.message_type and wire_type == _DELIMITED:
            yield from _fields(data[start:end], field.message_type)


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[start + index] & 127) << 7 * index
        if data[start + index] < 128:
            return value, start + index + 1
    raise DecodeError


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _as_varint(value >> 7)
