"""Tells when other work takes the cores that a measurement needs."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from predictor.errors import BusyWarning, warn

_SECONDS = 0.15
_ENOUGH = 0.8


@contextlib.contextmanager
def warning_if_busy(threads: int) -> Iterator[None]:
    before = _share_of_cores(threads)
    yield
    if (share := min(before, _share_of_cores(threads))) < _ENOUGH:
        warn(
            f"The machine is too busy to judge speed: {threads} threads got only {share:.0%} of the time that they "
            "asked for. Stop the other work, and measure again.",
            BusyWarning,
        )


def _share_of_cores(threads: int) -> float:
    """By trying, since load averages lag, and count other containers' cores."""
    data = bytes(2**20)

    def work(_: int) -> float:
        start, used = time.perf_counter(), time.thread_time()
        while time.perf_counter() < start + _SECONDS:
            hashlib.sha256(data)  # It lets go of the interpreter's lock.
        return (time.thread_time() - used) / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads))) / threads
