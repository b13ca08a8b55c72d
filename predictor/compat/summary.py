"""Config.summary()."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnxruntime as ort

from converters.files import PaddleSource

if TYPE_CHECKING:
    from predictor.config import AnalysisConfig


def summarize(config: AnalysisConfig) -> str:
    settings = config.settings
    rows = {"model": "none", "backend": f"ONNX Runtime {ort.__version__}"}
    if settings.source or config.prog_file():
        source = config.resolved_settings().source
        rows["model"] = source.program_name if isinstance(source, PaddleSource) else source.name if source else ""
        report = None if settings.needs_paddle else config.check_convert_to_onnx()
        if report:
            rows["verification"] = f"{report.verification.status}: {report.verification.detail}"
        else:
            rows["backend"] = "native Paddle" if settings.fallback and not config.use_gpu() else "none: it is an error"
            rows["because"] = str(report) if report is not None else f"only Paddle has {settings.needs_paddle}"
    engine = "TensorRT" if settings.tensorrt.enabled else "CUDA"
    rows["device"] = (
        f"gpu:{settings.gpu.device_id} ({engine})"
        if settings.gpu.enabled
        else "cpu" + " (OpenVINO)" * bool(settings.openvino)
    )
    rows["precision"] = settings.precision
    rows["threads"] = str(settings.intra_op_threads)
    rows["graph optimisation"] = settings.optimization_level
    if settings.paddle_calls and not settings.needs_paddle:
        rows["hints without effect"] = ", ".join(dict.fromkeys(call[0] for call in settings.paddle_calls))
    return "\n".join(f"{name:<22}{value}" for name, value in rows.items())
