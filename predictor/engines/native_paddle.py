"""The engine that runs a model on native Paddle, in a child process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from converters.report import ConversionReport
from converters.sources.files import PaddleSource
from converters.worker.client import Worker
from converters.worker.jobs import Job
from predictor.cancellation import Cancellation
from predictor.engines.memory import resident_bytes
from predictor.errors import RunError
from predictor.settings import Settings
from predictor.tensors.binding import Device
from predictor.tensors.specs import ModelMetadata, from_signature

_POLL_SECONDS = 0.02


class PaddleEngine:
    """Runs take turns, since Paddle mixes up concurrent ones. A child that dies is replaced at the next run."""

    backend = "paddle"
    device = Device()

    def __init__(self, source: PaddleSource, settings: Settings, report: ConversionReport | None) -> None:
        self._source, self._settings, self.report = source, settings, report
        self.source_digest = source.digest()
        self._locks = {os.getpid(): threading.Lock()}  # A lock does not survive a fork while held.
        self._floor: int | None = None
        signature = self._start()
        self.inputs = [spec.loosened() for spec in from_signature(signature["inputs"])]
        self.outputs = from_signature(signature["outputs"])
        self.metadata = ModelMetadata(producer_name="PaddlePaddle")

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        try:
            with self._turn(cancellation):
                if not self._worker.alive:
                    self._restart()
                self._floor = self._floor or self._resident_bytes()
                cancellation.interrupt = self._worker.kill  # Paddle has no other way to stop.
                try:
                    if cancellation.reason:
                        raise cancellation.reason
                    outputs = self._worker.exchange(("run", feeds))
                finally:
                    cancellation.interrupt = None
        except RuntimeError as error:
            raise cancellation.reason or RunError(f"The model failed on Paddle: {error}") from None
        return outputs if wanted is None else [outputs[index] for index in wanted]

    def shrink(self, budget: int | None, evacuate: Callable[[], None]) -> int:
        with self._turn(Cancellation()):
            if not self._worker.alive or self._floor is None:
                return 0
            before = self._resident_bytes()
            if before - self._floor <= (self._settings.memory_budget if budget is None else budget):
                return 0
            self._floor = None
            self._worker.exchange(("shrink",))
            return max(0, before - self._resident_bytes())

    def end_profiling(self) -> str:
        raise RunError("Profiling needs ONNX Runtime, and this model runs on native Paddle.")

    def _start(self) -> dict[str, Any]:
        options = self._settings.conversion_options()
        self._worker = Worker(options.interpreter)
        calls = self._settings.paddle_calls if self._settings.needs_paddle else []
        args = (self._source, self._settings.intra_op_threads, options.paddle_libraries, calls)
        try:
            self._pid, signature = self._worker.exchange((Job.RUN_ON_PADDLE, args), options.time_limit, options.verbose)
        except BaseException:
            self._worker.stop()
            raise
        return signature

    def _restart(self) -> None:
        self._worker.stop()
        with contextlib.suppress(OSError):
            if self._source.digest() == self.source_digest:
                self._floor = None
                self._start()
                return
        raise RuntimeError(f"it must be loaded again, but {self._source.name} has changed or gone")

    def _resident_bytes(self) -> int:
        return resident_bytes(self._pid)

    @contextlib.contextmanager
    def _turn(self, cancellation: Cancellation) -> Iterator[None]:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        while not lock.acquire(timeout=_POLL_SECONDS):
            if cancellation.reason:
                raise cancellation.reason
        try:
            yield
        finally:
            lock.release()
