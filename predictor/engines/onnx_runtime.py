"""The engine that runs a model in an ONNX Runtime session."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from converters import runtime
from converters.converted import ConvertedModel
from converters.errors import KernelsRefusedError, ModelError
from converters.lod import LOD_SUFFIX, LoDArray
from converters.report import ConversionReport
from converters.runtime import control, forks
from converters.size_steps import OPERANDS_KEY
from converters.sources.files import OnnxSource, PaddleSource, read_head, reject_placeholder
from predictor.cancellation import Cancellation
from predictor.engines.failures import explain
from predictor.engines.memory import arena, resident_bytes
from predictor.errors import DeviceError, RunError
from predictor.settings import LOG_LEVELS, OPTIMIZATION_LEVELS, Settings
from predictor.tensors.binding import Device, DeviceArray, on_host, run_bound
from predictor.tensors.specs import ModelMetadata, session_specs

# Between operators a worker spins rather than sleeps, but only briefly: idle sessions must not hold cores.
_SPIN_MICROSECONDS = 200
_SLOW_SECONDS = 0.1  # Beside such a run, the thread that lets Ctrl-C stop it costs nothing.

Model = ConvertedModel | Path | bytes


def session_options(settings: Settings) -> ort.SessionOptions:
    options = runtime.quiet_options(settings.conversion.ort_libraries, settings.intra_op_threads)
    level = OPTIMIZATION_LEVELS[settings.optimization_level]
    options.graph_optimization_level = ort.GraphOptimizationLevel(level)
    options.log_severity_level = LOG_LEVELS[settings.log_level]
    if settings.parallel:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        options.inter_op_num_threads = settings.inter_op_threads or settings.intra_op_threads
    if settings.profile_prefix is not None:
        options.enable_profiling, options.profile_file_prefix = True, settings.profile_prefix
    options.enable_mem_pattern = False  # It doubles the memory held, and keeps a plan for every shape ever seen.
    for pool in ("intra_op", "inter_op"):
        options.add_session_config_entry(f"session.{pool}.spin_duration_us", str(_SPIN_MICROSECONDS))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    arena.serve(options)
    return options


def open_model(model: Model, settings: Settings, providers: Sequence[Any] = (runtime.CPU,)) -> ort.InferenceSession:
    graph, weights = (model.graph, model.weights) if isinstance(model, ConvertedModel) else (model, b"")
    options = session_options(settings)
    if isinstance(model, ConvertedModel) and model.kernels:
        control.register_kernels(options, model.kernels.library)
    return runtime.open_session(graph, weights, options, providers)


@contextlib.contextmanager
def explaining_failures(source: OnnxSource) -> Iterator[None]:
    reject_placeholder(source.name, read_head(source.model) if isinstance(source.model, Path) else source.model)
    try:
        yield
    except (DeviceError, KernelsRefusedError, ModelError):
        raise
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot load {source.name}: {runtime.summary(error)}") from None


class OrtEngine:
    backend = "onnxruntime"
    device = Device()
    _is_slow = True  # Until a run shows otherwise.
    fixed_control: np.ndarray | None = None  # For a GPU's kernels, and to choose the forms of switchable ones.

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self.report: ConversionReport | None = None
        if isinstance(model, ConvertedModel) and isinstance(settings.source, PaddleSource):
            self.report = model.report
        self.source_digest = model.source_digest if isinstance(model, ConvertedModel) else ""
        # Called with the feeds of each run that succeeds, before its results are returned.
        self.after_run: list[Callable[[dict[str, Any]], None]] = []
        if settings.tensorrt.collect:
            from predictor.engines.shape_ranges import RangeCollector

            self.after_run.append(RangeCollector(Path(settings.tensorrt.ranges_file).absolute()))
        self._kernels = model.kernels if isinstance(model, ConvertedModel) else None
        self._threads, self._layer_times = settings.intra_op_threads, None
        if self._kernels and settings.profile_prefix is not None and self.device.kind == "cpu":
            from predictor.engines.layer_times import LayerTimes

            self._layer_times = LayerTimes(self._kernels)
        self._lock = threading.Lock()
        self._session: ort.InferenceSession | None = self._open()
        can_convert = self.report is not None and not settings.converted
        self.inputs, self._graph_outputs = session_specs(self._session, can_convert)
        self.outputs = [spec for spec in self._graph_outputs if not spec.name.endswith(LOD_SUFFIX)]
        offsets = {spec.name: spec.graph_name for spec in self._graph_outputs[len(self.outputs) :]}
        self._lod_names = {
            spec.graph_name: offsets[name] for spec in self.outputs if (name := spec.name + LOD_SUFFIX) in offsets
        }
        meta = self._session.get_modelmeta()
        custom = {key: value for key, value in meta.custom_metadata_map.items() if key != OPERANDS_KEY}
        self.metadata = ModelMetadata(
            meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.version, custom
        )
        self._names = [spec.graph_name for spec in self.outputs]
        dtypes = [spec.dtype for spec in self.inputs + self.outputs if spec.dtype is not None]
        self._is_plain = not any(dtype.kind in "cV" for dtype in dtypes)  # Complex and bfloat16 need more care.
        _engines.add(self)
        weakref.finalize(self, arena.shrink, settings.memory_budget).atexit = False

    @property
    def session(self) -> ort.InferenceSession:
        if self._session is None:
            with self._lock:
                self._session = self._session or self._open()
        return self._session

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        if arena.floor is None:
            arena.floor = resident_bytes()
        names = self._names if wanted is None else [self._names[index] for index in wanted]
        if self._lod_names:
            names = names + list(dict.fromkeys(self._lod_names[name] for name in names if name in self._lod_names))
        given, times = feeds, self._layer_times
        if self._kernels:
            words = cancellation.control_words(self._threads, times.count if times else 0)
            given = {**feeds, control.CONTROL_INPUT: words if self.fixed_control is None else self.fixed_control}
        start = time.monotonic()
        try:
            if self._is_slow and self.device.kind == "cpu":
                outputs = cancellation.on_interrupt(self._compute, self.session, given, names, cancellation.options)
            else:
                outputs = self._compute(self._session or self.session, given, names, cancellation.options)
        except Exception as error:
            raise cancellation.reason or self._explain(error, feeds) from None
        self._is_slow = time.monotonic() - start > _SLOW_SECONDS
        if times:
            times.add(words)
        for output in outputs:
            forks.protect_result(output)
        for observe in self.after_run:
            observe(feeds)
        return self._with_lod(dict(zip(names, outputs))) if self._lod_names else outputs

    def shrink(self, budget: int | None, evacuate: Callable[[], None]) -> int:
        return arena.shrink(self._settings.memory_budget if budget is None else budget, evacuate)

    def end_profiling(self) -> str:
        path = self.session.end_profiling()
        if self._layer_times and path:
            self._layer_times.spell_out(Path(path))
        return path

    def _open(self) -> ort.InferenceSession:
        return open_model(self._model, self._settings)

    def _compute(self, session: Any, feeds: dict[str, Any], names: list[str], options: Any) -> list[Any]:
        if self._is_plain:
            # Straight to the C++ session: the public wrapper repeats our checks, at a cost that tiny models notice.
            return session._sess.run(names, feeds, options)
        arrays = map(on_host, run_bound(session, feeds, names, Device(), options))
        dtypes = {spec.graph_name: spec.dtype for spec in self._graph_outputs}
        return [
            runtime.as_complex(x) if np.issubdtype(dtypes[name], np.complexfloating) else x
            for name, x in zip(names, arrays)
        ]

    def _with_lod(self, outputs: dict[str, Any]) -> list[Any]:
        for name in outputs.keys() & self._lod_names:
            outputs[name] = LoDArray(on_host(outputs[name]), [on_host(outputs[self._lod_names[name]])])
        return [output for name, output in outputs.items() if name not in self._lod_names.values()]

    def _explain(self, error: Exception, feeds: dict[str, Any]) -> RunError:
        if self.device.kind == "cpu" and any(isinstance(feed, DeviceArray) for feed in feeds.values()):
            return RunError("An input is on a GPU, but the predictor is on the CPU. Use enable_use_gpu, or copy it.")
        return RunError(explain(error, feeds, self.session.get_modelmeta().custom_metadata_map.get(OPERANDS_KEY, "")))

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._session = None


_engines: weakref.WeakSet[OrtEngine] = weakref.WeakSet()


def _after_fork() -> None:
    arena.forget()
    for engine in list(_engines):
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
