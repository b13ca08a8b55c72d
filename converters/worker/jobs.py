"""Everything that the worker can be asked to do."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from converters.options import ConversionOptions


class Job(enum.Enum):
    """Each is a function of the channel and the job's arguments. By name, since only the worker may import it.

    The worker loads a job's module before it forks, and then calls that module's `warm_up`, if it has one.
    """

    CONVERT = "converters.stages.converting:convert_job"
    SPECIALISE = "converters.stages.specialising:specialise_job"
    SAVE_ONNX = "converters.graph.packing:save_job"
    PROVE_ROWS_APART = "converters.graph.rows:prove_job"
    READ_SIGNATURE = "converters.paddle_model.opening:signature_job"
    RUN_ON_PADDLE = "converters.paddle_model.native_runs:serve_job"
    CALL_PADDLE = "converters.paddle_model.native:call_job"
    EXPORT_DEMO = "converters.paddle_model.demo:export_job"


_PATIENCE_SECONDS = 3
_SLOW_JOBS = {
    Job.CONVERT: "converting the model and comparing it with Paddle",
    Job.SPECIALISE: "fitting the model to this machine",
}
_listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def reporting_progress(listener: Callable[[str], None]) -> Iterator[None]:
    """Jobs inside the block tell `listener` of each step as it starts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def _announced(job: Job) -> Iterator[None]:
    """Tells someone at a terminal why a load is slow, unless a listener already shows its steps."""
    with contextlib.ExitStack() as stack:
        if job in _SLOW_JOBS and not _listener.get() and sys.stderr and sys.stderr.isatty():
            line = f"paddle-ort: {_SLOW_JOBS[job]}, for its first load..."
            timer = threading.Timer(_PATIENCE_SECONDS, print, [line], {"file": sys.stderr, "flush": True})
            timer.start()
            stack.callback(timer.cancel)
        yield


def run_job(job: Job, options: ConversionOptions, *args: Any) -> Any:
    """The job's result or exception. Raises ChildDiedError if it crashes, or passes the time limit."""
    from converters.worker.client import shared_worker  # A warm start runs no job.

    with _announced(job), shared_worker(options.interpreter) as worker:
        return worker.exchange((job, args), options.time_limit, options.verbose, _listener.get())
