"""Runs the parts of a batch side by side, one thread each.

A small network's operators take microseconds, so threads that share every one of them mostly wait for each other.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

_MIN_INPUT_BYTES = 2**18  # Less is done before another thread has woken.
_RUNS_BEFORE = 2  # A short-lived process should not pay for the second session.


class BatchSplitter:
    """For a model that keeps rows apart. `open_session` gives it a session with one thread."""

    def __init__(self, open_session: Callable[[], ort.InferenceSession], threads: int) -> None:
        self._open_session, self._threads = open_session, threads
        self._session: ort.InferenceSession | None = None
        self._suitable_runs = 0
        self._busy = threading.Lock()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        weakref.finalize(self, _stop, self._jobs, threads - 1)

    def run(self, whole: Callable[..., list[Any]], names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        """`whole` runs it unsplit."""
        rows = self._rows(feeds)
        if not rows or not self._busy.acquire(blocking=False):  # With runs in other threads, the cores are taken.
            return whole(names, feeds, options)
        try:
            if self._suitable_runs >= _RUNS_BEFORE:
                with contextlib.suppress(Exception):  # The whole batch then gives its own answer, or its own error.
                    return self._split(names, feeds, options, rows)
            outputs = whole(names, feeds, options)
            # Joining the parts' results is a copy, which large ones do not repay.
            self._suitable_runs += sum(x.nbytes for x in outputs) <= sum(x.nbytes for x in feeds.values()) / 2
            return outputs
        finally:
            self._busy.release()

    def _rows(self, feeds: dict[str, Any]) -> int:
        size = rows = 0
        for array in feeds.values():
            if rows and len(array) != rows:
                return 0
            size, rows = size + array.nbytes, len(array)
        is_even = rows % self._threads == 0 or rows > 4 * self._threads
        return rows if is_even and size >= _MIN_INPUT_BYTES else 0

    def _split(self, names: list[str], feeds: dict[str, Any], options: Any, rows: int) -> list[Any]:
        if self._session is None:
            self._session = self._open_session()
            for _ in range(self._threads - 1):
                threading.Thread(target=_serve, args=(self._jobs,), name="paddle-ort batch", daemon=True).start()
        run, bounds = self._session._sess.run, [rows * k // self._threads for k in range(self._threads + 1)]
        first, *others = (
            {name: x[start:end] for name, x in feeds.items()} for start, end in itertools.pairwise(bounds)
        )
        replies: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in others]
        for part, reply in zip(others, replies):
            self._jobs.put((reply, run, names, part, options))
        try:
            results = [run(names, first, options)]
        finally:
            finished = [reply.get() for reply in replies]
        if failure := next((item for item in finished if isinstance(item, Exception)), None):
            raise failure
        return [np.concatenate(parts) for parts in zip(*results, *finished)]


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    while _run_one(jobs.get()):
        pass


def _run_one(job: Any) -> bool:
    if job is not None:
        reply, run, *args = job
        try:
            reply.put(run(*args))
        except Exception as error:
            reply.put(error)
    return job is not None


def _stop(jobs: queue.SimpleQueue[Any], threads: int) -> None:
    for _ in range(threads):
        jobs.put(None)
