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
from predictor.engines.variants import Variants
from predictor.settings import Settings

_borrower: ContextVar[Borrower | None] = ContextVar("borrower", default=None)


def open_variants(settings: Settings) -> Variants:
    """Loads the model; but a server's worker gets what its fellows use, and `settings` gain the server's."""
    if borrower := _borrower.get():
        return cast(Variants, _Borrowed(borrower.shared.variants_for(settings), borrower))
    return Variants(load_engine(settings), settings)


class SharedEngines:
    """One engine for each model and settings. `imposed` has the threads, precision and device that all must use."""

    def __init__(self, imposed: Settings, before_opening: Callable[[Source], None]) -> None:
        self._imposed, self._before_opening = imposed, before_opening
        self._opened: list[tuple[Settings, Variants]] = []
        self._lock = threading.Lock()

    def variants_for(self, settings: Settings) -> Variants:
        imposed = self._imposed
        if settings.source == imposed.source:  # The served model itself, with its plan and samples.
            vars(settings).update(vars(imposed.copy()))
        settings.threads = imposed.threads
        settings.cpu_precisions = imposed.cpu_precisions or settings.cpu_precisions
        if imposed.gpu.enabled:
            settings.gpu.enabled, settings.gpu.device_id = True, imposed.gpu.device_id
        key = replace(settings, conversion=replace(settings.conversion, samples=[]))  # Arrays do not compare.
        with self._lock:
            for other, variants in self._opened:
                if other == key:
                    return variants
            assert settings.source is not None
            self._before_opening(settings.source)
            self._opened.append((key, variants := Variants(load_engine(settings), settings)))
            return variants

    @property
    def engines(self) -> list[Engine]:
        return [variants.engine for _, variants in self._opened]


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
    def __init__(self, variants: Variants, borrower: Borrower) -> None:
        self._variants, self._borrower = variants, borrower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._variants, name)

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        self._borrower.runs.add(cancellation)
        try:
            if reason := self._borrower.request.reason:
                raise reason
            return self._variants.run(feeds, wanted, cancellation)
        finally:
            self._borrower.runs.discard(cancellation)
