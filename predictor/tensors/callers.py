"""Tells apart the callers of a predictor: threads, and asyncio tasks."""

from __future__ import annotations

import contextvars
import sys
import threading


class Caller:
    """It lives as long as its thread or task, or work that was given a copy of its context."""

    __slots__ = ("__weakref__", "place")

    def __init__(self, place: tuple[int, int]) -> None:
        self.place = place

    @property
    def is_in_this_thread(self) -> bool:
        return self.place[0] == threading.get_ident()


_current: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)


def current_caller() -> Caller:
    """A new task, and work sent through `asyncio.to_thread`, act for the caller that started them."""
    return _current.get() or feeding_caller()


def feeding_caller() -> Caller:
    """But whatever feeds becomes a caller itself, since its siblings may feed too."""
    asyncio = sys.modules.get("asyncio.tasks")
    loop = asyncio and sys.modules["asyncio.events"]._get_running_loop()
    place = threading.get_ident(), id(asyncio.current_task(loop) if asyncio and loop else None)
    caller = _current.get()
    if caller is None or caller.place != place:
        _current.set(caller := Caller(place))
    return caller
