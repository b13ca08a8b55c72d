"""Chooses and starts the engine for a config."""

from __future__ import annotations

from pathlib import Path

from converters import runtime
from converters.conversion import convert
from converters.errors import ConversionError, ModelError
from converters.files import OnnxSource, PaddleSource, read_head, reject_placeholder
from converters.report import ConversionReport
from predictor.engine import Engine
from predictor.errors import DeviceError, FallbackWarning, warn, warn_of
from predictor.session import Model, OrtEngine
from predictor.settings import Settings
from predictor.specs import TensorSpec, from_signature


def load_engine(settings: Settings) -> Engine:
    source = settings.source
    assert source is not None
    if settings.gpu.enabled:
        from predictor.gpu.engine import require_gpu

        require_gpu(settings)
    elif settings.tensorrt.enabled:
        raise DeviceError("TensorRT runs on CUDA. Call enable_use_gpu too, or drop enable_tensorrt_engine.")
    if settings.needs_paddle:
        methods = ", ".join(dict.fromkeys(settings.needs_paddle))
        return _on_paddle(source, settings, f"Only Paddle has what the config asks for with {methods}.", None)
    if settings.converted:
        warn_of(settings.converted.report, settings.conversion)
        return _ort_engine(settings.converted, settings)
    if settings.plan and settings.plan.model_digest != source.digest():
        raise ModelError("The tuning plan was made for another model, or other weights. Tune this one.")
    if settings.plan and settings.plan.graph:
        source = OnnxSource(settings.plan.graph)
    if isinstance(source, OnnxSource):
        if settings.conversion_options().half:
            raise DeviceError("Half precision on CUDA is for Paddle models. Run this ONNX model in Float32.")
        return _from_onnx(source, settings)
    options = settings.conversion_options()
    converted = convert(source, options)
    if not converted.report:
        return _on_paddle(source, settings, str(converted.report), converted.report)
    warn_of(converted.report, options)
    engine = _ort_engine(converted, settings)
    if converted.report.verification.status != "unverified":
        return engine
    from predictor.first_run import FirstRunEngine

    return FirstRunEngine(engine, source, options, converted.source_digest, lambda model: _ort_engine(model, settings))


def declared_inputs(settings: Settings) -> list[TensorSpec]:
    """A model's inputs, even if it does not convert."""
    from converters.worker.client import shared_worker

    if not isinstance(settings.source, PaddleSource):
        return load_engine(Settings(settings.source, conversion=settings.conversion)).inputs
    options = settings.conversion_options()
    with shared_worker(options.interpreter) as worker:
        signature = worker.exchange(("converters.loading:signature_job", (settings.source,)), options.time_limit)
    return from_signature(signature["inputs"])


def _ort_engine(model: Model, settings: Settings) -> OrtEngine:
    if not settings.gpu.enabled:
        return OrtEngine(model, settings)
    from predictor.gpu.engine import GpuEngine

    return GpuEngine(model, settings)


def _from_onnx(source: OnnxSource, settings: Settings) -> OrtEngine:
    reject_placeholder(source.name, read_head(source.model) if isinstance(source.model, Path) else source.model)
    try:
        return _ort_engine(source.model, settings)
    except (DeviceError, ModelError):
        raise
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot load {source.name}: {runtime.summary(error)}") from None


def _on_paddle(
    source: PaddleSource | OnnxSource, settings: Settings, reason: str, report: ConversionReport | None
) -> Engine:
    from predictor.fallback import PaddleEngine

    if isinstance(source, OnnxSource):
        raise ConversionError(f"{reason} Paddle cannot run an ONNX model; remove those calls.")
    if settings.gpu.enabled:
        raise ConversionError(f"{reason}\nCUDA was asked for, so it does not fall back to Paddle on the CPU.", report)
    if not settings.fallback:
        raise ConversionError(reason, report)
    try:
        engine = PaddleEngine(source, settings, report)
    except RuntimeError as error:
        raise ConversionError(f"{reason}\nNative Paddle cannot load it either: {error}", report) from None
    warn(f"Running on native Paddle, which is slower. {reason}", FallbackWarning)
    return engine
