"""Everything that the worker can be asked to do."""

from __future__ import annotations

import contextlib
import contextvars
import enum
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


_listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def reporting_progress(listener: Callable[[str], None]) -> Iterator[None]:
    """Jobs inside the block tell `listener` of each step as it starts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def run_job(job: Job, options: ConversionOptions, *args: Any) -> Any:
    """The job's result or exception. Raises ChildDiedError if it crashes, or passes the time limit."""
    from converters.worker.client import shared_worker  # A warm start runs no job.

    with shared_worker(options.interpreter) as worker:
        return worker.exchange((job, args), options.time_limit, options.verbose, _listener.get())
