"""Measures what each layer gains and loses in a narrower precision."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from converters.converted import Kernels
from converters.options import CPU_PRECISIONS, Feeds
from converters.runtime import control
from converters.runtime.tolerance import relative_error
from predictor.engines.onnx_runtime import OrtEngine
from predictor.predictor import ONNXRuntimePredictor

Step = tuple[str, str]  # A layer's label, and the precision that it goes down to.

_TIMINGS = 7


class SwitchableModel:
    """A model whose kernels come in every precision, so that trying a mix takes no compiling."""

    def __init__(self, model: ONNXRuntimePredictor, kernels: Kernels) -> None:
        assert isinstance(model.engine, OrtEngine)
        self._model, self._engine, self._layers = model, model.engine, kernels.layers
        self._lowest = kernels.lowest

    def run(self, feeds: Feeds, steps: Iterable[Step]) -> list[Any]:
        """Layers that take no step are in float32."""
        chosen = dict(steps)
        forms = [CPU_PRECISIONS.index(chosen.get(label, "fp32")) for label, *_ in self._layers]
        self._engine.fixed_control = control.control_words(self._model.settings.intra_op_threads, forms=forms)
        self._engine.fixed_control[control.IS_PROFILED] = True
        return self._model.run(feeds)

    def steps(
        self, samples: Sequence[Feeds], lowest: str, counted: Callable[[Sequence[Step]], Iterable[Step]]
    ) -> list[Step]:
        """Those that save time, by how little error each adds for the time that it saves."""
        depth = CPU_PRECISIONS.index(lowest)
        possible = [
            (label, name)
            for label, least in self._lowest.items()
            for name in CPU_PRECISIONS[1 : 1 + min(depth, CPU_PRECISIONS.index(least))]
        ]
        times = self._times(samples[0], CPU_PRECISIONS[: depth + 1])
        want = [self.run(feeds, []) for feeds in samples]
        costs: dict[Step, float] = {}
        for label, name in counted(possible):
            wider = CPU_PRECISIONS[CPU_PRECISIONS.index(name) - 1]
            if (saved := min(times[wider][label], times["fp32"][label]) - times[name][label]) > 0:
                error = relative_error(want, [self.run(feeds, [(label, name)]) for feeds in samples])
                costs[label, name] = max(error**2 / saved, costs.get((label, wider), 0))
        return sorted(costs, key=costs.__getitem__)

    def _times(self, feeds: Feeds, precisions: Sequence[str]) -> dict[str, Mapping[str, float]]:
        labels = [label for label, *_ in self._layers]
        timings: dict[str, list[np.ndarray]] = {name: [] for name in precisions}
        for _, name in itertools.product(range(_TIMINGS), precisions):
            self.run(feeds, [(label, name) for label in labels])
            assert self._engine.fixed_control is not None
            timings[name].append(control.timers_of(self._engine.fixed_control))
        totals = {name: dict.fromkeys(labels, 0.0) for name in precisions}
        for name in precisions:
            for label, cycles in zip(labels, np.median(timings[name], axis=0)):
                totals[name][label] += cycles
        return dict(totals)
