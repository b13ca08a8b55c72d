"""Chooses and starts the engine for a config."""

from __future__ import annotations

import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from converters import runtime
from converters.conversion import convert, settle
from converters.errors import ConversionError, ModelError
from converters.files import OnnxSource, PaddleSource, read_head, reject_placeholder
from converters.options import ConversionOptions
from converters.report import ConversionReport
from predictor.binding import on_host
from predictor.engine import Engine
from predictor.errors import DeviceError, FallbackWarning, RunError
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
    engine = _ort_engine(converted, settings)
    if converted.report.verification.status == "unverified":
        engine.after_run.append(_FirstRunCheck(engine.report, source, options, converted.source_digest))
    return engine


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
    warnings.warn(f"Running on native Paddle, which is slower. {reason}", FallbackWarning, stacklevel=_user_frame())
    return engine


def _user_frame() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level


class _FirstRunCheck:
    """Compares the first real run with Paddle, for a model that no generated input suited."""

    def __init__(self, report: Any, source: PaddleSource, options: ConversionOptions, digest: str) -> None:
        self._report, self._options, self._digest = report, options, digest
        # The files may be gone by the first run.
        params = (
            source.params.read_bytes() if isinstance(source.params, Path) and source.params.is_file() else source.params
        )
        self._source: PaddleSource | None = PaddleSource(source.read_program(), params)
        if digest and self._source.digest() != digest:
            raise ModelError(f"{source.program_name} or its weights changed while loading. Load it again.")
        self._lock = threading.Lock()

    def __call__(self, feeds: dict[str, Any]) -> None:
        if self._report.verification.status == "verified":
            return
        with self._lock:
            if self._source is not None:
                self._settle(self._source, {name: on_host(feed) for name, feed in feeds.items()})
        if not self._report:
            raise ConversionError(
                f"{self._report}\nThe next predictor made for it will use native Paddle.", self._report
            )

    def _settle(self, source: PaddleSource, feeds: dict[str, np.ndarray]) -> None:
        found = settle(source, self._options, feeds, self._digest)
        if found.failure or found.verification.status == "unverified":
            raise RunError(
                f"The first run of this model must be compared with Paddle, and could not be: "
                f"{found.failure or found.verification.detail}. config.disable_verification() runs it unchecked."
            )
        self._report.verification = found.verification
        self._source = None
