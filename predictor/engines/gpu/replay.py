"""CUDA graphs: for a shape that keeps coming, one launch replays all of a run's kernels."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime as ort

from converters.runtime.control import CONTROL_INPUT
from converters.runtime.tolerance import compare
from predictor.cancellation import raise_if_cancelled
from predictor.tensors import cuda_calls
from predictor.tensors.binding import Device, DeviceArray, Feed, finished_value

_REPEATS = 4  # Before a shape is worth capturing.
_MAX_GRAPHS = 4  # Each holds a copy of the weights.
_MAX_COUNTED = 1024


class _Graph:
    """It reads and writes fixed addresses, so nothing else may allocate from its session.

    Nor may another graph: in the builds for CUDA 12, a second capture writes over host memory that the first reads.
    """

    def __init__(
        self, session: ort.InferenceSession, feeds: dict[str, Feed], like: dict[str, DeviceArray], device: Device
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        self._inputs = {
            name: DeviceArray.copy_of(feeds[name], session, device) for name in feeds.keys() - {CONTROL_INPUT}
        }
        if CONTROL_INPUT in feeds:  # Only the capture reads it, on the host.
            self._binding.bind_cpu_input(CONTROL_INPUT, feeds[CONTROL_INPUT])
        self._outputs = [DeviceArray.copy_of(result, session, device) for result in like.values()]
        for name, array in self._inputs.items():
            self._binding.bind_ortvalue_input(name, array.value)
        for name, array in zip(like, self._outputs):
            self._binding.bind_ortvalue_output(name, array.value)

    def run(self, feeds: dict[str, Any]) -> list[DeviceArray]:
        """The first call captures. The next call writes over the results."""
        for name, array in self._inputs.items():
            array.value.update_inplace(finished_value(feeds[name]))
        self._session.run_with_iobinding(self._binding)
        return self._outputs


class Replayer:
    """Has a thread of its own, since ONNX Runtime keeps graphs by thread."""

    def __init__(self, open_session: Callable[[], ort.InferenceSession], device: Device) -> None:
        self._open_session, self._device = open_session, device
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._thread = ThreadPoolExecutor(1, "paddle-ort graphs")
        self._busy = threading.Lock()
        self.failure = ""  # Why the model cannot be captured, once that is known.

    def run(
        self,
        session: ort.InferenceSession,
        feeds: dict[str, Feed],
        names: Sequence[str],
        options: ort.RunOptions,
        plain: Callable[[], list[DeviceArray]],
    ) -> list[DeviceArray]:
        """`plain` makes the same run on `session`, without a graph. Clones that find the graphs busy take that way."""
        if self.failure or not self._busy.acquire(blocking=False):
            return plain()
        try:
            key = (*names, *sorted((name, feed.shape) for name, feed in feeds.items()))
            if key in self._graphs:
                raise_if_cancelled(options)  # ONNX Runtime looks only between nodes, and a replay has none.
                results = self._thread.submit(self._replay, key, feeds, session).result()
                raise_if_cancelled(options)
                return results
            results = plain()
            if len(self._seen) >= _MAX_COUNTED:
                self._seen.clear()
            self._seen[key] += 1
            if self._seen[key] >= _REPEATS and len(self._graphs) < _MAX_GRAPHS:
                self._thread.submit(self._capture, key, feeds, dict(zip(names, results))).result()
            return results
        finally:
            self._busy.release()

    def drop(self) -> None:
        with self._busy, self._device.in_use():
            self._graphs.clear()
            self._seen.clear()

    def _capture(self, key: Hashable, feeds: dict[str, Feed], want: dict[str, DeviceArray]) -> None:
        with self._device.in_use(), cuda_calls.alone() as is_alone:
            if not is_alone:
                return
            try:
                graph = _Graph(self._open_session(), feeds, want, self._device)
                # Captured on zeros, so that the comparison shows whether a replay really reads its inputs.
                graph.run({name: np.zeros(feed.shape, feed.dtype) for name, feed in feeds.items()})
                for got, result in zip(graph.run(feeds), want.values()):
                    if compare(got.copy(), result.copy()).problem:
                        raise RuntimeError("a replay gave another answer")
                self._graphs[key] = graph
            except Exception as error:  # Loops, and nodes on the CPU, cannot be captured; the plain way still works.
                self.failure = str(error)
                self._graphs.clear()

    def _replay(self, key: Hashable, feeds: dict[str, Feed], session: ort.InferenceSession) -> list[DeviceArray]:
        with self._device.in_use():
            return [DeviceArray.copy_of(result, session, self._device) for result in self._graphs[key].run(feeds)]
