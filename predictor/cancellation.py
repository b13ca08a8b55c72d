"""Stops a run from another thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import onnxruntime as ort

from predictor.errors import RunCancelledError, RunError, RunTimeoutError


class Cancellation:
    """Give one to `run(..., cancellation=...)`, and call `cancel()` from any thread. It stays cancelled."""

    __slots__ = ("interrupt", "options", "reason")

    def __init__(self) -> None:
        self.options = ort.RunOptions()
        self.options.log_severity_level = 4  # A failure is raised; it need not be logged too.
        self.reason: RunError | None = None
        self.interrupt: Callable[[], None] | None = None  # For an engine that cannot watch `options`.

    def cancel(self, reason: RunError | None = None) -> None:
        self.reason = self.reason or reason or RunCancelledError("The run was cancelled.")
        self.options.terminate = True
        if interrupt := self.interrupt:
            interrupt()

    @contextlib.contextmanager
    def after(self, seconds: float) -> Iterator[None]:
        """Cancels if the block takes longer."""
        if not seconds > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {seconds}.")
        reason = RunTimeoutError(f"The run passed its time limit of {seconds:g} s.")
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.cancel, [reason])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
