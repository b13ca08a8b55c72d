"""Counts the bytes that requests and responses hold, and limits how long a client may take over them."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Self

from predictor.serving.protocol import Limits, RequestError

_SLOW_SECONDS = 1.0  # When room is short, a transfer that has taken longer gives way.
_SMALL_BYTES = 4 * 2**20
_SHARE_FOR_LARGE = 7 / 8  # The rest is kept for small requests, so that a few large ones cannot shut them out.


class Budget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held = 0
        self.holds: set[Hold] = set()


class Hold:
    """One request's part of the budget, for as long as its `with` block lasts."""

    def __init__(self, budget: Budget) -> None:
        self.size = 0
        self._budget = budget
        self._transfer: asyncio.Timeout | None = None
        self._transfer_began = 0.0

    def __enter__(self) -> Self:
        self._budget.holds.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._set(0)
        self._budget.holds.remove(self)

    def resize(self, size: int) -> None:
        budget, grows = self._budget, size > self.size
        self._set(size)
        room = budget.limits.held_bytes * (1 if size <= _SMALL_BYTES else _SHARE_FOR_LARGE)
        if not grows or budget.held <= room:
            return
        for other in sorted(budget.holds - {self}, key=lambda hold: -hold.size):
            if budget.held > room and other.size:
                other._give_way_if_slow()
        if budget.held > max(room, size):  # Alone, a request needs only to be within its own limits.
            self._set(0)
            raise RequestError("The server holds as much data as it may. Try again shortly.", 503)

    @contextlib.asynccontextmanager
    async def transfer(self) -> AsyncIterator[None]:
        """Around every wait for the client."""
        self._transfer_began = time.monotonic()
        try:
            async with asyncio.timeout(self._budget.limits.seconds) as self._transfer:
                yield
        except TimeoutError:
            seconds = time.monotonic() - self._transfer_began
            raise RequestError(f"The transfer was too slow: it was not complete after {seconds:.3g} s.", 408) from None
        finally:
            self._transfer = None

    def _give_way_if_slow(self) -> None:
        if self._transfer and not self._transfer.expired() and time.monotonic() - self._transfer_began > _SLOW_SECONDS:
            self._transfer.reschedule(0)
            self._set(0)

    def _set(self, size: int) -> None:
        self._budget.held += size - self.size
        self.size = size
