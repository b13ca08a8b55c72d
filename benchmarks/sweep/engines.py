"""Runs either engine in a forked child, so that a crash, a hang or a huge allocation is only an outcome."""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import resource
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np
import psutil

from converters import runtime
from converters.converted import ConvertedModel
from converters.errors import ChildDiedError
from converters.options import Feeds
from converters.runtime import control
from converters.worker.isolation import isolated

Engine = Callable[[Feeds], list[np.ndarray]]

_CPU_SECONDS = 2
_WALL_SECONDS = 30  # For a child that waits rather than spins.
_SPARE_BYTES = 2**28
_M_PERTURB = -6


@dataclass
class Outcome:
    outputs: list[np.ndarray] | None = None
    error: str = ""
    death: str = ""  # How the process ended, if it did.

    @property
    def hung(self) -> bool:
        return self.death.endswith(("SIGPROF", "SIGALRM"))


def our_engine(converted: ConvertedModel) -> Engine:
    options = runtime.quiet_options()
    options.enable_cpu_mem_arena = False  # It would hide unwritten memory, and writes past a tensor's end.
    if converted.kernels:
        control.register_kernels(options, converted.kernels.library)
    session = runtime.open_session(converted.graph, converted.weights, options)

    def run(feeds: Feeds) -> list[np.ndarray]:
        real = {name: runtime.as_real(array) if array.dtype.kind == "c" else array for name, array in feeds.items()}
        real[control.CONTROL_INPUT] = control.control_words(1)
        values = {item.name: runtime.to_ort_value(real[item.name]) for item in session.get_inputs()}
        return [runtime.to_array(value).copy() for value in session.run_with_ort_values(None, values)]

    return run


def outcomes(engine: Engine, inputs: list[Feeds], litter: int = 0xA5) -> list[Outcome]:
    """A fork costs more than a run, so a child serves inputs until one kills it. `litter` fills fresh memory."""
    found: list[Outcome] = []
    while len(found) < len(inputs):
        with tempfile.TemporaryFile(buffering=0) as log:
            death = []
            try:
                isolated(_run_confined, engine, inputs[len(found) :], litter, log)
            except ChildDiedError as error:
                death = [Outcome(death=str(error))]
            log.seek(0)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    found.append(pickle.load(log))
            found += death
    return found[: len(inputs)]


def _run_confined(engine: Engine, inputs: list[Feeds], litter: int, log: IO[bytes]) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _SPARE_BYTES,) * 2)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_PERTURB, litter)
    for feeds in inputs:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        signal.alarm(_WALL_SECONDS)
        try:
            outcome = Outcome(engine(feeds))
        except Exception as error:
            outcome = Outcome(error=runtime.summary(error) or type(error).__name__)
        log.write(pickle.dumps(outcome))
