"""Whose inputs a run uses, and who sees its results, when threads share one predictor."""

from __future__ import annotations

import collections
import sys
import threading
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

from predictor.cancellation import Cancellation
from predictor.errors import InputError, RunError


class Slot:
    """One thread's inputs and results."""

    __slots__ = (
        "__weakref__",
        "_orphans",
        "cancellation",
        "feeds",
        "home",
        "outputs",
        "pending",
        "reserved",
        "running",
    )

    def __init__(self, home: bool, orphans: collections.deque[dict[str, Any]]) -> None:
        self.home = home  # The main thread, or the one that made the predictor.
        self.feeds: dict[str, Any] = {}
        self.reserved: dict[str, tuple[int, ...]] = {}  # Shapes from `reshape` that have no data yet.
        self.outputs: list[Any] | None = None
        self.pending = False  # Fed since its last run.
        self.cancellation = Cancellation()
        self.running: Cancellation | None = None
        self._orphans = orphans

    def __del__(self) -> None:
        if self.pending:
            self._orphans.append(self.feeds)


class _Local(threading.local):
    slot: Slot | None = None


class State:
    """The tensors of one predictor. Handles hold this rather than the predictor, so there is no cycle to collect."""

    def __init__(self) -> None:
        self.local = _Local()
        self.closed = False
        self._creator = threading.current_thread()
        self._slots: list[weakref.ref[Slot]] = []
        self._startup: dict[str, Any] = {}  # What threads get for the inputs that they do not feed themselves.
        self._has_run = False
        # Feeds whose thread ended before running them, until the next run. Two are enough to know there are several.
        self._orphans: collections.deque[dict[str, Any]] = collections.deque(maxlen=2)

    def slot(self) -> Slot:
        slot = self.local.slot
        if slot is None:
            self.check_open()
            home = threading.current_thread() in (self._creator, threading.main_thread())
            slot = self.local.slot = Slot(home, self._orphans)
            self._slots.append(weakref.ref(slot, self._slots.remove))  # Each step is atomic, so no lock to fork.
        return slot

    def slots(self) -> list[Slot]:
        return [slot for reference in self._slots.copy() if (slot := reference()) is not None]

    def check_open(self) -> None:
        if self.closed:
            raise RunError("The predictor is closed. Make a new one, or clone it before closing.")

    def close(self) -> None:
        self.closed = True
        self.local = _Local()
        self._startup.clear()
        self._orphans.clear()

    def feed(self, name: str, value: Any) -> None:
        slot = self.local.slot or self.slot()
        previous = slot.feeds.get(name)
        slot.feeds[name] = value
        slot.pending = True
        if slot.reserved:
            slot.reserved.pop(name, None)
        if slot.home or (not self._has_run and self._startup.get(name, previous) is previous):
            self._startup[name] = value

    def fed(self, name: str) -> Any:
        """What a run by this thread would use for an input, or None."""
        return self.slot().feeds.get(name, self._startup.get(name))

    def begin_run(self, slot: Slot, required: Collection[str]) -> tuple[dict[str, Any], Slot]:
        """The inputs for a run by `slot`'s thread, and the slot that fed them."""
        feeder, feeds = (slot, slot.feeds) if slot.feeds or not required else self._waiting_feed(slot, required)
        if feeder.reserved:
            name = next(iter(feeder.reserved))
            raise InputError(f"Input {name!r} was reshaped but never filled. Call copy_from_cpu, or write to numpy().")
        complete = self._startup | feeds
        if missing := [name for name in required if name not in complete]:
            raise InputError(
                f"Inputs {missing} were never fed; given {list(complete)}, expected {list(required)}. "
                "A thread sees its own inputs, and those that the main thread or the predictor's maker has set."
            )
        if not feeder.home and self._startup:  # It serves a request, then, and its inputs are nobody else's.
            for name, value in feeds.items():
                if self._startup.get(name) is value:
                    self._startup.pop(name, None)
        self._orphans.clear()
        self._has_run = True
        feeder.pending = False
        return complete, feeder

    def results(self) -> list[Any] | None:
        slot = self.local.slot or self.slot()
        if slot.outputs or slot.feeds:
            return slot.outputs or None
        # A thread that neither fed nor ran can only mean the one result that there is.
        others = {id(other.outputs): other.outputs for other in self.slots() if other.outputs}
        if slot.outputs is None and len(others) > 1:
            raise RunError("Several threads have results, and this one ran nothing. Read them in the thread that fed.")
        return next(iter(others.values()), None) if slot.outputs is None else None

    def evacuate(self) -> None:
        """Copies out the results that nobody else holds: however small, each pins a whole region of the arena."""
        for outputs in (slot.outputs for slot in self.slots() if slot.outputs):
            for index in range(len(outputs)):
                if sys.getrefcount(outputs[index]) <= 2 and isinstance(outputs[index], np.ndarray):
                    outputs[index] = outputs[index].copy()

    def _waiting_feed(self, slot: Slot, required: Collection[str]) -> tuple[Slot, dict[str, Any]]:
        fed = [(other, feeds) for other in self.slots() if (feeds := other.feeds.copy())]
        # A start-up thread that set only some of the inputs is waiting for no run.
        pending = [
            (other, feeds)
            for other, feeds in fed
            if other.pending and (not other.home or all(name in feeds for name in required))
        ]
        candidates = pending or [(slot, feeds) for feeds in self._orphans.copy()] or fed
        if len(candidates) > 1:
            raise RunError(
                f"This thread fed nothing, and {len(candidates)} others have, so it is unclear whose inputs to run. "
                "Feed and run in one thread, or use the one-call run({name: array})."
            )
        return candidates[0] if candidates else (slot, {})
