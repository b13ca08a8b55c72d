"""The result of a conversion, and the description of Paddle's interface that travels inside it."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from converters.report import ConversionReport

Buffer = bytes | bytearray | memoryview

# ONNX metadata: {"format": 1, "inputs": [[name, dtype, shape], ...], "outputs": [...]}, in the graph's order.
# "loose", if there, lists for each input the axes whose size is only declared, which Paddle does not enforce.
# ONNX cannot say that two outputs share a name, or that a last axis of 2 holds a complex number.
SIGNATURE_KEY = "paddle_ort.signature"
SIGNATURE_FORMAT = 1
ROWS_KEY = "paddle_ort.keeps_rows_apart"  # "true" if each row of every output depends only on that row of the inputs.
OVERLAP_KEY = "paddle_ort.runs_may_overlap"  # "true" if clones need not take turns on a GPU.
EXACT_INTEGERS = "exact integers"  # The precision of a layer that its makers quantised.
ALIGNMENT = 64  # Of each tensor in `weights`.
_SMALL_BYTES = 24 * 2**20
WEIGHTS_FILE = "weights.bin"  # What the graph calls `weights`.


def is_marked_rows_apart(metadata: Mapping[str, str]) -> bool:
    return metadata.get(ROWS_KEY) == "true"


def is_read_rather_than_mapped(copied_bytes: int) -> bool:
    """Whether a session should use the weights where they lie. Those that it rearranges are then held twice."""
    return copied_bytes <= _SMALL_BYTES


@dataclass(frozen=True)
class Kernels:
    """The machine code of a graph's regions."""

    instruction_set: str
    library: bytes
    regions: list[list[list[str]]]  # For each layer: the operator that it came from, its kind of kernel, its precision.
    ptx: list[str] = field(default_factory=list)  # What the library launches on a GPU.

    @property
    def layers(self) -> list[list[str]]:
        return [layer for region in self.regions for layer in region]

    @property
    def lowest(self) -> dict[str, str]:
        """By label, the precision of each layer that rounds to integers."""
        return {label: precision for label, _, precision in self.layers if precision in ("int16", "int8")}

    def __str__(self) -> str:
        return f"{self.instruction_set}, {len(self.layers)} layers in {len(self.regions)} regions"


@dataclass
class ConvertedModel:
    report: ConversionReport
    graph: Buffer = b""  # Empty unless the report is truthy.
    weights: Buffer = b""  # The large tensors, as ONNX external data: a protobuf cannot pass 2 GB.
    copied_bytes: int = 0  # Of those, what each session rearranges into a copy of its own.
    kernels: Kernels | None = None
    source_digest: str = ""
    cache_entry: str = ""  # The file that holds it, if any.
    is_cache_hit: bool = False
    is_repeatable: bool = True  # A crash or a time limit may not recur, so it is not cached.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        weights = pickle.PickleBuffer(self.weights) if protocol >= 5 else bytes(self.weights)  # The first is no copy.
        return ConvertedModel, (self.report, bytes(self.graph), weights, self.copied_bytes, self.kernels)


def aligned_buffer(size: int) -> memoryview:
    """Zeros. From NumPy, because it asks for huge pages, which are far quicker to fill."""
    spacious = np.zeros(size + ALIGNMENT, np.uint8)
    return spacious[-spacious.ctypes.data % ALIGNMENT :][:size].data
