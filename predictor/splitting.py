"""Runs the parts of a batch side by side, one thread each, and large images one after another.

Threads that share every operator wait for each other, and keep reading what another core has just written.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from predictor.cancellation import report_to

_MIN_SECONDS = 2.5e-4  # A shorter run is done before another thread has woken.
_WEIGHT_BYTES_PER_SECOND = 1.5e10  # Of running. Each part reads all the weights, which must not be most of its work.
_PIECE_BYTES = 2**20  # Of images. The feature maps of much more than this do not stay in the processor's cache.
_JOINED_BYTES_PER_SECOND = 4e8  # Of running. Copying that much takes a few percent of the time.
# Of slow runs. A short-lived process should not pay for more sessions, and a model's first runs are always slow.
_RUNS_BEFORE, _SECONDS_BEFORE = 2, 0.02

Run = Callable[..., list[Any]]


class BatchSplitter:
    """For a model that keeps rows apart. `whole` runs it on all the threads, and `single` on one."""

    def __init__(self, whole: Run, single: Run, threads: int, weight_bytes: int) -> None:
        self._whole, self._single, self._threads = whole, single, threads
        self._helpers: list[threading.Thread] = []
        self._min_seconds = max(_MIN_SECONDS, weight_bytes / _WEIGHT_BYTES_PER_SECOND)
        self._quick_bytes, self._slow_bytes = 0, math.inf  # Of the largest quick batch, and the smallest slow one.
        self._suitable_runs = 0
        self._busy = threading.Lock()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        weakref.finalize(self, _stop, self._jobs, threads - 1)

    def run(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        rows, size = _rows_and_bytes(feeds)
        if rows < 2 or size <= self._quick_bytes:
            return self._whole(names, feeds, options)
        if size >= self._slow_bytes:
            with contextlib.suppress(Exception):  # The whole batch then gives its own answer, or its own error.
                step = max(1, _PIECE_BYTES * rows // size) if any(x.ndim > 3 for x in feeds.values()) else rows
                parts = self._in_parts(names, feeds, options, rows, step)
                return parts[0] if len(parts) == 1 else [np.concatenate(pieces) for pieces in zip(*parts)]
        start = time.perf_counter()
        outputs = self._whole(names, feeds, options)
        self._learn(size, time.perf_counter() - start, sum(x.nbytes for x in outputs))
        return outputs

    def _learn(self, input_bytes: int, seconds: float, output_bytes: int) -> None:
        if seconds < self._min_seconds:
            self._quick_bytes, self._suitable_runs = input_bytes, 0
        # Joining the parts' results is a copy, which must be small beside the run.
        elif output_bytes <= max(input_bytes / 2, seconds * _JOINED_BYTES_PER_SECOND):
            self._suitable_runs += 1
            if self._suitable_runs >= max(_RUNS_BEFORE, _SECONDS_BEFORE / seconds):
                self._slow_bytes = min(self._slow_bytes, input_bytes)

    def _in_parts(self, names: list[str], feeds: dict[str, Any], options: Any, rows: int, step: int) -> list[list[Any]]:
        """The results of each piece of `step` rows or fewer."""

        def run_share(run: Run, start: int, end: int) -> list[list[Any]]:
            cuts = itertools.pairwise([*range(start, end, step), end])
            return [run(names, {name: x[first:last] for name, x in feeds.items()}, options) for first, last in cuts]

        is_even = rows % self._threads == 0 or rows > 4 * self._threads
        # With runs in other threads, the cores are taken.
        if self._threads == 1 or not is_even or not self._busy.acquire(blocking=False):
            return run_share(self._whole, 0, rows)
        try:
            self._start_helpers()
            first, *others = itertools.pairwise(rows * k // self._threads for k in range(self._threads + 1))
            replies: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in others]
            for share, reply in zip(others, replies):
                self._jobs.put((reply, run_share, self._single, *share))
            try:
                results = run_share(self._single, *first)
            finally:
                finished = [reply.get() for reply in replies]
        finally:
            self._busy.release()
        if failure := next((item for item in finished if isinstance(item, Exception)), None):
            raise failure
        return list(itertools.chain(results, *finished))

    def _start_helpers(self) -> None:
        while len(self._helpers) < self._threads - 1:
            helper = threading.Thread(target=_serve, args=(self._jobs,), name="paddle-ort batch", daemon=True)
            helper.start()
            self._helpers.append(helper)


def _rows_and_bytes(feeds: dict[str, Any]) -> tuple[int, int]:
    size = rows = 0
    for array in feeds.values():
        if rows and len(array) != rows:
            return 0, 0
        size, rows = size + array.nbytes, len(array)
    return rows, size


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    while job := jobs.get():
        report_to(*job)
        del job  # It holds the session and the inputs.


def _stop(jobs: queue.SimpleQueue[Any], threads: int) -> None:
    for _ in range(threads):
        jobs.put(None)
