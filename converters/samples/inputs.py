"""What is known of a model's inputs, and the record of it that travels with a converted model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Literal

import numpy as np

PROBES_KEY = "paddle_ort.probes"  # ONNX metadata. Only a hint: a model runs without it.

Kind = Literal[
    "plain", "ids", "indices", "lengths", "counts", "boxes", "sorted", "image_size", "scale", "matrix",
    "numbers",  # Integers that no size, index or loop depends on, so they may be of any magnitude.
    "bounds",  # Integers that only say where slices start and end, so they may be negative.
    "mask",  # Of attention.
    "cache",  # Floats that are joined to others, as a decoder's past keys and values are.
]  # fmt: skip
Shapes = tuple[tuple[int, ...], ...]  # One for each input.
# PaddleDetection's conventions.
_NAMES: dict[str, Kind] = {**dict.fromkeys(("im_shape", "im_size", "im_info"), "image_size"), "scale_factor": "scale"}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]
    kind: Kind = "plain"
    limit: int | None = None  # For ids: the size of the smallest table that they index.


@dataclass(frozen=True)
class RecordedProbes:
    inputs: list[Input]
    shapes: list[Shapes]  # On which the model agreed with Paddle.

    def as_text(self) -> str:
        return json.dumps({"inputs": list(map(astuple, self.inputs)), "shapes": self.shapes}, default=str)


def recorded_probes(metadata: Mapping[str, str]) -> RecordedProbes | None:
    if PROBES_KEY not in metadata:
        return None
    record = json.loads(metadata[PROBES_KEY])
    inputs = [Input(name, np.dtype(dtype), tuple(shape), *role) for name, dtype, shape, *role in record["inputs"]]
    return RecordedProbes(inputs, [tuple(map(tuple, shapes)) for shapes in record["shapes"]])


def kind_by_name(name: str) -> Kind:
    return _NAMES.get(name, "plain")
