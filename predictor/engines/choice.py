"""Chooses and starts the engine for a config."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from converters import installed
from converters.conversion import convert, specialise_onnx
from converters.converted import ConvertedModel
from converters.errors import ConversionError, KernelsRefusedError, ModelError
from converters.options import Target
from converters.report import ConversionReport
from converters.runtime.instruction_sets import NO_KERNELS
from converters.sources.files import OnnxSource, PaddleSource
from predictor.engines.engine import Engine
from predictor.engines.log_line import log_line
from predictor.engines.onnx_runtime import Model, OrtEngine, explaining_failures
from predictor.errors import DeviceError, FallbackWarning, RewriteWarning, warn, warn_of
from predictor.settings import Settings
from predictor.settings.environment import LOG_VARIABLE, RECORD_VARIABLE, is_on

_Loaded = tuple[Engine, ConvertedModel | None]  # The second, if the engine runs a graph of ours.


def load_engine(settings: Settings) -> Engine:
    start = time.perf_counter()
    engine, model = _load_with_or_without_kernels(settings)
    if is_on(LOG_VARIABLE):
        sys.stderr.write(log_line(engine, model, settings, time.perf_counter() - start) + "\n")
    if (folder := os.environ.get(RECORD_VARIABLE)) and not settings.converted:  # A shipped model has no digest.
        from predictor.engines.recorder import RecordingEngine

        assert settings.source is not None
        return RecordingEngine(engine, settings.source, Path(folder).expanduser().absolute())
    return engine


def _load_with_or_without_kernels(settings: Settings) -> _Loaded:
    try:
        return _load(settings)
    except KernelsRefusedError as error:
        if settings.converted:
            raise DeviceError(f"The model came with kernels, but {error}. Call set_cpu_kernels('none').") from None
        warn(f"Running without our kernels, which is slower: {error}", RewriteWarning)
        return _load(replace(settings, kernels=NO_KERNELS))


def _load(settings: Settings) -> _Loaded:
    source = settings.source
    assert source is not None
    if settings.gpu.enabled:
        from predictor.engines.gpu.cuda import require_gpu

        require_gpu(settings)
    elif settings.tensorrt.enabled:
        raise DeviceError("TensorRT runs on CUDA. Call enable_use_gpu too, or drop enable_tensorrt_engine.")
    if settings.needs_paddle:
        methods = ", ".join(dict.fromkeys(settings.needs_paddle))
        return _on_paddle(source, settings, f"Only Paddle has what the config asks for with {methods}.", None), None
    options, target = settings.conversion_options(), settings.target
    if settings.converted:
        if isinstance(source, PaddleSource):
            warn_of(settings.converted.report, options)
        return _ort_engine(settings.converted, settings), settings.converted
    if settings.plan and settings.plan.model_digest != source.digest():
        raise ModelError("The tuning plan was made for another model, or other weights. Tune this one.")
    if settings.plan and settings.plan.graph:
        return _from_onnx(OnnxSource(settings.plan.graph), settings, None)
    if isinstance(source, OnnxSource):
        return _from_onnx(source, settings, target)
    converted = convert(source, options, target)
    if not converted.report:
        return _on_paddle(source, settings, str(converted.report), converted.report), None
    warn_of(converted.report, options)
    engine: Engine = _ort_engine(converted, settings)
    if converted.report.verification.status != "unverified":
        return engine, converted
    from predictor.engines.first_run import FirstRunEngine

    engine = FirstRunEngine(engine, settings, converted.source_digest, lambda model: _ort_engine(model, settings))
    return engine, converted


def _ort_engine(model: Model, settings: Settings) -> OrtEngine:
    if not settings.gpu.enabled:
        return OrtEngine(model, settings)
    from predictor.engines.gpu.cuda import GpuEngine

    return GpuEngine(model, settings)


def _from_onnx(source: OnnxSource, settings: Settings, target: Target | None) -> _Loaded:
    if target and target.half:
        raise DeviceError("Half precision on CUDA is for Paddle models. Run this ONNX model in Float32.")
    with explaining_failures(source):
        specialised = specialise_onnx(source, settings.conversion_options(), target) if target else None
        return _ort_engine(specialised if specialised and specialised.graph else source.model, settings), specialised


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
    if lacking := installed.lacking_to_run_paddle(settings.conversion_options()):
        raise ConversionError(f"{reason}\nNative Paddle cannot run it here either: that needs {lacking}.", report)
    try:
        engine = PaddleEngine(source, settings, report)
    except RuntimeError as error:
        raise ConversionError(f"{reason}\nNative Paddle cannot load it either: {error}", report) from None
    warn(f"Running on native Paddle, which is slower. {reason}", FallbackWarning)
    return engine
