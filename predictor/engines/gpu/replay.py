"""CUDA graphs: for a shape that keeps coming, one launch replays all of a run's kernels."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from converters.runtime.tolerance import compare
from predictor.tensors.binding import Device, DeviceArray, as_ort_value, wait_for_producers

_REPEATS = 4  # Before a shape is worth capturing.
_MAX_GRAPHS = 16
_MAX_COUNTED = 1024


class _Gate:
    """While a capture lasts, CUDA fails allocations in every thread, so other runs must keep out."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._runs = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._changed:
            self._runs += 1
        try:
            yield
        finally:
            with self._changed:
                self._runs -= 1

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """For a thread that is `running`: whether it is the only one, which then holds until the block ends."""
        with self._changed:
            yield self._runs == 1


gate = _Gate()


@dataclass
class _Captured:
    """A graph reads and writes fixed addresses."""

    binding: ort.IOBinding
    options: ort.RunOptions
    inputs: dict[str, DeviceArray]
    outputs: list[DeviceArray]


class Replayer:
    """Has its own session and thread: ONNX Runtime keeps graphs by thread, and a shrink would free their memory."""

    def __init__(self, open_session: Callable[[], ort.InferenceSession], device: Device) -> None:
        self._open_session, self._device = open_session, device
        self._session: ort.InferenceSession | None = None
        self._graphs: dict[Hashable, _Captured] = {}
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._thread = ThreadPoolExecutor(1, "paddle-ort graphs")
        self._busy = threading.Lock()
        self.failure = ""  # Why the model cannot be captured, once that is known.

    def run(
        self, feeds: dict[str, Any], names: Sequence[str], plain: Callable[[], list[DeviceArray]]
    ) -> list[DeviceArray]:
        """`plain` makes the same run without a graph. Clones that find the graphs in use take that way."""
        if self.failure or not self._busy.acquire(blocking=False):
            return plain()
        try:
            key = (*names, *sorted((name, feed.shape) for name, feed in feeds.items()))
            if key in self._graphs:
                return self._thread.submit(self._replay, self._graphs[key], feeds).result()
            results = plain()
            if len(self._seen) >= _MAX_COUNTED:
                self._seen.clear()
            self._seen[key] += 1
            if self._seen[key] >= _REPEATS and len(self._graphs) < _MAX_GRAPHS:
                with gate.alone() as is_alone:
                    if is_alone:
                        self._thread.submit(self._capture, key, feeds, names, results).result()
            return results
        finally:
            self._busy.release()

    def drop(self) -> None:
        with self._busy:
            self._forget()

    def _forget(self) -> None:
        self._graphs.clear()
        self._seen.clear()
        self._session = None

    def _capture(self, key: Hashable, feeds: dict[str, Any], names: Sequence[str], want: list[DeviceArray]) -> None:
        try:
            self._session = self._session or self._open_session()
            captured = _Captured(
                self._session.io_binding(),
                ort.RunOptions(),
                {name: DeviceArray.empty(feed.shape, feed.dtype, self._device) for name, feed in feeds.items()},
                [DeviceArray.empty(result.shape, result.dtype, self._device) for result in want],
            )
            captured.options.add_run_config_entry("gpu_graph_id", str(len(self._graphs) + 1))
            for name, array in captured.inputs.items():
                captured.binding.bind_ortvalue_input(name, array.value)
            for name, array in zip(names, captured.outputs):
                captured.binding.bind_ortvalue_output(name, array.value)
            # Captured on zeros, so that the check shows whether a replay really reads its inputs.
            self._replay(captured, {name: np.zeros(feed.shape, feed.dtype) for name, feed in feeds.items()})
            if any(
                compare(got.copy(), result.copy()).problem for got, result in zip(self._replay(captured, feeds), want)
            ):
                raise RuntimeError("a replay gave another answer")
            self._graphs[key] = captured
        except Exception as error:  # Loops, and nodes on the CPU, cannot be captured; the plain way still works.
            self.failure = str(error)
            self._forget()

    def _replay(self, captured: _Captured, feeds: dict[str, Any]) -> list[DeviceArray]:
        assert self._session is not None
        wait_for_producers(captured.binding, feeds, Device(self._device.kind, self._device.index))
        for name, feed in feeds.items():
            captured.inputs[name].value.update_inplace(as_ort_value(feed))
        captured.binding.synchronize_inputs()  # Copies within a device return before they finish.
        self._session.run_with_iobinding(captured.binding, captured.options)
        results = [DeviceArray.empty(array.shape, array.dtype, self._device) for array in captured.outputs]
        for result, array in zip(results, captured.outputs):
            result.value.update_inplace(array.value)
        captured.binding.synchronize_outputs()
        return results
