"""Config.summary()."""

from __future__ import annotations

import collections
from dataclasses import replace

import onnxruntime as ort

from converters.conversion import convert, specialise_onnx
from converters.converted import EXACT_INTEGERS, ConvertedModel
from converters.errors import KernelsRefusedError
from converters.options import CPU_PRECISIONS
from converters.report import ConversionReport
from converters.runtime import control
from converters.sources.files import OnnxSource
from predictor.engines.choice import load_engine
from predictor.settings import Settings


def summarize(settings: Settings) -> str:
    rows = {"model": settings.source.name if settings.source else "none", "backend": f"ONNX Runtime {ort.__version__}"}
    rows |= _about_the_graph(settings)
    if settings.gpu.enabled:
        rows["device"] = f"gpu:{settings.gpu.device_id} ({'TensorRT' if settings.tensorrt.enabled else 'CUDA'})"
    else:
        rows["device"] = "cpu"
    rows["precision"] = rows.pop("precision", settings.precision)
    rows["threads"] = str(settings.intra_op_threads)
    rows["graph optimisation"] = settings.optimization_level
    if settings.paddle_calls and not settings.needs_paddle:
        rows["hints without effect"] = ", ".join(dict.fromkeys(call[0] for call in settings.paddle_calls))
    return "\n".join(f"{name:<22}{value}" for name, value in rows.items())


def _about_the_graph(settings: Settings) -> dict[str, str]:
    source, options, target = settings.source, settings.conversion_options(), settings.target
    on_paddle = {"backend": "native Paddle", "precision": "fp32"}
    if not settings.fallback or settings.gpu.enabled:
        on_paddle = {"backend": "none: it is an error"}
    if source is None:
        return {}
    if settings.needs_paddle:
        return on_paddle | {"because": f"only Paddle has {settings.needs_paddle}"}
    if settings.plan and settings.plan.graph:
        load_engine(settings)
        return {"verification": "skipped: the plan has a graph of its own", "kernels": "ONNX Runtime's"}
    if isinstance(source, OnnxSource):
        load_engine(settings)
        model = specialise_onnx(source, options, target) if target else ConvertedModel(ConversionReport())
        return {"verification": "skipped: it is an ONNX model already", **_about_speed(model, settings)}
    if not (model := convert(source, options, target)).report:
        return on_paddle | {"because": str(model.report)}
    verdict = model.report.verification
    return {"verification": f"{verdict.status}: {verdict.detail}", **_about_speed(model, settings)}


def _about_speed(model: ConvertedModel, settings: Settings) -> dict[str, str]:
    failure = model.report.rewrite_failure
    rows = {"rewrites": f"left out: {failure}" if failure else str(sum(model.report.rewrites.values()))}
    rows["kernels"] = str(model.kernels or "ONNX Runtime's")
    try:
        if model.kernels:
            control.register_kernels(ort.SessionOptions(), model.kernels.library)
    except KernelsRefusedError as error:
        rows["kernels"], model = f"ONNX Runtime's, since {error}", replace(model, kernels=None)
    return rows if settings.gpu.enabled else rows | {"precision": _about_precision(model, settings.precision)}


def _about_precision(model: ConvertedModel, asked: str) -> str:
    counts = collections.Counter(precision for *_, precision in model.kernels.layers) if model.kernels else {}
    used = " and ".join(f"{name} in {counts[name]} layers" for name in CPU_PRECISIONS[:0:-1] if name in counts)
    if used:
        return used if model.report.int16_error is None else f"{used}, which {model.report.about_int16()}"
    if EXACT_INTEGERS in counts:
        return f"fp32, with {EXACT_INTEGERS} in the {counts[EXACT_INTEGERS]} layers that the model itself quantises"
    if asked == "fp32":
        return asked
    if not model.kernels:
        return f"fp32, since {asked} needs our kernels"
    return f"fp32, since no layer is both faster and accurate enough in {asked}"
