"""Whose inputs a run uses, and whose results a read gets, when threads or tasks share one predictor's handles.

Calls that do not overlap behave as in Paddle, whichever callers make them. Callers that overlap each get their own.
What could be either raises. Two callers overlap when both have fed the same input and neither has run, or when one
feeds or runs during the other's run. The numbered rules below spell that out.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from predictor.errors import InputError, RunError
from predictor.tensors.callers import Caller, current_caller, feeding_caller

PATIENCE_SECONDS = 1.0
_CURE = "Feed, run and read in one thread or task, or give each its own clone(), or use the one-call run(inputs)."


@dataclass(frozen=True, slots=True)
class Unfilled:
    """Stands for the value of an input that was only reshaped."""

    shape: tuple[int, ...]


@dataclass(eq=False, slots=True)
class _Fed:
    value: Any
    time: int
    is_handed_over: bool = False  # Another caller's run has used it.


@dataclass(eq=False, slots=True)
class Run:
    inputs: dict[str, _Fed]  # Those that its runner fed, until it ends.
    callers: list[weakref.ref[Caller]]  # Its runner, and any that fed it.
    overlaps: bool
    outputs: list[Any] | None = None
    read: set[int] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Slot:
    """What one caller has of a predictor."""

    caller: weakref.ref[Caller]
    fresh: dict[str, _Fed] = field(default_factory=dict)  # Fed since its last run.
    overlaps: bool = False  # Likewise.
    has_overlapped: bool = False  # Ever.
    earlier: dict[str, _Fed] = field(default_factory=dict)
    run: Run | None = None  # The last that it made, or fed.


class State:
    """The tensors of one predictor. Handles hold this rather than the predictor, so there is no cycle to collect."""

    def __init__(self, names: Iterable[str], required: Collection[str]) -> None:
        self.closed = False
        self._required = required
        self._lock = threading.RLock()
        self._was_read = threading.Condition(self._lock)
        self._readers_waiting = 0
        self._clock = itertools.count()
        self._slots: weakref.WeakKeyDictionary[Caller, _Slot] = weakref.WeakKeyDictionary()
        # For each input, the callers that have fed it for a run that has not begun, in order.
        self._waiting: dict[str, dict[_Slot, None]] = {name: {} for name in names}
        self._abandoned = 0  # Such callers that ended, and whose feeds were then replaced.
        self._running: list[Run] = []
        self._has_overlapped = False
        # What Paddle would hold, but for the inputs of callers that overlapped.
        self._inputs: dict[str, _Fed] = {}
        self._latest: Run | None = None
        _states.add(self)

    def check_open(self) -> None:
        if self.closed:
            raise RunError("The predictor is closed. Make a new one, or clone it before closing.")

    def close(self) -> None:
        with self._lock:
            self.closed, self._latest = True, None
            self._slots.clear()
            self._inputs, self._waiting = {}, {name: {} for name in self._waiting}

    def feed(self, name: str, value: Any) -> None:
        with self._lock:
            slot, waiting = self._slot(feeding_caller()), self._waiting[name]
            waiting.pop(slot, None)
            if previous := next(reversed(waiting), None):
                if previous.caller():
                    self._overlap(slot, previous)
                else:
                    self._abandon(previous)
            if self._running:
                self._overlap_runs(slot, [slot.caller])
            slot.fresh[name] = _Fed(value, next(self._clock))
            waiting[slot] = None

    def admit(self, name: str) -> None:
        """Adds an optional input. Each one slows every run a little."""
        with self._lock:
            self._waiting.setdefault(name, {})

    def has_input(self, name: str) -> bool:
        return name in self._waiting

    def own_input(self, name: str) -> Any:
        """The value that this caller itself fed last, if its run would use that. It may write to it."""
        with self._lock:
            slot = self._slot(feeding_caller())
            own = slot.fresh.get(name) or slot.earlier.get(name)
            return own.value if own and own is self._visible(slot, name) else None

    def input(self, name: str) -> Any:
        """What a run by this caller would use, or None."""
        with self._lock:
            fed = self._visible(self._slot(current_caller()), name)
            return fed and fed.value

    def begin_run(self) -> tuple[Run, dict[str, Any]]:
        """The run and its inputs. Unless this raises, `end_run` must follow."""
        with self._lock:
            slot = self._slot(current_caller())
            run = slot.run = Run(slot.fresh, [slot.caller], False)  # From now on, the run before is not its result.
            try:
                values, feeders = self._gather(slot)
            except (InputError, RunError):
                self._latest = run
                raise
            for name, feeder in feeders.items():
                self._hand_over(name, feeder, None if slot.fresh else run)
            if self._running:
                self._overlap_runs(slot, run.callers)
            for name in slot.fresh:
                self._waiting[name].pop(slot, None)
            slot.earlier.update(slot.fresh)
            run.overlaps, slot.overlaps, slot.fresh = slot.overlaps, False, {}
            self._running.append(run)
            return run, values

    def end_run(self, run: Run, outputs: list[Any] | None) -> None:
        with self._lock:
            if run in self._running:
                self._running.remove(run)
            if not run.overlaps and not self.closed:
                self._inputs.update(run.inputs)
            run.inputs, run.outputs = {}, outputs
            self._latest = None if self.closed else run

    def output(self, index: int, is_read: bool) -> Any:
        """None if there is no result. Without `is_read`, the caller only looks at its shape."""
        with self._lock:
            run = self._run_meant(self._slot(current_caller()), index)
            if run is None or run.outputs is None:
                return None
            if is_read:
                run.read.add(index)
                if self._readers_waiting:
                    self._was_read.notify_all()
            return run.outputs[index]

    def evacuate(self) -> None:
        """Copies out the results that nobody else holds: however small, each pins a whole region of the arena."""
        with self._lock:
            runs = [self._latest, *(slot.run for slot in list(self._slots.values()))]
        for outputs in (run.outputs for run in runs if run and run.outputs):
            for index in range(len(outputs)):
                if sys.getrefcount(outputs[index]) <= 2 and isinstance(outputs[index], np.ndarray):
                    outputs[index] = outputs[index].copy()

    def _gather(self, slot: _Slot) -> tuple[dict[str, Any], dict[str, _Slot]]:
        """The value of each input, and the other callers whose waiting feeds are among them."""
        if self._abandoned and not slot.fresh and (not slot.earlier or any(self._waiting.values())):
            self._abandoned -= 1
            for ended in {other for waiting in self._waiting.values() for other in waiting if not other.caller()}:
                self._abandon(ended)
            raise RunError(
                f"This caller fed nothing, and several others have, so it is unclear whose inputs to run. {_CURE}"
            )
        values, feeders = {}, {}
        for name in self._waiting:
            fed = slot.fresh.get(name)
            if fed and fed.is_handed_over and (self._inputs[name] is not fed or self._feeder(slot, name)):
                del slot.fresh[name]
                raise RunError(f"Another caller has used and replaced the input {name!r} that this one fed. {_CURE}")
            if not fed and (feeder := self._feeder(slot, name)):
                if slot.fresh and slot.has_overlapped and name in slot.earlier:
                    raise RunError(f"Another caller has fed {name!r}, for itself or for this one. {_CURE}")
                feeders[name] = feeder
            if fed := fed or self._visible(slot, name):
                values[name] = fed.value
                if type(fed.value) is Unfilled:
                    raise InputError(
                        f"Input {name!r} was reshaped but never filled. Call copy_from_cpu, or write to numpy()."
                    )
        if missing := [name for name in self._required if name not in values]:
            others = " What an overlapping caller feeds is its own." if self._has_overlapped else ""
            raise InputError(
                f"Inputs {missing} were never fed; given {list(values)}, expected {list(self._required)}.{others}"
            )
        return values, feeders

    def _visible(self, slot: _Slot, name: str) -> _Fed | None:
        # 1. What the caller has fed since its last run.
        if name in slot.fresh:
            return slot.fresh[name]
        # 2. What another has fed and not run, as a loader or start-up code does.
        if feeder := self._feeder(slot, name):
            return feeder.fresh[name]
        own, last = slot.earlier.get(name), self._inputs.get(name)
        if own is None or last is None:
            return own or last
        # 3. A caller that has overlapped others keeps its own value, rather than one that another fed for itself.
        if slot.has_overlapped and not last.is_handed_over:
            return own
        # 4. The value fed last.
        return own if own.time > last.time else last

    def _feeder(self, slot: _Slot, name: str) -> _Slot | None:
        """One that has also fed any of this caller's inputs is making a request of its own."""
        others = [other for other in self._waiting[name] if other is not slot]
        feeders = [
            other for other in others if not any(other in self._waiting[own] for own in slot.fresh.keys() - {name})
        ]
        if len(feeders) > 1:
            raise RunError(
                f"{len(feeders)} other callers have fed {name!r}, so it is unclear whose inputs to run. {_CURE}"
            )
        return feeders[0] if feeders else None

    def _hand_over(self, name: str, feeder: _Slot, run: Run | None) -> None:
        """A `run` by a caller that fed nothing is the feeder's own. Otherwise the feeder may yet run for itself."""
        fed = self._inputs[name] = feeder.fresh[name]
        fed.is_handed_over = True
        del self._waiting[name][feeder]
        if run:
            feeder.earlier[name] = feeder.fresh.pop(name)
            feeder.run, feeder.overlaps = run, False
            run.callers.append(feeder.caller)

    def _run_meant(self, slot: _Slot, index: int) -> Run | None:
        own, latest = slot.run, self._latest
        # 1. A caller that has neither run nor fed a run means the latest, unless callers overlapped there.
        if own is None:
            if latest and (latest.overlaps or slot.overlaps):
                raise RunError(f"Several callers have results, and this one ran nothing. {_CURE}")
            return latest
        # 2. Nobody has run since, or its own run gave nothing.
        if own is latest or latest is None or own.outputs is None:
            return own
        # 3. Callers overlapped, so each means its own.
        if latest.overlaps or (own.overlaps and index not in own.read):
            return own
        # 4. It has had its own result, and no callers ever overlapped: it means the newer one, if nobody took that.
        if index in own.read and not self._has_overlapped:
            if index not in latest.read:
                slot.run = None
                return latest
        # 5. It is a request that another has overtaken, if that one reads its own result or has none.
        elif latest.outputs is None or self._is_read_soon(latest):
            return own
        raise RunError(f"Another caller has run since this one did, so it is unclear which result is meant. {_CURE}")

    def _is_read_soon(self, run: Run) -> bool:
        can_read = any((caller := reference()) and not caller.is_in_this_thread for reference in run.callers)
        self._readers_waiting += 1
        try:
            return bool(self._was_read.wait_for(lambda: run.read, PATIENCE_SECONDS if can_read else 0))
        finally:
            self._readers_waiting -= 1

    def _slot(self, caller: Caller) -> _Slot:
        slot = self._slots.get(caller)
        if slot is None:
            self.check_open()
            slot = self._slots[caller] = _Slot(weakref.ref(caller))
        return slot

    def _overlap(self, *slots: _Slot) -> None:
        self._has_overlapped = True
        for slot in slots:
            slot.overlaps = slot.has_overlapped = True

    def _overlap_runs(self, slot: _Slot, callers: list[weakref.ref[Caller]]) -> None:
        for run in self._running:
            if not any(reference in run.callers for reference in callers):
                self._overlap(slot)
                run.overlaps = True
                for caller in filter(None, (reference() for reference in run.callers)):
                    self._slot(caller).has_overlapped = True

    def _abandon(self, slot: _Slot) -> None:
        """It has ended. A run that fed nothing may still be meant for its feeds, so one such run will raise."""
        self._abandoned += 1
        for name, fed in slot.fresh.items():
            if slot in self._waiting[name] and not slot.overlaps:
                self._inputs[name] = fed
            self._waiting[name].pop(slot, None)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._was_read = threading.Condition(self._lock)
        self._running.clear()  # Their threads stayed behind.


_states: weakref.WeakSet[State] = weakref.WeakSet()


def _after_fork() -> None:
    for state in _states:
        state._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
