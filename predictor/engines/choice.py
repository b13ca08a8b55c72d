"""Chooses and starts the engine for a config."""

from __future__ import annotations

from dataclasses import replace

from converters.conversion import convert, specialise_onnx
from converters.errors import ConversionError, KernelsRefusedError, ModelError
from converters.options import Target
from converters.report import ConversionReport
from converters.runtime.instruction_sets import NO_KERNELS
from converters.sources.files import OnnxSource, PaddleSource
from predictor.engines.engine import Engine
from predictor.engines.onnx_runtime import Model, OrtEngine, explaining_failures
from predictor.errors import DeviceError, FallbackWarning, RewriteWarning, warn, warn_of
from predictor.settings import Settings


def load_engine(settings: Settings) -> Engine:
    try:
        return _load(settings)
    except KernelsRefusedError as error:
        if settings.converted:
            raise DeviceError(f"The model came with kernels, but {error}. Call set_cpu_kernels('none').") from None
        warn(f"Running without our kernels, which is slower: {error}", RewriteWarning)
        return _load(replace(settings, kernels=NO_KERNELS))


def _load(settings: Settings) -> Engine:
    source = settings.source
    assert source is not None
    if settings.gpu.enabled:
        from predictor.engines.gpu.cuda import require_gpu

        require_gpu(settings)
    elif settings.tensorrt.enabled:
        raise DeviceError("TensorRT runs on CUDA. Call enable_use_gpu too, or drop enable_tensorrt_engine.")
    if settings.needs_paddle:
        methods = ", ".join(dict.fromkeys(settings.needs_paddle))
        return _on_paddle(source, settings, f"Only Paddle has what the config asks for with {methods}.", None)
    options, target = settings.conversion_options(), settings.target
    if settings.converted:
        if isinstance(source, PaddleSource):
            warn_of(settings.converted.report, options)
        return _ort_engine(settings.converted, settings)
    if settings.plan and settings.plan.model_digest != source.digest():
        raise ModelError("The tuning plan was made for another model, or other weights. Tune this one.")
    if settings.plan and settings.plan.graph:
        return _from_onnx(OnnxSource(settings.plan.graph), settings, None)
    if isinstance(source, OnnxSource):
        return _from_onnx(source, settings, target)
    converted = convert(source, options, target)
    if not converted.report:
        return _on_paddle(source, settings, str(converted.report), converted.report)
    warn_of(converted.report, options)
    engine = _ort_engine(converted, settings)
    if converted.report.verification.status != "unverified":
        return engine
    from predictor.engines.first_run import FirstRunEngine

    return FirstRunEngine(engine, settings, converted.source_digest, lambda model: _ort_engine(model, settings))


def _ort_engine(model: Model, settings: Settings) -> OrtEngine:
    if not settings.gpu.enabled:
        return OrtEngine(model, settings)
    from predictor.engines.gpu.cuda import GpuEngine

    return GpuEngine(model, settings)


def _from_onnx(source: OnnxSource, settings: Settings, target: Target | None) -> OrtEngine:
    if target and target.half:
        raise DeviceError("Half precision on CUDA is for Paddle models. Run this ONNX model in Float32.")
    with explaining_failures(source):
        specialised = target and specialise_onnx(source, settings.conversion_options(), target)
        return _ort_engine(specialised if specialised and specialised.graph else source.model, settings)


def _on_paddle(
    source: PaddleSource | OnnxSource, settings: Settings, reason: str, report: ConversionReport | None
) -> Engine:
    from predictor.engines.native_paddle import PaddleEngine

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
