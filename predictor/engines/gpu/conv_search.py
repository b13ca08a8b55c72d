"""Chooses cuDNN's algorithm search by measuring, once a model's input shapes turn out to change.

ONNX Runtime plans every convolution again whenever a shape differs from the last one. Its "heuristic" search can
then cost many times the run; its "default" one costs nothing, but on some models picks kernels that are far slower.
Which is worse depends on the model, the GPU and cuDNN's version.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

_CHANGES = 4  # Of shape, before measuring.

Feeds = dict[str, Any]


class ShapeWatcher:
    def __init__(self) -> None:
        self._runs = self._changes = 0
        self._shapes: list[Any] | None = None
        self._last: Feeds | None = None
        self._lock = threading.Lock()

    def see(self, feeds: Feeds) -> tuple[list[Feeds], float] | None:
        """Just once: two inputs of different shapes, and the share of runs that changed shape."""
        with self._lock:
            if self._changes >= _CHANGES:
                return None
            shapes, last = [feed.shape for feed in feeds.values()], self._last
            self._runs += 1
            self._changes += self._shapes not in (None, shapes)
            self._shapes = shapes
            self._last = feeds if self._changes == _CHANGES - 1 else None  # Holding them holds the user's memory.
            return ([last, feeds], self._changes / self._runs) if last and self._changes == _CHANGES else None


def expected_seconds(
    run: Callable[[Feeds], object],
    pair: list[Feeds],
    change_rate: float,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """For a run, when `change_rate` of them follow one of another shape."""

    def timed(feeds: Feeds) -> float:
        start = clock()
        run(feeds)
        return clock() - start

    run(pair[1])  # Loads the kernels.
    changed, repeated = zip(*((timed(feeds), timed(feeds)) for feeds in pair))
    return (change_rate * sum(changed) + (1 - change_rate) * sum(repeated)) / len(pair)
