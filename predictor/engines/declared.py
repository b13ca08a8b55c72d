"""A model's inputs, found without making a predictor for it."""

from __future__ import annotations

from converters.sources.files import OnnxSource
from converters.worker.jobs import Job, run_job
from predictor.engines.onnx_runtime import OrtEngine, explaining_failures
from predictor.settings import Settings
from predictor.tensors.specs import TensorSpec, from_signature


def declared_inputs(settings: Settings) -> list[TensorSpec]:
    """Even if the model does not convert."""
    source = settings.source
    if not isinstance(source, OnnxSource):
        signature = run_job(Job.READ_SIGNATURE, settings.conversion_options(), source)
        return [spec.loosened() for spec in from_signature(signature["inputs"])]
    with explaining_failures(source):
        return OrtEngine(source.model, Settings(source, conversion=settings.conversion)).inputs
