"""The engine for CUDA and TensorRT."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

from converters import runtime
from converters.converted import is_marked_rows_apart
from predictor.engines.gpu import driver
from predictor.engines.gpu.conv_search import ShapeWatcher, expected_seconds
from predictor.engines.gpu.providers import providers
from predictor.engines.gpu.replay import Replayer, gate
from predictor.engines.memory import release_arena
from predictor.engines.onnx_runtime import Model, OrtEngine, open_model
from predictor.errors import DeviceError, OutOfMemoryError, RunError
from predictor.settings import Settings
from predictor.tensors.binding import Device, DeviceArray, run_bound

_MIN_PINNED_BYTES = 2**16
_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate|Available memory of|ALLOC_FAILED", re.IGNORECASE)


def require_gpu(settings: Settings) -> None:
    driver.require_device(settings.gpu.device_id)
    driver.load_libraries(settings.tensorrt.enabled)


def open_on_gpu(model: Model, settings: Settings, conv_search: str, graphs: bool = False) -> ort.InferenceSession:
    wanted = providers(settings, conv_search, graphs)
    try:
        session = open_model(model, settings, wanted)
    except Exception as error:
        raise DeviceError(f"CUDA cannot load the model: {runtime.summary(error)}") from None
    if missing := [name for name, _ in wanted if name not in session.get_providers()]:  # ONNX Runtime only warns.
        raise DeviceError(
            f"{missing[0]} did not start, so CUDA is not in use. config.set_log_level('error') shows why."
        )
    return session


class GpuEngine(OrtEngine):
    """Results stay on the device, as DeviceArrays."""

    _free_at_rest: int  # Of the device's memory, in bytes.

    def __init__(self, model: Model, settings: Settings, device: Device | None = None) -> None:
        self.device = device or Device("cuda", settings.gpu.device_id, settings.gpu.stream)
        is_automatic = settings.gpu.conv_search == "auto" and not settings.tensorrt.enabled
        self._conv_search = "heuristic" if settings.gpu.conv_search == "auto" else settings.gpu.conv_search
        self._watcher = ShapeWatcher() if is_automatic else None
        self._staging = threading.local()
        super().__init__(model, settings)
        dtypes = [spec.dtype for spec in self.inputs + self.outputs]
        self._is_bindable = all(dtype is not None and dtype.kind not in "Oc" for dtype in dtypes)
        self._replayer = None
        if self._may_replay():  # Captured kernels keep their speed, so the heuristic's planning is paid once.
            self._replayer = Replayer(functools.partial(open_on_gpu, model, settings, "heuristic", True), self.device)

    def shrink(self, budget: int | None, evacuate: Callable[[], None]) -> int:
        budget = self._settings.memory_budget if budget is None else budget
        with gate.running():
            before = driver.free_bytes(self.device.index)
            if budget and self._free_at_rest - before <= budget:
                self._free_at_rest = max(self._free_at_rest, before)
                return super().shrink(budget, evacuate)
            if self._replayer:
                self._replayer.drop()
            self._staging = threading.local()
            release_arena(self.session, f"{'gpu' if self.device.kind == 'cuda' else 'cpu'}:{self.device.index}")
            self._free_at_rest = driver.free_bytes(self.device.index)
        return max(0, self._free_at_rest - before) + super().shrink(budget, evacuate)

    def _open(self) -> ort.InferenceSession:
        with gate.running():
            session = open_on_gpu(self._model, self._settings, self._conv_search)
            self._free_at_rest = driver.free_bytes(self.device.index)
        return session

    def _may_replay(self) -> bool:
        """Only where the inputs' shapes decide every other shape."""
        settings = self._settings
        if not settings.gpu.graphs or settings.tensorrt.enabled or settings.gpu.stream is not None:
            return False
        is_fixed = all(-1 not in spec.paddle_shape for spec in self.inputs + self.outputs)
        is_fixed &= all(spec.dtype is not None and spec.dtype.kind == "f" for spec in self.inputs)
        is_determined = is_fixed or is_marked_rows_apart(self.metadata.custom_metadata_map)
        return is_determined and self._is_bindable and settings.profile_prefix is None

    def _compute(self, session: Any, feeds: dict[str, Any], names: list[str], options: Any) -> list[Any]:
        with gate.running():
            if not self._is_bindable:
                return super()._compute(session, feeds, names, options)
            if self._watcher and (changing := self._watcher.see(feeds)):
                session = self._choose_conv_search(names, options, *changing)
            staged = {name: self._staged(name, feed) for name, feed in feeds.items()}
            plain = functools.partial(run_bound, session, staged, names, self.device, options)
            return self._replayer.run(staged, names, plain) if self._replayer else plain()

    def _staged(self, name: str, feed: np.ndarray | DeviceArray) -> np.ndarray | DeviceArray:
        """Each thread has its own buffers, free again when its run returns."""
        if isinstance(feed, DeviceArray) or feed.nbytes < _MIN_PINNED_BYTES:
            return feed
        buffers = vars(self._staging)
        if len(buffers.get(name, ())) < feed.nbytes:
            if (buffer := driver.pinned_bytes(1 << (feed.nbytes - 1).bit_length())) is None:
                return feed
            buffers[name] = buffer
        staged = buffers[name][: feed.nbytes].view(feed.dtype).reshape(feed.shape)
        staged[...] = feed
        return staged

    def _choose_conv_search(self, names: list[str], options: Any, pair: list[dict[str, Any]], rate: float) -> Any:
        def cost(session: ort.InferenceSession) -> float:
            return expected_seconds(lambda feeds: run_bound(session, feeds, names, self.device, options), pair, rate)

        with contextlib.suppress(RuntimeError):  # No room for a second session: the first will do.
            other = open_on_gpu(self._model, self._settings, "default")
            if cost(other) < cost(self.session):
                self._session, self._conv_search = other, "default"
        return self.session

    def _explain(self, error: Exception, feeds: dict[str, Any]) -> RunError:
        explained = super()._explain(error, feeds)
        if not _OUT_OF_MEMORY.search(str(error)):
            return explained
        self.shrink(0, lambda: None)
        return OutOfMemoryError(
            f"CUDA ran out of memory. Use smaller inputs, or raise set_gpu_memory_limit. {explained}"
        )
