"""Loads a model for serving: verified, warmed up, and with batching decided."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from converters.errors import ConversionError, ModelError
from converters.options import Feeds
from predictor.batching import is_proved, probes_agree
from predictor.config.analysis_config import AnalysisConfig
from predictor.errors import InputError, RunError
from predictor.predictor import ONNXRuntimePredictor
from predictor.serving.protocol import DATATYPES, Limits
from predictor.serving.scheduler import Scheduler
from predictor.serving.telemetry import ModelMetrics
from predictor.tensors.made_up import made_up_inputs
from predictor.tensors.specs import TensorSpec

_WARM_UP_SECONDS = 30.0


@dataclass(eq=False)
class Served:
    name: str
    version: str
    platform: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    scheduler: Scheduler
    metrics: ModelMetrics
    is_warm: bool
    requests: int = 0  # Accepted and not yet answered. A model that was replaced works on until there are none.
    is_replaced: bool = False


def load(config: AnalysisConfig, version: str, workers: int, limits: Limits, metrics: ModelMetrics) -> Served:
    with ONNXRuntimePredictor(config) as model:
        if model.report and model.report.verification.status == "unverified":
            raise ConversionError(f"{model.report}\nIt cannot be served until then. Give real inputs with --samples.")
        if strange := [spec.name for spec in (*model.inputs, *model.outputs) if spec.dtype not in DATATYPES]:
            raise ModelError(f"The Open Inference Protocol has no datatype for {strange}.")
        sample = _warm_up(model, config.settings.conversion.samples)
        batching = limits.batch_rows > 1 and sample is not None and is_proved(model) and probes_agree(model, sample)
        scheduler = Scheduler(model, workers, batching, limits, metrics)
        return Served(
            metrics.name, version, model.backend, model.inputs, model.outputs, scheduler, metrics, bool(sample)
        )


def _warm_up(model: ONNXRuntimePredictor, samples: list[Feeds]) -> Feeds | None:
    """Returns inputs that the model ran on."""
    for sample in samples:
        model.run(sample)
    if samples:
        return samples[0]
    small = {spec.name: [size if size >= 0 else 8 for size in spec.paddle_shape] for spec in model.inputs}
    for shapes in ({}, small):
        with contextlib.suppress(RunError, InputError):
            model.run(guess := made_up_inputs(model.inputs, shapes), timeout=_WARM_UP_SECONDS)
            return guess
    return None
