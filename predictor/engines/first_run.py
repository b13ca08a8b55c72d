"""The engine for a model that no generated input suited, so that its first real run must be compared with Paddle."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.conversion import settle
from converters.converted import ConvertedModel
from converters.errors import ConversionError, ModelError
from converters.sources.files import PaddleSource
from predictor.cancellation import Cancellation
from predictor.engines.engine import Engine
from predictor.errors import RunError, warn_of
from predictor.settings import Settings
from predictor.tensors.binding import on_host


class FirstRunEngine:
    """Every result comes from a graph that passed, which need not be the graph that it started with."""

    def __init__(
        self, unverified: Engine, settings: Settings, digest: str, open_engine: Callable[[ConvertedModel], Engine]
    ) -> None:
        source = settings.source
        assert isinstance(source, PaddleSource)
        self._engine, self._open_engine = unverified, open_engine
        self._options, self._target, self._is_cached = settings.conversion_options(), settings.target, bool(digest)
        self.backend, self.device, self.report = unverified.backend, unverified.device, unverified.report
        self.inputs, self.outputs, self.metadata = unverified.inputs, unverified.outputs, unverified.metadata
        self.source_digest = digest
        # The files may be gone by the first run.
        params = source.params
        if isinstance(params, Path) and params.is_file():
            params = params.read_bytes()
        self._source = PaddleSource(source.read_program(), params)
        if digest and self._source.digest() != digest:
            raise ModelError(f"{source.name} or its weights changed while loading. Load it again.")
        self._has_passed = False
        self._locks = {os.getpid(): threading.Lock()}  # A lock does not survive a fork while held.

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        if not self._has_passed:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if not self._has_passed:
                    self._compare(feeds, cancellation)
                    return self._engine.run(feeds, wanted, cancellation)
        return self._engine.run(feeds, wanted, cancellation)

    def shrink(self, budget: int | None, evacuate: Callable[[], None]) -> int:
        return self._engine.shrink(budget, evacuate)

    def end_profiling(self) -> str:
        return self._engine.end_profiling()

    def _compare(self, feeds: dict[str, Any], cancellation: Cancellation) -> None:
        """Raises, or leaves an engine that agrees with Paddle on `feeds`."""
        assert self.report is not None
        if not self.report:
            raise self._mismatch()
        self._engine.run(feeds, None, cancellation)  # Bad inputs then fail at once, and a time limit holds.
        sample = {name: on_host(feed) for name, feed in feeds.items()}
        if self._target and self._target.half_io:
            sample = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in sample.items()}
        model = settle(self._source, self._options, self._target, self.report, sample, self._is_cached)
        verification = model.report.verification
        if verification.status == "mismatch":
            self.report = model.report
            raise self._mismatch()
        if not verification.compared:
            raise RunError(
                "The first run of this model must be compared with Paddle, and could not be: "
                f"{model.report.failure or verification.detail}. config.disable_verification() runs it unchecked."
            )
        self._engine, earlier, self.report = self._open_engine(model), self.report, model.report
        if verification.status != "unverified":  # Agreeing on an empty batch, say, leaves the next run to be compared.
            self._has_passed = True
            del self._source
        if not earlier.rewrite_failure:  # It was warned of then.
            warn_of(model.report, self._options)

    def _mismatch(self) -> ConversionError:
        return ConversionError(f"{self.report}\nThe next predictor made for it will use native Paddle.", self.report)
