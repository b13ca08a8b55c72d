"""Runs a function in a forked copy of this process, because Paddle and paddle2onnx abort instead of raising."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from converters.errors import ChildDiedError

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
_MOST_IN_BACKGROUND = 2


def isolated(function: Callable[..., T], *args: Any, seconds: int = 0) -> T:
    """The function's result or exception; ChildDiedError if it kills its process or takes more than `seconds`.

    Where there is no fork, a plain call.
    """
    return Child(function, args, seconds).result()


def in_background(function: Callable[..., T], *args: Any) -> Child[T]:
    """Like `isolated`, but returns at once. If too many are under way, it first waits for the oldest."""
    while len(_in_background) >= _MOST_IN_BACKGROUND:
        _in_background[0].wait()
    if (child := Child(function, args)).outcome is None:
        _in_background.append(child)
    return child


class Child(Generic[T]):
    def __init__(self, function: Callable[..., T], args: tuple[Any, ...], seconds: int = 0) -> None:
        self.outcome: tuple[bool, Any] | None = None
        if not hasattr(os, "fork"):
            self.outcome = outcome_of(function, *args)
            return
        self._reader, writer = os.pipe()
        parent, self._pid = os.getpid(), os.fork()
        if not self._pid:
            try:
                os.close(self._reader)
                _in_background.clear()
                bind_to_parent(parent)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                with os.fdopen(writer, "wb") as pipe:
                    pickle.dump(outcome_of(function, *args), pipe, pickle.HIGHEST_PROTOCOL)
            finally:
                os._exit(0)
        os.close(writer)

    def result(self) -> T:
        return unwrap(self.outcome or self.wait())

    def cancel(self) -> None:
        if self.outcome is None:
            os.kill(self._pid, signal.SIGKILL)
            self.wait()

    def wait(self) -> tuple[bool, Any]:
        if self in _in_background:
            _in_background.remove(self)
        try:
            with os.fdopen(self._reader, "rb") as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
                self.outcome = pickle.load(pipe)
        except BaseException:
            os.kill(self._pid, signal.SIGKILL)  # It may be writing, to a pipe that a sibling holds open.
            raise
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self.outcome = self.outcome or (False, ChildDiedError(describe_exit(status)))
        return self.outcome


_in_background: collections.deque[Child[Any]] = collections.deque()


def outcome_of(function: Callable[..., T], *args: Any) -> tuple[bool, Any]:
    """A call's result or exception, in a form that a process without Paddle can unpickle."""
    try:
        return True, function(*args)
    except Exception as error:
        portable = type(error).__module__ in ("builtins", "converters.errors")
        portable &= all(isinstance(arg, str | int) for arg in error.args)
        sent = error if portable else RuntimeError(f"{type(error).__name__}: {error}")
        sent.add_note(f"In the child process:\n{''.join(traceback.format_tb(error.__traceback__))}")
        return False, sent


def unwrap(outcome: tuple[bool, Any]) -> Any:
    succeeded, value = outcome
    if not succeeded:
        raise value
    return value


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def bind_to_parent(parent: int) -> None:
    """In a fresh fork: die with the parent, and quietly."""
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would put the model on disk.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
