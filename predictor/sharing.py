"""Lets a server's workers share the models that their handlers open, and stop those models' runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, cast

from converters.sources.files import Source
from predictor.cancellation import Cancellation
from predictor.engines.choice import load_engine
from predictor.engines.engine import Engine
from predictor.settings import Settings

_borrower: ContextVar[Borrower | None] = ContextVar("borrower", default=None)


def open_engine(settings: Settings) -> Engine:
    """A new engine; but in a server's worker, the one that its fellows use, and `settings` gain the server's."""
    if borrower := _borrower.get():
        return cast(Engine, _Borrowed(borrower.shared.engine_for(settings), borrower))
    return load_engine(settings)


class SharedEngines:
    """One engine for each model and settings. `imposed` has the threads, precision and device that all must use."""

    def __init__(self, imposed: Settings, before_opening: Callable[[Source], None]) -> None:
        self._imposed, self._before_opening = imposed, before_opening
        self._opened: list[tuple[Settings, Engine]] = []
        self._lock = threading.Lock()

    def engine_for(self, settings: Settings) -> Engine:
        imposed = self._imposed
        if settings.source == imposed.source:  # The served model itself, with its plan and samples.
            vars(settings).update(vars(imposed.copy()))
        settings.threads = imposed.threads
        settings.cpu_precisions = imposed.cpu_precisions or settings.cpu_precisions
        if imposed.gpu.enabled:
            settings.gpu.enabled, settings.gpu.device_id = True, imposed.gpu.device_id
        key = replace(settings, conversion=replace(settings.conversion, samples=[]))  # Arrays do not compare.
        with self._lock:
            for other, engine in self._opened:
                if other == key:
                    return engine
            assert settings.source is not None
            self._before_opening(settings.source)
            self._opened.append((key, engine := load_engine(settings)))
            return engine

    @property
    def engines(self) -> list[Engine]:
        return [engine for _, engine in self._opened]


class Borrower:
    """From now on, the predictors that this thread creates use shared engines."""

    def __init__(self, shared: SharedEngines) -> None:
        self.shared = shared
        self.request = Cancellation()  # Cancelling it stops their runs, and refuses later ones.
        self.runs: set[Cancellation] = set()
        _borrower.set(self)

    def begin(self, request: Cancellation) -> None:
        self.request, request.interrupt = request, lambda: self._stop(request)

    def _stop(self, request: Cancellation) -> None:
        runs = self.runs.copy()
        if request is self.request:  # Else the runs belong to a later request.
            for run in runs:
                run.cancel(request.reason)


class _Borrowed:
    def __init__(self, engine: Engine, borrower: Borrower) -> None:
        self._engine, self._borrower = engine, borrower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        self._borrower.runs.add(cancellation)
        try:
            if reason := self._borrower.request.reason:
                raise reason
            return self._engine.run(feeds, wanted, cancellation)
        finally:
            self._borrower.runs.discard(cancellation)
