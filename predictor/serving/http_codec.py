"""Inference requests and responses as JSON, with the binary tensor extension."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from predictor.serving import protocol
from predictor.serving.protocol import Limits, RequestError
from predictor.tensors.specs import TensorSpec

_JSON_NAMES: dict[type, str] = {list: "array", dict: "object", str: "string"}


@dataclass
class InferRequest:
    id: str | None
    feeds: dict[str, np.ndarray]
    outputs: tuple[str, ...]
    binary: set[str]  # The outputs to return as bytes.
    seconds: float


def parse(
    body: bytes, json_length: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], limits: Limits
) -> InferRequest:
    if json_length > len(body):
        raise RequestError(f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes.")
    view = memoryview(body)
    try:
        request = orjson.loads(view[:json_length])  # It refuses nesting past 1024 levels as it reads.
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    parameters = _parameters(request, "The request")
    given, wanted = _field(request, "inputs", list, None), _field(request, "outputs", list, [])
    feeds, rest = [], view[json_length:]
    for item in given:
        size = _parameters(item, "An input").get("binary_data_size")
        shape = item.get("shape")
        spec = protocol.check_header(inputs, item.get("name"), item.get("datatype"), shape, limits)
        if size is None:
            array = protocol.from_elements(spec, shape, _flattened(_field(item, "data", list, None), shape))
        elif type(size) is int and 0 <= size <= len(rest):
            array, rest = protocol.from_bytes(spec, shape, rest[:size]), rest[size:]
        else:
            raise RequestError(
                f"binary_data_size of {spec.name!r} must be from 0 to the {len(rest)} bytes that are left."
            )
        feeds.append((spec.name, array))
        if len(feeds) > len(inputs):
            break
    protocol.check_names([name for name, _ in feeds], inputs)
    if rest:
        raise RequestError(f"{len(rest)} bytes are left after the last binary input.")
    all_binary = parameters.get("binary_data_output", False)
    choices = [_parameters(item, "An output").get("binary_data", all_binary) for item in wanted]
    names = protocol.check_outputs([item.get("name") for item in wanted], outputs)
    binary = {item["name"] for item, is_binary in zip(wanted, choices) if is_binary}
    seconds = protocol.time_limit(parameters.get("timeout", 0), limits)
    identifier = request.get("id") and _field(request, "id", str, None)
    return InferRequest(identifier, dict(feeds), names, set(names) if all_binary and not wanted else binary, seconds)


def render(model: str, version: str, request: InferRequest, results: Sequence[np.ndarray]) -> list[bytes | memoryview]:
    """The JSON part, then each binary tensor."""
    outputs, buffers = [], []
    for name, array in zip(request.outputs, results):
        output: dict[str, Any] = {"name": name, "datatype": protocol.DATATYPES[array.dtype], "shape": array.shape}
        outputs.append(output)
        if name in request.binary:
            buffers.append(protocol.to_bytes(array))
            output["parameters"] = {"binary_data_size": len(buffers[-1])}
        else:
            output["data"] = _as_json(array.ravel())
    response = {"model_name": model, "model_version": version, "outputs": outputs} | (
        {"id": request.id} if request.id else {}
    )
    return [orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY), *buffers]


def _as_json(flat: np.ndarray) -> Any:
    flat = flat.astype(np.float32) if flat.dtype.name == "bfloat16" else flat
    if flat.dtype.kind == "O":
        return flat.tolist()
    # orjson would write null for NaN and both infinities alike.
    return flat if np.isfinite(flat).all() else orjson.Fragment(json.dumps(flat.tolist()))


def _field(owner: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    value = default if owner.get(name) is None else owner[name]
    if not isinstance(value, kind):
        raise RequestError(f'"{name}" must be a JSON {_JSON_NAMES[kind]}.')
    return value


def _parameters(owner: Any, what: str) -> dict[str, Any]:
    if not isinstance(owner, dict):
        raise RequestError(f"{what} must be a JSON object.")
    parameters = _field(owner, "parameters", dict, {})
    protocol.check_parameters(parameters)
    return parameters


def _flattened(data: list[Any], shape: list[int]) -> list[Any]:
    """Data is flat, or nested as its shape says."""
    if len(shape) < 2 or not data or type(data[0]) is not list:
        return data
    data = [data]
    for size in shape:
        if not all(type(row) is list and len(row) == size for row in data):
            raise RequestError(f"The data is nested, but not as its shape {shape} says.")
        data = list(itertools.chain.from_iterable(data))
    return data
