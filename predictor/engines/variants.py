"""Runs a Paddle model on inputs that its converted graph was not made for: other sizes than it declares, or LoD."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.errors import ModelError
from converters.installed import lacking_to_run_paddle
from converters.lod import LoDArray, lod_of, misfit
from converters.sources.files import PaddleSource
from predictor.cancellation import Cancellation
from predictor.engines.choice import load_engine
from predictor.engines.engine import Engine
from predictor.errors import InputError, RunError
from predictor.settings import Settings
from predictor.tensors.binding import on_host

LoDRoutes = list[str | None]  # For each output, the input whose LoD it takes.


def with_free_sizes(settings: Settings) -> Settings:
    return replace(settings, conversion=replace(settings.conversion, free_sizes=True))


class Variants:
    """What it needs is made by the first run that needs it, and is shared by a predictor and its clones."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self._settings = engine, settings
        self._loose = [spec for spec in engine.inputs if spec.loose_axes]
        self._usual: dict[str, Any] = {}  # The last shape of each that was as declared.
        self._made: dict[Hashable, Any] = {}
        self._locks = {os.getpid(): threading.Lock()}  # A lock does not survive a fork while held.
        source = settings.source
        is_in_files = isinstance(source, PaddleSource) and not source.in_memory and not settings.converted
        self._digest = (engine.source_digest or source.digest()) if source and is_in_files else ""

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        if LoDArray in map(type, feeds.values()):
            return self._run_with_lod(feeds, wanted, cancellation)
        return self._run_at_its_sizes(feeds, wanted, cancellation)

    def end_profiling(self) -> str:
        return self._made.get("free sizes", self.engine).end_profiling()

    def _run_at_its_sizes(
        self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation
    ) -> list[Any]:
        for spec in self._loose:
            if (shape := feeds[spec.name].shape) != self._usual.get(spec.name):
                if not spec.is_as_declared(shape):
                    return self._run_at_other_sizes(feeds, wanted, cancellation, f"Input {spec.name!r} is {spec}")
                self._usual[spec.name] = shape
        return self.engine.run(feeds, wanted, cancellation)

    def _run_at_other_sizes(
        self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation, declared: str
    ) -> list[Any]:
        engine = self.engine
        if engine.backend != "paddle":
            engine = self._once("free sizes", lambda: load_engine(with_free_sizes(self._settings)))
        try:
            return engine.run(feeds, wanted, cancellation)
        except RunError as error:
            if type(error) is not RunError:  # Cancelled, or out of memory.
                raise
            raise InputError(f"{declared}, and does not work at the size given. {error}") from None

    def _run_with_lod(self, feeds: dict[str, Any], wanted: Sequence[int] | None, token: Cancellation) -> list[Any]:
        """No operator that converts reads LoD, so the only question is which outputs inherit it."""
        lods = {name: lod for name, feed in feeds.items() if (lod := lod_of(feed))}
        for name, lod in lods.items():
            if problem := misfit(lod, feeds[name].shape):
                raise InputError(
                    f"The LoD of input {name!r} does not fit its shape {list(feeds[name].shape)}: {problem}."
                )
        if self.engine.backend == "paddle":
            return self._run_at_its_sizes(feeds, wanted, token)
        plain = {name: np.asarray(x) if type(x) is LoDArray else on_host(x) for name, x in feeds.items()}
        results = self._run_at_its_sizes(plain, wanted, token)
        if not lods or not isinstance(self._settings.source, PaddleSource):  # An ONNX model has no use for LoD.
            return results
        routes = self._once(frozenset(lods), lambda: self._find_routes(feeds, plain, token))
        if routes is None:
            settings = replace(self._settings, needs_paddle=["set_lod"], paddle_calls=[])
            return self._once("paddle", lambda: load_engine(settings)).run(feeds, wanted, token)
        routes = routes if wanted is None else [routes[index] for index in wanted]
        return [LoDArray(on_host(result), lods[name]) if name else result for result, name in zip(results, routes)]

    def _find_routes(self, feeds: dict[str, Any], plain: dict[str, Any], token: Cancellation) -> LoDRoutes | None:
        """Asks Paddle, with each input's LoD marked by empty sequences. None if some output's is no mere copy."""
        from predictor.engines.native_paddle import PaddleEngine

        if lacking := lacking_to_run_paddle(self._settings.conversion_options()):
            raise RunError(
                f"Only Paddle can say which outputs inherit an input's LoD, and that needs {lacking}. Or leave it out."
            )
        marked = {}
        for count, (name, feed) in enumerate(feeds.items(), 1):
            if lod := lod_of(feed):
                marked[name] = LoDArray(feed, [lod[0] + lod[0][-1:] * count, *lod[1:]])
        assert isinstance(self._settings.source, PaddleSource)
        paddle = PaddleEngine(self._settings.source, self._settings, None)
        without = paddle.run(plain, None, token)
        routes: LoDRoutes = []
        for own, result in zip(without, paddle.run(plain | marked, None, token)):
            routes.append(next((name for name, feed in marked.items() if feed.lod == lod_of(result)), None))
            if routes[-1] is None and lod_of(result) != lod_of(own):
                return None
        return routes

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if key not in self._made:
                    self._check_source()
                    self._made[key] = make()
        return self._made[key]

    def _check_source(self) -> None:
        source = self._settings.source
        assert source is not None
        try:
            is_unchanged = not self._digest or source.digest() == self._digest
        except OSError:
            is_unchanged = False
        if not is_unchanged:
            raise ModelError(
                f"Inputs with LoD, or with other sizes than the model declares, need its files again, but "
                f"{source.name} has changed or gone. Keep the files in place, or give the model as bytes."
            )
