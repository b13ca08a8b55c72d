"""Tensors as the protocol carries them, to and from arrays."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from predictor.serving.protocol import MAX_RANK, MAX_STRINGS, Buffer, Limits, RequestError
from predictor.tensors.specs import dtype_named

_DTYPE_NAMES = {
    "BOOL": "bool", "UINT8": "uint8", "UINT16": "uint16", "UINT32": "uint32", "UINT64": "uint64", "INT8": "int8",
    "INT16": "int16", "INT32": "int32", "INT64": "int64", "FP16": "float16", "BF16": "bfloat16", "FP32": "float32",
    "FP64": "float64", "BYTES": "object",
}  # fmt: skip
DTYPES = {datatype: dtype_named(name) for datatype, name in _DTYPE_NAMES.items()}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
# JSON has no such numbers, so they travel as strings, spelt as in protobuf's JSON.
NOT_FINITE: dict[str, Any] = {"NaN": np.isnan, "Infinity": np.isposinf, "-Infinity": np.isneginf}
_ELEMENT_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "V": {int, float},
    "O": {str, bytes},
}
_PIECE_ELEMENTS = 2**14
_OBJECT_BYTES = 64  # About what a string costs beside its text.


@dataclass
class WireTensor:
    """As the request gave it: nothing is checked until `array` is called."""

    name: str
    datatype: str
    shape: Any
    parameters: dict[str, Any]
    data: Buffer | Callable[[], Iterable[Sequence[Any]]]  # Its bytes, or a source of its elements in short pieces.

    def check_size(self, limits: Limits) -> None:
        shape, dtype = self.shape, DTYPES[self.datatype]
        if not isinstance(shape, list) or len(shape) > MAX_RANK or not all(type(n) is int and n >= 0 for n in shape):
            raise RequestError(f"The shape of {self.name!r} must be a list of at most {MAX_RANK} sizes, none negative.")
        count = math.prod(size or 1 for size in shape)  # A 0 must not excuse the others, which a model may allocate by.
        if count * dtype.itemsize > limits.tensor_bytes:
            raise RequestError(f"{self} is past the limit of {limits.tensor_bytes} bytes for a tensor.", 413)
        if dtype.kind == "O" and count > MAX_STRINGS:
            raise RequestError(f"{self} is past the limit of {MAX_STRINGS} strings for a tensor.", 413)

    def array(self) -> np.ndarray:
        """Call `check_size` first. The elements of a BYTES tensor are bytes, or text if they came in JSON."""
        dtype, count = DTYPES[self.datatype], math.prod(self.shape)
        if callable(self.data):
            return self._from_elements(self.data(), dtype, count)
        if dtype.kind == "O":
            return self._from_elements(in_pieces(self._strings(memoryview(self.data), count)), dtype, count)
        if len(self.data) != count * dtype.itemsize:
            raise RequestError(f"{self} needs {count * dtype.itemsize} bytes, but has {len(self.data)}.")
        array = np.frombuffer(self.data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(self.data, dtype)
        return (array if array.flags.aligned else array.copy()).reshape(self.shape)

    def __str__(self) -> str:
        return f"Input {self.name!r} of shape {self.shape}"

    def _from_elements(self, pieces: Iterable[Sequence[Any]], dtype: np.dtype, count: int) -> np.ndarray:
        array, end = np.empty(count, dtype), 0
        for piece in pieces:
            start, end = end, end + len(piece)
            if end > count:
                raise RequestError(f"{self} needs {count} values, but has more.")
            types = set(map(type, piece))
            if str in types and float in _ELEMENT_TYPES[dtype.kind]:
                piece = [float(x) if type(x) is str and x in NOT_FINITE else x for x in piece]
                types = set(map(type, piece))
            if wrong := types - _ELEMENT_TYPES[dtype.kind]:
                raise RequestError(f"Input {self.name!r} is {self.datatype}, but holds a {wrong.pop().__name__}.")
            try:
                with np.errstate(over="raise"):
                    array[start:end] = np.array(piece, dtype)
            except (OverflowError, FloatingPointError):
                raise RequestError(f"Input {self.name!r} holds a value out of range for {self.datatype}.") from None
        if end < count:
            raise RequestError(f"{self} needs {count} values, but has {end}.")
        return array.reshape(self.shape)

    def _strings(self, data: memoryview, count: int) -> list[bytes]:
        strings: list[bytes] = []
        end = 0
        while len(strings) < count and end + 4 <= len(data):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            strings.append(bytes(data[start:end]))
        if end != len(data):
            raise RequestError(f"Input {self.name!r} is not {count} strings, each after its 4-byte length.")
        return strings


def in_pieces(elements: Any) -> Iterator[Any]:
    return (elements[start : start + _PIECE_ELEMENTS] for start in range(0, len(elements), _PIECE_ELEMENTS))


def strings(elements: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(elements, object).reshape(shape)


def as_bytes(element: str | bytes) -> bytes:
    return element.encode() if isinstance(element, str) else element


def as_text(element: str | bytes) -> str:
    return element if isinstance(element, str) else element.decode()


def to_bytes(array: np.ndarray) -> Buffer:
    if array.dtype.kind != "O":
        return np.ravel(array).view(np.uint8).data
    return b"".join(struct.pack("<I", len(data)) + data for data in map(as_bytes, array.flat))


def size_of(arrays: Iterable[np.ndarray]) -> int:
    return sum(sum(map(len, x.flat)) + _OBJECT_BYTES * x.size if x.dtype.kind == "O" else x.nbytes for x in arrays)
