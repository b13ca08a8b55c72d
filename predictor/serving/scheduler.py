"""One model's queue and worker threads."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from converters.errors import ModelError
from converters.lod import lod_of
from predictor.cancellation import Cancellation
from predictor.serving.calls import Call
from predictor.serving.protocol import Limits, RequestError
from predictor.serving.runner import Runner, status_for
from predictor.serving.telemetry import ModelMetrics, log, log_exception

IDLE_SECONDS = 3.0
_START_SECONDS = 900.0  # For one worker. A handler's factory may have several models to convert.
_STUCK_SECONDS = 2.0  # How long a run may go on after it was told to stop.
_FAILED = "The model failed, through no fault of the request. The server's log has the cause."

Outcome = list[np.ndarray] | RequestError


@dataclass(eq=False)
class _Job:
    call: Call
    future: asyncio.Future[Outcome]
    rows: int = 0  # 0 if it must run alone.
    key: Hashable = None  # Equal for jobs that may share a batch.
    arrived: float = field(default_factory=time.perf_counter)


@dataclass(eq=False)
class _Run:
    jobs: list[_Job]
    cancellation: Cancellation = field(default_factory=Cancellation)
    cancelled_at: float = float("inf")

    def cancel_if_unwanted(self) -> None:
        if all(job.future.done() for job in self.jobs):
            self.cancelled_at = min(self.cancelled_at, time.monotonic())
            self.cancellation.cancel()


class Scheduler:
    """A free worker takes the oldest request at once, with any like it that are waiting. Nothing is held back."""

    def __init__(
        self, make_runner: Callable[[], Runner], workers: int, batching: bool, limits: Limits, metrics: ModelMetrics
    ) -> None:
        self.batching, self.workers = batching, workers
        self._limits, self._metrics = limits, metrics
        self._queue: collections.deque[_Job] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._runs: set[_Run] = set()
        self._tidy_at: float | None = None
        self._is_broken = self._is_retired = False
        try:
            for _ in range(workers):
                self._start_worker(make_runner)
        except BaseException:
            self.retire()
            raise

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def problem(self) -> str:
        """Why it cannot answer, if it cannot."""
        if self._is_broken:
            return "it fails on the input that it was warmed up with"
        if sum(time.monotonic() - run.cancelled_at > _STUCK_SECONDS for run in self._runs.copy()) == self.workers:
            return "every worker is still busy with a request that has ended"
        return ""

    def check_room(self) -> None:
        if len(self._queue) >= self._limits.queue:
            raise RequestError("The model's queue is full. Try again shortly.", 503)

    async def infer(self, call: Call) -> list[np.ndarray]:
        """Cancelling this, like passing the deadline, takes the request out of the queue or stops its run."""
        self.check_room()
        loop = asyncio.get_running_loop()
        job = _Job(call, loop.create_future())
        if self.batching and call.may_share_a_run and len(sizes := {len(x) for x in call.feeds.values()}) == 1:
            job.rows, job.key = sizes.pop(), (call.outputs, *sorted((k, x.shape[1:]) for k, x in call.feeds.items()))
        with self._changed:
            self._queue.append(job)
            self._changed.notify()
        timer = loop.call_later(call.seconds, _expire, job)
        try:
            outcome = await job.future
            if isinstance(outcome, RequestError):
                # A copy: the job holds the outcome, whose traceback would hold the job and its arrays in turn.
                raise RequestError(str(outcome), outcome.status)
            return outcome
        except BaseException:
            self._abandon(job)
            raise
        finally:
            timer.cancel()

    def tidy_when_idle(self) -> None:
        with self._changed:
            if self._tidy_at is None:
                self._changed.notify()
            self._tidy_at = time.monotonic() + IDLE_SECONDS

    def retire(self) -> None:
        """The workers end once the queue is empty."""
        with self._changed:
            self._is_retired = True
            self._changed.notify_all()

    def _abandon(self, job: _Job) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._queue.remove(job)
        for run in self._runs.copy():
            run.cancel_if_unwanted()

    def _start_worker(self, make_runner: Callable[[], Runner]) -> None:
        started: Future[None] = Future()
        threading.Thread(target=self._work, args=(make_runner, started), name="paddle-ort worker", daemon=True).start()
        try:
            error = started.exception(_START_SECONDS)
        except TimeoutError:
            raise ModelError(f"The handler's factory did not return within {_START_SECONDS:g} s.") from None
        if error:
            raise error if isinstance(error, Exception) else ModelError(f"The handler's factory raised {error!r}.")

    def _work(self, make_runner: Callable[[], Runner], started: Future[None]) -> None:
        try:
            runner = make_runner()
        except BaseException as error:
            return started.set_exception(error)
        started.set_result(None)
        while (batch := self._take()) is not None:
            try:
                if batch:
                    self._answer(runner, batch)
                else:
                    self._tidy(runner)
            except Exception as error:  # Such as a passing shortage of memory or of file descriptors.
                _deliver(batch, [RequestError(_FAILED, 500)] * len(batch))
                log_exception("worker failed", error, model=self._metrics.name)
            if batch or self._is_broken:
                self.tidy_when_idle()
            del batch
        runner.close()

    def _take(self) -> list[_Job] | None:
        """An empty list when it is time to tidy; None when it is time to end."""
        with self._changed:
            while not self._queue:
                if self._is_retired:
                    return None
                if self._tidy_at is not None and self._tidy_at <= time.monotonic():
                    self._tidy_at = None
                    if not self._runs:
                        return []
                self._changed.wait(self._tidy_at and self._tidy_at - time.monotonic())
            batch = [first := self._queue.popleft()]
            if first.rows and self._queue and self.batching:
                rows = first.rows
                alike = (job for job in list(self._queue) if job.rows and job.key == first.key)
                for job in itertools.islice(alike, len(self._queue) // self.workers):  # The others get their share.
                    if (rows := rows + job.rows) > self._limits.batch_rows:
                        break
                    self._queue.remove(job)
                    batch.append(job)
            return batch

    def _tidy(self, runner: Runner) -> None:
        self._is_broken = self._is_broken and not runner.works()
        runner.shrink()

    def _answer(self, runner: Runner, batch: list[_Job]) -> None:
        for job in batch:
            self._metrics.waited(time.perf_counter() - job.arrived)
        if len(batch) > 1 and (outcomes := self._together(runner, batch)):
            return _deliver(batch, outcomes)
        for job in batch:  # Also after a batch has failed, so that one bad request fails alone.
            _deliver([job], [self._alone(runner, job)])

    def _alone(self, runner: Runner, job: _Job) -> Outcome:
        try:
            return self._run(runner, [job], job.call)
        except BaseException as error:  # A handler may even call sys.exit().
            if job.future.done():
                return []
            status = status_for(error, job.call)
            if not job.call.is_for_handler:  # If a good input fails too, this one was not to blame.
                self._is_broken = not runner.works()
                status = max(status, 500) if self._is_broken else status
            if status < 500:
                return RequestError(str(error), status)
            log_exception("request failed", error, model=self._metrics.name)
            return RequestError("The server has no memory for this run now." if status == 503 else _FAILED, status)

    def _together(self, runner: Runner, batch: list[_Job]) -> list[Outcome] | None:
        first = batch[0].call
        try:
            feeds = {name: np.concatenate([job.call.feeds[name] for job in batch]) for name in first.feeds}
            outputs = self._run(runner, batch, replace(first, feeds=feeds))
        except Exception:
            return None
        bounds = list(itertools.accumulate((job.rows for job in batch), initial=0))
        if any(output.shape[:1] != (bounds[-1],) or lod_of(output) for output in outputs):
            self.batching = False
            reason = "an output did not have one row for each input row"
            log("batching stopped", model=self._metrics.name, reason=reason)
            return None
        return [[output[start:end] for output in outputs] for start, end in itertools.pairwise(bounds)]

    def _run(self, runner: Runner, batch: list[_Job], call: Call) -> list[np.ndarray]:
        self._runs.add(run := _Run(batch))
        started = time.perf_counter()
        try:
            run.cancel_if_unwanted()
            self._metrics.batch_size.observe(len(batch))
            results = runner.run(call, run.cancellation)
        finally:
            self._runs.remove(run)
            run.cancellation.interrupt = None
        self._is_broken &= call.is_for_handler
        self._metrics.ran(len(batch), sum(job.rows or 1 for job in batch), time.perf_counter() - started)
        return results


def _expire(job: _Job) -> None:
    _settle([job], [RequestError(f"The request passed its deadline of {job.call.seconds:g} s.", 504)])


def _deliver(batch: list[_Job], outcomes: list[Outcome]) -> None:
    if batch:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
            batch[0].future.get_loop().call_soon_threadsafe(_settle, batch, outcomes)


def _settle(batch: list[_Job], outcomes: list[Outcome]) -> None:
    for job, outcome in zip(batch, outcomes):
        if not job.future.done():
            job.future.set_result(outcome)
