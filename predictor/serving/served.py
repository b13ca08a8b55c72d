"""Loads a model for serving: verified, warmed up, and with batching decided."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from converters.errors import ConversionError, ModelError
from converters.options import Feeds
from predictor import pipelines
from predictor.batching import is_proved, probes_agree
from predictor.config.analysis_config import AnalysisConfig
from predictor.errors import InputError, RunError
from predictor.predictor import ONNXRuntimePredictor
from predictor.serving.calls import HANDLER_INPUT, HANDLER_OUTPUT, Signature
from predictor.serving.handlers import import_factory
from predictor.serving.repository import ModelEntry
from predictor.serving.runner import Factory, Runner
from predictor.serving.scheduler import Scheduler
from predictor.serving.telemetry import ModelMetrics, log
from predictor.serving.tensors import DATATYPES
from predictor.serving.watching import WatchedFiles
from predictor.settings import Settings
from predictor.settings.cores import default_threads
from predictor.sharing import Borrower, SharedEngines
from predictor.tensors.made_up import made_up_inputs

_WARM_UP_SECONDS = 30.0

Configure = Callable[[ModelEntry], AnalysisConfig]  # For an entry without a model, a config without one.


@dataclass(eq=False)
class Served:
    entry: ModelEntry
    backend: str
    signature: Signature
    scheduler: Scheduler
    metrics: ModelMetrics
    files: WatchedFiles
    is_warm: bool
    requests: int = 0  # Accepted and not yet answered. A model that was withdrawn works on until there are none.
    is_withdrawn: bool = False

    def is_current(self, entry: ModelEntry) -> bool:
        """Whether loading `entry` would give the same again."""
        if entry != self.entry or self.scheduler.problem:
            return False
        if (entry.model or "").startswith("hf:"):  # Only the hub knows.
            return False
        return not self.files.have_changed()

    def retire_if_unused(self) -> None:
        if self.is_withdrawn and not self.requests:
            self.scheduler.retire()


def load(entry: ModelEntry, configure: Configure, metrics: ModelMetrics) -> Served:
    files = WatchedFiles()
    for path in filter(None, (entry.folder, entry.model, entry.pipeline, entry.plan, entry.labels, *entry.samples)):
        files.add(path)
    config, limits = configure(entry), entry.limits
    settings = config.settings if entry.model is None else config.resolved_settings()
    shared = SharedEngines(settings, files.add_model)
    model = sample = None
    signature = Signature([HANDLER_INPUT], [HANDLER_OUTPUT], limits, labels=_labels(entry.labels))
    if entry.model is not None:
        model = contextvars.copy_context().run(_open, config, shared)
        sample = _warm_up(model, settings.conversion.samples)
        signature = replace(signature, inputs=model.inputs, outputs=model.outputs)
    batching = bool(model and sample and limits.batch_rows > 1 and is_proved(model) and probes_agree(model, sample))

    def start(factory: Factory | None) -> Served:
        make_runner = functools.partial(Runner, model, sample, factory, shared, limits)
        scheduler = Scheduler(make_runner, _workers(entry, settings), batching, limits, metrics)
        backend = model.backend if model else "python"
        return Served(
            entry, backend, replace(signature, has_handler=bool(factory)), scheduler, metrics, files, bool(sample)
        )

    if entry.handler:
        return start(import_factory(entry.handler, entry.folder, files))
    if pipeline := entry.pipeline or _described_folder(entry, settings):
        try:
            return start(pipelines.handler_factory(pipeline))
        except Exception as error:
            if not model:
                raise
            log("serving tensors only, and no images", "warning", model=entry.name, reason=str(error))
    return start(None)


def _open(config: AnalysisConfig, shared: SharedEngines) -> ONNXRuntimePredictor:
    Borrower(shared)  # So that a handler which opens this model too gets the same engine.
    model = ONNXRuntimePredictor(config)
    if model.report and model.report.verification.status == "unverified":
        raise ConversionError(f"{model.report}\nIt cannot be served until then. Give real inputs with --samples.")
    if strange := [spec.name for spec in (*model.inputs, *model.outputs) if spec.dtype not in DATATYPES]:
        raise ModelError(f"The Open Inference Protocol has no datatype for {strange}.")
    return model


def _described_folder(entry: ModelEntry, settings: Settings) -> str:
    """Where an archive's or the hub's model came to lie, if inference.yml is there. Naming the program opts out."""
    assert entry.model and settings.source
    program = Path(settings.source.name)
    if settings.source.in_memory or program == Path(entry.model).expanduser().absolute():
        return ""
    return str(program.parent) if pipelines.is_single_model(program.parent) else ""


def _workers(entry: ModelEntry, settings: Settings) -> int:
    if entry.workers:
        return entry.workers
    if settings.plan and not entry.threads:
        return settings.plan.workers
    return max(1, default_threads() // settings.intra_op_threads)


def _labels(path: str) -> list[str]:
    try:
        return Path(path).read_text("utf-8-sig").removesuffix("\n").split("\n") if path else []
    except UnicodeDecodeError:
        raise ModelError(f"{path} must be UTF-8 text, with one label on each line.") from None


def _warm_up(model: ONNXRuntimePredictor, samples: list[Feeds]) -> Feeds | None:
    """Returns inputs that the model ran on."""
    for sample in samples:
        model.run(sample)
    if samples:
        return samples[0]
    small = {spec.name: [size if size >= 0 else 8 for size in spec.paddle_shape] for spec in model.inputs}
    for shapes in ({}, small):
        with contextlib.suppress(RunError, InputError):
            model.run(guess := made_up_inputs(model.inputs, shapes), timeout=_WARM_UP_SECONDS)
            return guess
    return None
