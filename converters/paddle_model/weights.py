"""Reads a .pdiparams file and checks it against the program. Paddle and paddle2onnx accept damaged ones."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from paddle.base.proto.framework_pb2 import VarType

from converters.errors import ModelError
from converters.paddle_model.program import BFLOAT16, TensorType
from converters.sources.files import reject_placeholder

Parameters = Mapping[str, TensorType | None]  # None for a tokeniser's vocabulary.

DTYPES: dict[int, np.dtype] = {
    code: np.dtype(name)
    for code, name in {
        VarType.BOOL: "bool", VarType.INT8: "int8", VarType.UINT8: "uint8", VarType.INT16: "int16",
        VarType.INT32: "int32", VarType.INT64: "int64", VarType.FP16: "float16", VarType.BF16: BFLOAT16.name,
        VarType.FP32: "float32", VarType.FP64: "float64",
        VarType.COMPLEX64: "complex64", VarType.COMPLEX128: "complex128",
    }.items()
}  # fmt: skip
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
# As (stored, declared): compression tools change the weights and leave the program's dtypes, or the reverse.
_COMPRESSED = {("int8", "float32"), ("int16", "float32"), ("float16", "float32"), ("float32", "int8")}
_MAX_HEADER_BYTES = 1024
_MAX_LOD_LEVELS = 16


def tensor_type(header: Any) -> TensorType:
    """From a TensorDesc message."""
    return TensorType(DTYPES[header.data_type], tuple(size if size >= 0 else None for size in header.dims))


def read_weights(data: Any, expected: Parameters, file: str) -> dict[str, np.ndarray]:
    """Views into the buffer `data`, which holds the tensors without names, in the sorted order of `expected`."""
    reader = _Reader(memoryview(data), file)
    if expected:
        reject_placeholder(file, bytes(reader.data[:512]))
    weights = {}
    for name, kind in sorted(expected.items()):
        if kind is None:
            reader.skip_vocabulary(name)
        else:
            weights[name] = reader.fitted(name, reader.tensor(name), kind)
    if surplus := len(reader.data) - reader.offset:
        raise reader.mismatch(f"{surplus} bytes are left after the program's {len(expected)} parameters")
    return weights


def read_share(data: Any, own: Parameters, everyones: Parameters, file: str) -> dict[str, np.ndarray]:
    """A program's `own` weights, from a file that it shares with other programs.

    The file may also hold weights that no program reads. Then only their order and types tell which is which.
    """
    reader = _Reader(memoryview(data), file)
    stored: list[np.ndarray] = []
    while reader.offset < len(reader.data):
        stored.append(reader.tensor(f"tensor {len(stored)}"))
    wanted = [(name, kind) for name, kind in sorted(everyones.items()) if kind]
    earliest, latest = _matched(wanted, stored), _matched(wanted[::-1], stored[::-1])
    if len(earliest) < len(wanted):
        raise reader.mismatch("it lacks parameters of the programs that share it")
    if unsure := [name for name in own if name not in earliest or earliest[name] is not latest[name]]:
        raise ModelError(
            f"{file} was saved with combine_params=True, and does not say which of its tensors is {unsure[0]}. "
            "Put all the programs of that export beside it, or export the model without combine_params."
        )
    return {name: reader.fitted(name, earliest[name], kind) for name, kind in wanted if name in own}


def _matched(wanted: list[tuple[str, TensorType]], stored: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Gives each name the next array that fits."""
    left = iter(stored)
    found = {name: next((array for array in left if _fits(array, kind)), None) for name, kind in wanted}
    return {name: array for name, array in found.items() if array is not None}


def write_weights(path: Path, weights: Mapping[str, np.ndarray]) -> None:
    with path.open("wb") as file:
        for name in sorted(weights):
            header = VarType.TensorDesc(data_type=DTYPE_CODES[weights[name].dtype], dims=weights[name].shape)
            file.write(struct.pack("<IQIi", 0, 0, 0, header.ByteSize()) + header.SerializeToString())
            file.write(weights[name].tobytes())


class _Reader:
    def __init__(self, data: memoryview, file: str) -> None:
        self.data, self.file, self.offset = data, file, 0

    def tensor(self, name: str) -> np.ndarray:
        version, levels = self._unpack("<IQ", name)
        if version != 0 or levels > _MAX_LOD_LEVELS:
            raise self._foreign(name)
        for _ in range(levels):
            self._take(self._unpack("<Q", name)[0], name)
        version, header_bytes = self._unpack("<Ii", name)
        if version != 0 or not 0 < header_bytes <= _MAX_HEADER_BYTES:
            raise self._foreign(name)
        try:
            header = VarType.TensorDesc.FromString(bytes(self._take(header_bytes, name)))
        except DecodeError:
            raise self._foreign(name) from None
        if not header.IsInitialized() or header.data_type not in DTYPES or min(header.dims, default=0) < 0:
            raise self._foreign(name)
        dtype = DTYPES[header.data_type]
        return np.frombuffer(self._take(math.prod(header.dims) * dtype.itemsize, name), dtype).reshape(header.dims)

    def fitted(self, name: str, array: np.ndarray, expected: TensorType) -> np.ndarray:
        if not _fits(array, expected):
            raise self.mismatch(
                f"it has {TensorType(array.dtype, array.shape)} where the program has {name}, {expected}"
            )
        return array.reshape([1] * expected.rank) if array.size == 1 else array

    def skip_vocabulary(self, name: str) -> None:
        for _ in range(self._unpack("<Q", name)[0]):
            self._take(self._unpack("<Q", name)[0] + 4, name)  # A word, and its int32 id.

    def mismatch(self, detail: str) -> ModelError:
        return ModelError(f"{self.file} does not belong to this program: {detail}. Use the files of one export.")

    def _foreign(self, name: str) -> ModelError:
        if self.data[:1] == b"\x80":
            return ModelError(f"{self.file} is a training checkpoint. Export the model with paddle.jit.save.")
        return ModelError(f"{self.file} is damaged at byte {self.offset}, in {name}. Download or export it again.")

    def _unpack(self, layout: str, name: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout), name))

    def _take(self, count: int, name: str) -> memoryview:
        if self.offset + count > len(self.data):
            raise ModelError(
                f"{self.file} is truncated or belongs to another program: it ends after {len(self.data)} bytes, "
                f"before the end of {name}. Download or export it again."
            )
        self.offset += count
        return self.data[self.offset - count : self.offset]


def _fits(found: np.ndarray, expected: TensorType) -> bool:
    if found.dtype != expected.dtype and (found.dtype.name, expected.dtype.name) not in _COMPRESSED:
        return False
    if {found.shape, expected.shape} == {(), (1,)}:  # Before 0-D tensors, a scalar was [1].
        return True
    return found.ndim == expected.rank and all(want in (None, got) for got, want in zip(found.shape, expected.shape))
