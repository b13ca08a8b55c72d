"""What a predictor needs from whatever runs its model. A predictor and its clones share one engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from converters.report import ConversionReport
from predictor.cancellation import Cancellation
from predictor.tensors.binding import Device
from predictor.tensors.specs import ModelMetadata, TensorSpec


class Engine(Protocol):
    backend: str
    device: Device
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    metadata: ModelMetadata
    report: ConversionReport | None
    source_digest: str  # Of the model as it was loaded; empty if nothing needed it.

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        """Thread-safe. `feeds` are complete and checked; `wanted` are positions of outputs, None for all."""

    def shrink(self, budget: int | None, evacuate: Callable[[], None]) -> int:
        """If it is going to free memory, it first calls `evacuate` to move results out of the way."""

    def end_profiling(self) -> str: ...
