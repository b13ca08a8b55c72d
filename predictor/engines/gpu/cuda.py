"""The engine for CUDA and TensorRT."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnxruntime as ort

from converters.converted import OVERLAP_KEY, ConvertedModel, is_marked_rows_apart
from predictor.cancellation import Cancellation, raise_if_cancelled
from predictor.engines.gpu import driver, tensorrt
from predictor.engines.gpu.conv_search import ShapeWatcher, expected_seconds
from predictor.engines.gpu.kernels import LoadedKernels
from predictor.engines.gpu.replay import Replayer
from predictor.engines.gpu.sessions import open_on_gpu, users_stream
from predictor.engines.memory import release_arena
from predictor.engines.onnx_runtime import Model, OrtEngine
from predictor.errors import OutOfMemoryError, RunError
from predictor.settings import Settings
from predictor.tensors.binding import Device, input_places, on_host, run_bound
from predictor.tensors.cuda_calls import free_bytes

_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate|Available memory of|ALLOC_FAILED", re.IGNORECASE)
_POLL_SECONDS = 0.02  # How soon a run that waits for its turn sees a cancellation.


def require_gpu(settings: Settings) -> None:
    driver.require_device(settings.gpu.device_id)
    driver.load_libraries()
    driver.require_kernels(settings.gpu.device_id)
    if tensorrt.is_wanted(settings):
        tensorrt.require_support(settings)


class GpuEngine(OrtEngine):
    """Results stay on the device, as DeviceArrays."""

    _free_at_rest: int  # Of the device's memory, in bytes.
    _replayer: Replayer | None = None

    def __init__(self, model: Model, settings: Settings) -> None:
        gpu = settings.gpu
        self.device, self._stream = Device("cuda", gpu.device_id), users_stream(settings)
        self._tensorrt = tensorrt.TensorRt(model, settings) if tensorrt.is_wanted(settings) else None
        # A limit holds for each session, so a second one would pass it.
        may_open_more = not gpu.memory_limit and not self._tensorrt
        self._conv_search = "heuristic" if gpu.conv_search == "auto" else gpu.conv_search
        self._watcher = ShapeWatcher() if gpu.conv_search == "auto" and may_open_more else None
        if isinstance(model, ConvertedModel) and model.kernels:
            self._loaded = LoadedKernels(model.kernels.ptx, gpu.device_id)
            self.fixed_control = self._loaded.words
        super().__init__(model, settings)
        self._one_at_a_time = None if self._runs_may_overlap() else threading.Lock()
        dtypes = [spec.dtype for spec in self.inputs + self.outputs]
        self._is_bindable = all(dtype is not None and dtype.kind not in "Oc" for dtype in dtypes)
        if gpu.graphs and may_open_more and self._may_replay():
            # Captured kernels keep their speed, so the heuristic's planning is paid once.
            self._replayer = Replayer(functools.partial(open_on_gpu, model, settings, "heuristic", True), self.device)

    def __del__(self) -> None:
        """A session frees its streams on the current device of whichever thread drops it."""
        with self.device.in_use():
            if self._replayer:
                self._replayer.drop()
            self._session = None

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        if self._tensorrt:
            self._tensorrt.check(feeds)
        return super().run(feeds, wanted, cancellation)

    def shrink(self, budget: int | None, evacuate: Callable[[], None]) -> int:
        budget = self._settings.memory_budget if budget is None else budget
        before = free_bytes(self.device.index)
        if budget and self._free_at_rest - before <= budget:
            self._free_at_rest = max(self._free_at_rest, before)
            return super().shrink(budget, evacuate)
        if self._replayer:
            self._replayer.drop()
        with self._turn(ort.RunOptions()), self.device.in_use():
            release_arena(self.session, f"gpu:{self.device.index}")
        self._free_at_rest = free_bytes(self.device.index)
        return max(0, self._free_at_rest - before) + super().shrink(budget, evacuate)

    def _open(self) -> ort.InferenceSession:
        with self.device.in_use():
            if self._tensorrt:
                session = self._tensorrt.open(self._conv_search)
            else:
                session = open_on_gpu(self._model, self._settings, self._conv_search)
        self._free_at_rest = free_bytes(self.device.index)
        return session

    def _runs_may_overlap(self) -> bool:
        if self._stream:  # All runs then share one cuDNN and one cuBLAS handle, and neither is thread-safe.
            return False
        if self._tensorrt:  # Its arena hands one run's memory to the next without regard to their streams.
            return False
        return self.metadata.custom_metadata_map.get(OVERLAP_KEY) == "true"

    def _may_replay(self) -> bool:
        if self._stream or not self._is_bindable or self._settings.profile_prefix is not None:
            return False
        places = input_places(self.session)
        if any(places.get(spec.graph_name) != self.device for spec in self.inputs):  # A replay skips the CPU's nodes.
            return False
        # The inputs' shapes must decide every other shape.
        if is_marked_rows_apart(self.metadata.custom_metadata_map):
            return True
        has_fixed_shapes = all(-1 not in spec.paddle_shape for spec in self.inputs + self.outputs)
        return has_fixed_shapes and all(spec.dtype is not None and spec.dtype.kind == "f" for spec in self.inputs)

    @contextlib.contextmanager
    def _turn(self, options: ort.RunOptions) -> Iterator[None]:
        """Goes around each use of the session."""
        lock = self._one_at_a_time
        while lock and not lock.acquire(timeout=_POLL_SECONDS):
            raise_if_cancelled(options)
        try:
            yield
        finally:
            if lock:
                lock.release()

    def _compute(self, session: Any, feeds: dict[str, Any], names: list[str], options: Any) -> list[Any]:
        plain = functools.partial(self._run_plainly, feeds, names, options)
        with self._turn(options):
            return self._replayer.run(session, feeds, names, options, plain) if self._replayer else plain()

    def _run_plainly(self, feeds: dict[str, Any], names: list[str], options: ort.RunOptions) -> list[Any]:
        with self.device.in_use():
            if self._tensorrt:
                self._session = self._tensorrt.reopened_for(feeds, self._conv_search) or self.session
            if not self._is_bindable:
                return super()._compute(self.session, {name: on_host(x) for name, x in feeds.items()}, names, options)
            run = functools.partial(run_bound, names=names, device=self.device, options=options, stream=self._stream)
            if self._watcher and (changing := self._watcher.see(feeds)):
                self._choose_conv_search(run, *changing)
            return run(self.session, feeds)

    def _choose_conv_search(self, run: Callable[..., object], pair: list[dict[str, Any]], rate: float) -> None:
        def cost(session: ort.InferenceSession) -> float:
            return expected_seconds(functools.partial(run, session), pair, rate)

        with contextlib.suppress(Exception):  # No room for a second session, or a bad input: the first will do.
            other = open_on_gpu(self._model, self._settings, "default")
            if cost(other) < cost(self.session):
                self._session, self._conv_search = other, "default"

    def _explain(self, error: Exception, feeds: dict[str, Any]) -> RunError:
        traceback.clear_frames(error.__traceback__)  # They hold the inputs' copies on the device.
        explained = super()._explain(error, feeds)
        if not _OUT_OF_MEMORY.search(str(error)):
            return explained
        self.shrink(0, lambda: None)
        return OutOfMemoryError(
            f"CUDA ran out of memory. Use smaller inputs, or raise set_gpu_memory_limit. {explained}"
        )
