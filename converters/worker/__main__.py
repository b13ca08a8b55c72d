"""The worker: imports what a job needs once, and runs it in a fork, so that its memory and damage do not stay.

Started as a script, with the parent's process id and import path as arguments.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import json
import os
import pkgutil
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

_WATCH_SECONDS = 0.1
_OBJECTS_PER_COLLECTION = 200_000  # Graphs are many small objects that live long, and each collection walks them.


def main() -> None:
    parent, parent_path = int(sys.argv[1]), json.loads(sys.argv[2])
    reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Whatever libraries print goes to the log, not into the channel.
    sys.path += [entry for entry in parent_path if entry not in sys.path]
    _import_own_package()
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()

    from converters.worker.channel import Channel

    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    channel = Channel(reader, writer)
    while True:
        try:
            job, args = channel.receive()
        except EOFError:
            _leave()
        _run(channel, _load(job.value), args)
        del args  # It may hold a whole model.


def _import_own_package() -> None:
    """By location: it may not be on the path, or may be shadowed by a user's `converters.py`."""
    spec = importlib.util.spec_from_file_location("converters", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["converters"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


@functools.cache
def _load(name: str) -> Callable[..., Any]:
    job = pkgutil.resolve_name(name)
    if warm_up := getattr(sys.modules[job.__module__], "warm_up", None):
        warm_up()
    gc.freeze()  # Or a job's collection would walk, and so copy, all of Paddle's objects.
    return job


def _run(channel: Any, job: Callable[..., Any], args: tuple[Any, ...]) -> None:
    from converters.worker.isolation import bind_to_parent, outcome_of

    def work() -> None:
        channel.report_progress("starting")
        outcome = outcome_of(job, channel, *args)
        sys.stdout.flush()
        channel.send("done", outcome)

    if not hasattr(os, "fork"):
        return work()
    worker = os.getpid()
    if not (child := os.fork()):
        try:
            bind_to_parent(worker)
            work()
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        # The job may have left half a message, so the channel is spent. The parent reads the cause from our status.
        os._exit(status if status > 0 else 128 - status)


def _watch(parent: int) -> None:
    # Not PR_SET_PDEATHSIG, which fires when the thread that started us ends.
    import psutil

    while os.getppid() == parent if os.name == "posix" else psutil.pid_exists(parent):
        time.sleep(_WATCH_SECONDS)
    _leave()


def _leave() -> NoReturn:
    shutil.rmtree(os.environ["PADDLE_ORT_SCRATCH"], ignore_errors=True)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
