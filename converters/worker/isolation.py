"""Runs a function in a forked copy of this process, because Paddle and paddle2onnx abort instead of raising."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from converters.errors import ChildDiedError

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


def isolated(function: Callable[..., T], *args: Any, seconds: int = 0) -> T:
    """The function's result or exception; ChildDiedError if it kills its process or takes more than `seconds`.

    Where there is no fork, a plain call.
    """
    if not hasattr(os, "fork"):
        return function(*args)
    reader, writer = os.pipe()
    parent = os.getpid()
    if not (child := os.fork()):
        try:
            os.close(reader)
            bind_to_parent(parent)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump(outcome_of(function, *args), pipe, pickle.HIGHEST_PROTOCOL)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as pipe:
            outcome = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        outcome = None
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if outcome is None:
        raise ChildDiedError(describe_exit(status))
    return unwrap(outcome)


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
