"""Gives runs that overlap each their own working memory.

In one arena, a thread keeps being handed memory that another core wrote last. Where cores share no cache, as across the
chiplets of one processor, that slows a small model by a third.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import onnxruntime as ort

from predictor.memory import arena, release_arena

_LARGE_INPUT_BYTES = 2**21


class _Lane:
    def __init__(self, session: ort.InferenceSession | None = None) -> None:
        self.session = session
        self.busy = threading.Lock()
        self.began_large = False


class _Local(threading.local):
    lane: _Lane | None = None


class Lanes:
    """Single-threaded sessions over the same weights, each opened when a run finds all before it busy.

    An arena belongs to a session, hence a session for each. `open_session` is told whether to give it its own.
    """

    def __init__(
        self, open_session: Callable[[bool], ort.InferenceSession], count: int, first: ort.InferenceSession | None
    ) -> None:
        self._open_session = open_session
        self._lanes = [_Lane(first), *(_Lane() for _ in range(count - 1))]
        self._local = _Local()
        arena.shrink_too(self)

    def run(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        lane = self._local.lane  # Its memory may still be in this core's cache.
        if lane is None or not lane.busy.acquire(blocking=False):
            lane = self._local.lane = next((other for other in self._lanes if other.busy.acquire(blocking=False)), None)
        try:
            # With more runs than cores, they take turns on the cores anyway.
            session = self._session_of(lane or self._lanes[0], feeds)
            return session._sess.run(names, feeds, options)
        finally:
            if lane:
                lane.busy.release()

    def release(self) -> None:
        for lane in self._lanes[1:]:
            if session := lane.session:
                release_arena(session, "cpu:0")
            if lane.began_large:  # An arena frees its first region only with its session.
                lane.session = None

    def _session_of(self, lane: _Lane, feeds: dict[str, Any]) -> ort.InferenceSession:
        if (session := lane.session) is None:
            lane.began_large = sum(array.nbytes for array in feeds.values()) > _LARGE_INPUT_BYTES
            session = lane.session = self._open_session(lane is not self._lanes[0])
        return session
