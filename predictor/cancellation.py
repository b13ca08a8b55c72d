"""Stops a run from another thread."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from converters.runtime import control
from predictor.errors import RunCancelledError, RunError, RunTimeoutError

T = TypeVar("T")


def report_to(outcomes: queue.SimpleQueue[Any], work: Callable[..., Any], *args: Any) -> None:
    """Puts the result of `work`, or its exception."""
    try:
        outcomes.put(work(*args))
    except Exception as error:
        outcomes.put(error)


def raise_if_cancelled(options: ort.RunOptions) -> None:
    """For the parts of a run that ONNX Runtime does not watch."""
    if options.terminate:
        raise RunCancelledError("The run was cancelled.")


class Cancellation:
    """Give one to `run(..., cancellation=...)`, and call `cancel()` from any thread. It stays cancelled."""

    __slots__ = ("_words", "interrupt", "options", "reason")

    def __init__(self) -> None:
        self.options = ort.RunOptions()
        self.options.log_severity_level = 4  # A failure is raised; it need not be logged too.
        self._words: dict[int, np.ndarray] = {}  # For our kernels, by the number of threads.
        self.reason: RunError | None = None
        self.interrupt: Callable[[], None] | None = None  # For an engine that cannot watch `options`.

    def cancel(self, reason: RunError | None = None) -> None:
        self.reason = self.reason or reason or RunCancelledError("The run was cancelled.")
        self.options.terminate = True
        for words in list(self._words.values()):
            words[control.CANCELLED] = 1
        if interrupt := self.interrupt:
            interrupt()

    def control_words(self, threads: int, timers: int = 0) -> np.ndarray:
        """The input by which our kernels see a cancellation in mid-run."""
        if (words := self._words.get(threads)) is None or timers:
            words = self._words[-threads if timers else threads] = control.control_words(threads, timers=timers)
            words[control.CANCELLED] |= self.reason is not None
        return words

    def on_interrupt(self, work: Callable[..., T], *args: Any) -> T:
        """Calls `work`, and cancels on Ctrl-C. Python handles a signal only while its main thread is free."""
        main = threading.main_thread()
        if threading.current_thread() is not main or not main.is_alive():  # At exit, no thread may start.
            return work(*args)
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.Thread(target=report_to, args=(outcomes, work, *args), name="paddle-ort run")
        try:
            thread.start()
            outcome = outcomes.get()
        except BaseException:
            self.cancel()
            raise
        finally:
            if thread.is_alive():  # Until it ends, it reads the caller's arrays.
                thread.join()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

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
