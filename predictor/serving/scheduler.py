"""One model's queue and worker threads."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from converters.options import Feeds
from predictor.cancellation import Cancellation
from predictor.errors import OutOfMemoryError, RunError
from predictor.predictor import ONNXRuntimePredictor
from predictor.serving.protocol import Limits, RequestError
from predictor.serving.telemetry import ModelMetrics, log

IDLE_SECONDS = 5.0


@dataclass(eq=False)
class _Job:
    feeds: Feeds
    outputs: tuple[str, ...]
    future: asyncio.Future[list[np.ndarray]]
    rows: int = 0  # 0 if it must run alone.
    key: Hashable = None  # Equal for jobs that may share a batch.
    arrived: float = field(default_factory=time.perf_counter)
    running: tuple[Cancellation, list[_Job]] | None = None


class Scheduler:
    """A free worker takes the oldest request at once, with any like it that are waiting. Nothing is held back."""

    def __init__(
        self, model: ONNXRuntimePredictor, workers: int, batching: bool, limits: Limits, metrics: ModelMetrics
    ) -> None:
        self.batching = batching
        self._workers, self._limits, self._metrics = workers, limits, metrics
        self._queue: collections.deque[_Job] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._busy = 0
        self._retired = False
        for _ in range(workers):
            threading.Thread(target=self._work, args=(model.clone(),), name="paddle-ort worker", daemon=True).start()

    def check_room(self) -> None:
        if len(self._queue) >= self._limits.queue:
            raise RequestError("The model's queue is full. Try again shortly.", 503)

    async def infer(self, feeds: Feeds, outputs: tuple[str, ...], seconds: float) -> list[np.ndarray]:
        """Cancelling this, like passing the deadline, takes the request out of the queue or stops its run."""
        self.check_room()
        loop = asyncio.get_running_loop()
        job = _Job(feeds, outputs, loop.create_future())
        if self.batching and len(sizes := {len(array) for array in feeds.values()}) == 1:
            job.rows, job.key = sizes.pop(), (outputs, *sorted((name, x.shape[1:]) for name, x in feeds.items()))
        with self._changed:
            self._queue.append(job)
            self._changed.notify()
        timer = loop.call_later(seconds, _expire, job, seconds)
        try:
            return await job.future
        except BaseException:
            self._abandon(job)
            raise
        finally:
            timer.cancel()

    def retire(self) -> None:
        """The workers end once the queue is empty."""
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def _abandon(self, job: _Job) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._queue.remove(job)
        if (running := job.running) and all(other.future.done() for other in running[1]):
            running[0].cancel()

    def _work(self, model: ONNXRuntimePredictor) -> None:
        has_run = False
        while (batch := self._take(IDLE_SECONDS if has_run else None)) is not None:
            if has_run := bool(batch):
                self._run(model, batch)
                with self._changed:
                    self._busy -= 1
            elif not self._busy:
                model.try_shrink_memory(0)
            del batch
        model.close()

    def _take(self, patience: float | None) -> list[_Job] | None:
        """An empty list after `patience` without work; None when it is time to end."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._retired, patience)
            if not self._queue:
                return None if self._retired else []
            self._busy += 1
            batch = [first := self._queue.popleft()]
            if first.rows and self._queue and self.batching:
                rows = first.rows
                alike = (job for job in list(self._queue) if job.rows and job.key == first.key)
                for job in itertools.islice(alike, len(self._queue) // self._workers):  # The others get their share.
                    if (rows := rows + job.rows) > self._limits.batch_rows:
                        break
                    self._queue.remove(job)
                    batch.append(job)
        for job in batch:
            self._metrics.queue_seconds.observe(time.perf_counter() - job.arrived)
        return batch

    def _run(self, model: ONNXRuntimePredictor, batch: list[_Job]) -> None:
        results = self._together(model, batch) if len(batch) > 1 else None
        if results:
            return _deliver(batch, results)
        for job in batch:  # Also after a batch has failed, so that one bad request fails alone.
            try:
                outcome: list[np.ndarray] | Exception = self._call(model, [job], job.feeds)
            except RunError as error:
                outcome = RequestError(str(error), 503 if isinstance(error, OutOfMemoryError) else 400)
            except Exception as error:
                outcome = error
            _deliver([job], [outcome])

    def _together(self, model: ONNXRuntimePredictor, batch: list[_Job]) -> list[list[np.ndarray] | Exception] | None:
        try:
            feeds = {name: np.concatenate([job.feeds[name] for job in batch]) for name in batch[0].feeds}
            outputs = self._call(model, batch, feeds)
        except Exception:
            return None
        bounds = list(itertools.accumulate((job.rows for job in batch), initial=0))
        if any(output.shape[:1] != (bounds[-1],) for output in outputs):
            self.batching = False
            log(
                "batching stopped", model=self._metrics.name, reason="an output did not have one row for each input row"
            )
            return None
        return [[output[start:end] for output in outputs] for start, end in itertools.pairwise(bounds)]

    def _call(self, model: ONNXRuntimePredictor, batch: list[_Job], feeds: Feeds) -> list[np.ndarray]:
        cancellation = Cancellation()
        for job in batch:
            job.running = cancellation, batch
        if all(job.future.done() for job in batch):
            cancellation.cancel()
        self._metrics.batch_size.observe(len(batch))
        try:
            return model.run(feeds, batch[0].outputs, cancellation=cancellation)
        finally:
            for job in batch:
                job.running = None


def _expire(job: _Job, seconds: float) -> None:
    _settle([job], [RequestError(f"The request passed its deadline of {seconds:g} s.", 504)])


def _deliver(batch: list[_Job], outcomes: list[list[np.ndarray] | Exception]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
        batch[0].future.get_loop().call_soon_threadsafe(_settle, batch, outcomes)


def _settle(batch: list[_Job], outcomes: list[list[np.ndarray] | Exception]) -> None:
    for job, outcome in zip(batch, outcomes):
        if job.future.done():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
