"""Inference requests and responses as JSON, with the binary tensor extension."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from predictor.serving import bounded_json, tensors
from predictor.serving.calls import Call, Output, Parameters, Request
from predictor.serving.protocol import MAX_ENTRIES, Buffer, Limits, RequestError
from predictor.serving.tensors import WireTensor

_JSON_NAMES: dict[type, str] = {list: "array", dict: "object", str: "string"}
_dumps = functools.partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)


def parse(body: bytes | bytearray, json_length: int) -> Request:
    if json_length > len(body):
        raise RequestError(f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes.")
    request, long_arrays = bounded_json.loads_request(body, json_length)
    parameters = parameters_of(request, "The request")
    inputs, rest = [], memoryview(body)[json_length:]
    for item in _entries(request, "inputs", None):
        own = parameters_of(item, "An input")
        name, shape, size = _field(item, "name", str), item.get("shape"), own.get("binary_data_size")
        data: Any
        if size is None:
            numbers = long_arrays.get(item["data"]) if isinstance(item.get("data"), str) else None
            data = functools.partial(numbers.pieces if numbers else functools.partial(_pieces, item), shape)
        elif type(size) is int and 0 <= size <= len(rest):
            data, rest = rest[:size], rest[size:]
        else:
            raise RequestError(f"binary_data_size of {name!r} must be from 0 to the {len(rest)} bytes that are left.")
        inputs.append(WireTensor(name, _field(item, "datatype", str), shape, own, data))
    if rest:
        raise RequestError(f"{len(rest)} bytes are left after the last binary input.")
    outputs = {}
    for item in _entries(request, "outputs", []):
        own = parameters_of(item, "An output")
        outputs[_field(item, "name", str)] = own
    return Request(_field(request, "id", str) if request.get("id") else "", parameters, inputs, outputs)


def render(about: dict[str, str], call: Call, outputs: Sequence[Output], limits: Limits) -> list[Buffer]:
    """The JSON part, then each binary tensor."""
    buffers = {output.name: tensors.to_bytes(output.array) for output in outputs if output.name in call.binary}
    text = bytearray()
    for piece in _json_pieces(about | ({"id": call.id} if call.id else {}), outputs, buffers):
        text += piece
        limits.check_response(len(text))
    return [text, *buffers.values()]


def parameters_of(owner: Any, what: str) -> Parameters:
    if not isinstance(owner, dict):
        raise RequestError(f"{what} must be a JSON object.")
    return _field(owner, "parameters", dict, {})


def _json_pieces(about: dict[str, str], outputs: Sequence[Output], buffers: dict[str, Buffer]) -> Iterator[bytes]:
    """Each object is written without its closing brace, and its long member after it."""
    yield _dumps(about)[:-1] + b',"outputs":['
    for position, output in enumerate(outputs):
        is_binary = output.name in buffers
        parameters = output.parameters | ({"binary_data_size": len(buffers[output.name])} if is_binary else {})
        yield b"," * bool(position) + _dumps(output.header | ({"parameters": parameters} if parameters else {}))[:-1]
        if not is_binary:
            yield b',"data":['
            for index, piece in enumerate(tensors.in_pieces(output.array.ravel())):
                yield b"," * bool(index) + _dumps(_as_json(piece))[1:-1]
            yield b"]"
        yield b"}"
    yield b"]}"


def _as_json(flat: np.ndarray) -> Any:
    flat = flat.astype(np.float32) if flat.dtype.name == "bfloat16" else flat
    if flat.dtype.kind == "O":
        return list(map(tensors.as_text, flat))
    if np.isfinite(flat).all():
        return flat
    values = flat.astype(object)
    for spelling, is_such in tensors.NOT_FINITE.items():
        values[is_such(flat)] = spelling
    return values.tolist()


def _field(owner: Any, name: str, kind: type, default: Any = None) -> Any:
    value = default if owner.get(name) is None else owner[name]
    if not isinstance(value, kind):
        raise RequestError(f'"{name}" must be a JSON {_JSON_NAMES[kind]}.')
    return value


def _entries(request: dict[str, Any], name: str, default: Any) -> list[Any]:
    if len(entries := _field(request, name, list, default)) > MAX_ENTRIES:
        raise RequestError(f"The request is past the limit of {MAX_ENTRIES} {name}.", 413)
    return entries


def _pieces(tensor: dict[str, Any], shape: list[int]) -> Iterator[list[Any]]:
    """Data is flat, or nested as its shape says."""
    data = _field(tensor, "data", list)
    if len(shape) > 1 and data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if not all(type(row) is list and len(row) == size for row in data):
                raise RequestError(f"The data is nested, but not as its shape {shape} says.")
            data = list(itertools.chain.from_iterable(data))
    return tensors.in_pieces(data)
