"""A model's inputs, found without making a predictor for it."""

from __future__ import annotations

from converters.conversion import convert
from converters.errors import ConversionError
from converters.installed import lacking_to_run_paddle
from converters.sources.files import OnnxSource
from converters.worker.jobs import Job, run_job
from predictor.engines.onnx_runtime import OrtEngine, explaining_failures
from predictor.settings import Settings
from predictor.tensors.specs import TensorSpec, from_signature


def declared_inputs(settings: Settings) -> list[TensorSpec]:
    """Even if the model does not convert."""
    source, options = settings.source, settings.conversion_options()
    plain = Settings(source, conversion=options)
    if isinstance(source, OnnxSource):
        with explaining_failures(source):
            return OrtEngine(source.model, plain).inputs
    assert source is not None
    if not lacking_to_run_paddle(options):
        return [spec.loosened() for spec in from_signature(run_job(Job.READ_SIGNATURE, options, source)["inputs"])]
    if not (cached := convert(source, options)).report:
        raise ConversionError(str(cached.report), cached.report)
    return OrtEngine(cached, plain).inputs
