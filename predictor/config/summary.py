"""Config.summary()."""

from __future__ import annotations

import onnxruntime as ort

from converters.conversion import convert, specialise_onnx
from converters.converted import ConvertedModel
from converters.report import ConversionReport
from converters.sources.files import OnnxSource
from predictor.engines.choice import load_engine
from predictor.settings import Settings


def summarize(settings: Settings) -> str:
    rows = {"model": settings.source.name if settings.source else "none", "backend": f"ONNX Runtime {ort.__version__}"}
    rows |= _about_the_graph(settings)
    if settings.gpu.enabled:
        rows["device"] = f"gpu:{settings.gpu.device_id} ({'TensorRT' if settings.tensorrt.enabled else 'CUDA'})"
    else:
        rows["device"] = "cpu (OpenVINO)" if settings.openvino else "cpu"
    rows["precision"] = settings.precision
    rows["threads"] = str(settings.intra_op_threads)
    rows["graph optimisation"] = settings.optimization_level
    if settings.paddle_calls and not settings.needs_paddle:
        rows["hints without effect"] = ", ".join(dict.fromkeys(call[0] for call in settings.paddle_calls))
    return "\n".join(f"{name:<22}{value}" for name, value in rows.items())


def _about_the_graph(settings: Settings) -> dict[str, str]:
    source, options, target = settings.source, settings.conversion_options(), settings.target
    on_paddle = "native Paddle" if settings.fallback and not settings.gpu.enabled else "none: it is an error"
    if source is None:
        return {}
    if settings.needs_paddle:
        return {"backend": on_paddle, "because": f"only Paddle has {settings.needs_paddle}"}
    if isinstance(source, OnnxSource):
        load_engine(settings)
        model = specialise_onnx(source, options, target) if target else ConvertedModel(ConversionReport())
        return {"verification": "skipped: it is an ONNX model already", **_about_speed(model)}
    if not (model := convert(source, options, target)).report:
        return {"backend": on_paddle, "because": str(model.report)}
    verdict = model.report.verification
    return {"verification": f"{verdict.status}: {verdict.detail}", **_about_speed(model)}


def _about_speed(model: ConvertedModel) -> dict[str, str]:
    failure = model.report.rewrite_failure
    rewrites = f"left out: {failure}" if failure else str(sum(model.report.rewrites.values()))
    return {"rewrites": rewrites, "kernels": str(model.kernels or "ONNX Runtime's")}
