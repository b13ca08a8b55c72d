"""The line that PADDLE_ORT_LOG asks for as each model loads, in logfmt."""

from __future__ import annotations

import json
import re

from converters.converted import ConvertedModel
from predictor.engines.engine import Engine
from predictor.settings import Settings


def log_line(engine: Engine, model: ConvertedModel | None, settings: Settings, seconds: float) -> str:
    """What really runs, which is not always what was asked for."""
    assert settings.source is not None
    kernels, entry = (model.kernels, model.cache_entry) if model else (None, "")
    fields = {
        "model": settings.source.name,
        "engine": engine.backend,
        "device": f"gpu:{settings.gpu.device_id}" if settings.gpu.enabled else "cpu",
        "kernels": kernels.instruction_set if kernels else "none",
        "precision": _precision(model, settings),
        "threads": str(settings.intra_op_threads),
        "plan": "yes" if settings.plan else "no",
        "cache": "hit" if model and model.is_cache_hit else "stored" if entry else "none",
        "entry": entry or "none",
        "seconds": f"{seconds:.2f}",
    }
    return "paddle-ort: " + " ".join(f"{name}={_quoted(value)}" for name, value in fields.items())


def _precision(model: ConvertedModel | None, settings: Settings) -> str:
    if settings.gpu.enabled or (settings.plan and settings.plan.graph):
        return settings.precision
    used = model.kernels.lowest.values() if model and model.kernels else ()
    return next((name for name in ("int8", "int16") if name in used), "fp32")


def _quoted(value: str) -> str:
    return value if re.fullmatch(r"[\w/:.@+-]+", value) else json.dumps(value, ensure_ascii=not value.isprintable())
