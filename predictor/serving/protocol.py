"""What HTTP and gRPC requests have in common: tensors, limits and errors."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from predictor.errors import InputError
from predictor.tensors.specs import TensorSpec, dtype_named, find

MAX_RANK = 8
MAX_STRINGS = 2**20  # Each becomes an object, at many times its size on the wire.
_DTYPE_NAMES = {
    "BOOL": "bool", "UINT8": "uint8", "UINT16": "uint16", "UINT32": "uint32", "UINT64": "uint64", "INT8": "int8",
    "INT16": "int16", "INT32": "int32", "INT64": "int64", "FP16": "float16", "BF16": "bfloat16", "FP32": "float32",
    "FP64": "float64", "BYTES": "object",
}  # fmt: skip
DATATYPES = {dtype_named(name): datatype for datatype, name in _DTYPE_NAMES.items()}
_ELEMENT_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "V": {int, float},
    "O": {str},
}


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 * 2**20
    tensor_bytes: int = 64 * 2**20
    held_bytes: int = 512 * 2**20  # Of all the requests that are being read, are waiting or are running.
    queue: int = 64  # For each model.
    batch_rows: int = 8
    seconds: float = 60.0


class RequestError(Exception):
    """Its message goes to the client, so it names no path."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message[:1000])
        self.status = status


def describe(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": s.name, "datatype": DATATYPES[s.dtype], "shape": s.paddle_shape} for s in specs if s.dtype is not None
    ]


def check_header(inputs: Sequence[TensorSpec], name: Any, datatype: Any, shape: Any, limits: Limits) -> TensorSpec:
    """Everything that can be refused before the data is touched."""
    try:
        spec = inputs[find(inputs, name, "input")]
        if not isinstance(shape, list) or len(shape) > MAX_RANK or not all(type(n) is int and n >= 0 for n in shape):
            raise RequestError(f"The shape of {name!r} must be a list of at most {MAX_RANK} sizes, none negative.")
        spec.check_shape(shape)
    except InputError as error:
        raise RequestError(str(error)) from None
    assert spec.dtype is not None
    if datatype != DATATYPES[spec.dtype]:
        raise RequestError(
            f"Input {name!r} has the datatype {DATATYPES[spec.dtype]}, but the request gives {datatype!r}."
        )
    # A size of 0 must not excuse the others, which a model may allocate by.
    count = math.prod(size or 1 for size in shape)
    if count * spec.dtype.itemsize > limits.tensor_bytes or (spec.dtype.kind == "O" and count > MAX_STRINGS):
        limit = f"{limits.tensor_bytes} bytes" + f" or {MAX_STRINGS} strings" * (spec.dtype.kind == "O")
        raise RequestError(f"Input {name!r} of shape {shape} is past the limit of {limit} for a tensor.", 413)
    return spec


def check_names(given: Sequence[str], inputs: Sequence[TensorSpec]) -> None:
    required = [spec.name for spec in inputs if spec.required]
    if len(set(given)) < len(given) or not set(given) >= set(required):
        raise RequestError(f"The request must give each of the inputs {required} once; it gives {list(given)}.")


def check_outputs(names: Sequence[Any], outputs: Sequence[TensorSpec]) -> tuple[str, ...]:
    """The outputs to return: all, if none is named."""
    try:
        return tuple(
            dict.fromkeys([outputs[find(outputs, n, "output")].name for n in names] or [s.name for s in outputs])
        )
    except InputError as error:
        raise RequestError(str(error)) from None


def check_parameters(names: Any) -> None:
    for name in names:
        if name == "classification" or name.startswith(("shared_memory", "sequence_")):
            raise RequestError(f"The parameter {name!r} belongs to an extension that this server does not have.")


def time_limit(microseconds: Any, limits: Limits) -> float:
    """From the `timeout` parameter, as Triton's clients send it."""
    if type(microseconds) is not int or microseconds < 0:
        raise RequestError("The timeout parameter must be a whole number of microseconds.")
    return min(microseconds / 1e6, limits.seconds) if microseconds else limits.seconds


def from_bytes(spec: TensorSpec, shape: list[int], data: bytes | memoryview) -> np.ndarray:
    assert spec.dtype is not None
    if spec.dtype.kind == "O":
        return from_elements(spec, shape, _strings(spec, data, math.prod(shape)))
    if len(data) != (size := math.prod(shape) * spec.dtype.itemsize):
        raise RequestError(f"Input {spec.name!r} of shape {shape} needs {size} bytes, but has {len(data)}.")
    array = np.frombuffer(data, np.uint8) != 0 if spec.dtype.kind == "b" else np.frombuffer(data, spec.dtype)
    return (array if array.flags.aligned else array.copy()).reshape(shape)


def from_elements(spec: TensorSpec, shape: list[int], elements: Sequence[Any]) -> np.ndarray:
    assert spec.dtype is not None
    if len(elements) != math.prod(shape):
        raise RequestError(
            f"Input {spec.name!r} of shape {shape} needs {math.prod(shape)} values, but has {len(elements)}."
        )
    if wrong := set(map(type, elements)) - _ELEMENT_TYPES[spec.dtype.kind]:
        raise RequestError(f"Input {spec.name!r} is {DATATYPES[spec.dtype]}, but holds a {wrong.pop().__name__}.")
    try:
        with np.errstate(over="raise"):
            return np.array(elements, spec.dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise RequestError(f"Input {spec.name!r} holds a value out of range for {DATATYPES[spec.dtype]}.") from None


def to_bytes(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.kind != "O":
        return np.ravel(array).view(np.uint8).data
    return b"".join(struct.pack("<I", len(data)) + data for data in (text.encode() for text in array.ravel()))


def decoded(spec: TensorSpec, data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise RequestError(f"Input {spec.name!r} must hold UTF-8 text.") from None


def _strings(spec: TensorSpec, data: bytes | memoryview, count: int) -> list[str]:
    strings: list[str] = []
    end = 0
    while len(strings) < count and end + 4 <= len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(decoded(spec, data[start:end]))
    if end != len(data):
        raise RequestError(f"Input {spec.name!r} is not {count} strings, each after its 4-byte length.")
    return strings
