"""Finds, among guessed inputs, those that a graph takes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters.converted import ConvertedModel
from converters.graph import onnx_files
from converters.options import Feeds
from converters.samples import probes
from converters.samples.inputs import Input, Shapes
from converters.verification.constraints import Constraint, Constraints
from converters.verification.ort_runner import CheckFailed, Endless, OrtRunner, RunFailed


@dataclass
class Refusal:
    feeds: Feeds
    failure: RunFailed
    cause: Constraint | str  # What its sizes break, or else the node that failed.


class Search:
    def __init__(self, model: ConvertedModel, runner: OrtRunner, inputs: Sequence[Input]) -> None:
        self._model, self._runner, self._inputs = model, runner, inputs
        self.fitted: set[Shapes] = set()

    @functools.cached_property
    def _constraints(self) -> Constraints:
        """Not needed for the many graphs that take the first guess."""
        return Constraints(onnx_files.editable(self._model).graph, self._inputs)

    def fit(self, shapes: Shapes) -> Shapes | None:
        """Sizes near these that suit the graph, if there are any."""
        if (found := self._constraints.fitted(shapes)) is not None:
            self.fitted.add(found)
        return found

    def accepted(
        self, series: Iterable[Feeds], refusals: list[Refusal], most_failed_runs: int | None = None
    ) -> Iterator[tuple[Feeds, list[np.ndarray]]]:
        """With the graph's outputs. The other guesses are added to `refusals`."""
        for feeds in series:
            if refusals and (broken := self._first_broken(feeds)):
                kind = CheckFailed if broken.is_check else RunFailed
                refusals.append(Refusal(feeds, kind("their sizes do not fit"), broken))
                continue
            try:
                yield feeds, self._runner.run(feeds)
            except RunFailed as failure:
                node = str(failure).partition("Status Message")[0]
                refusals.append(Refusal(feeds, failure, self._first_broken(feeds) or node))
                failed_runs = sum(isinstance(item.cause, str) for item in refusals)
                if isinstance(failure, Endless) or failed_runs == most_failed_runs:
                    return

    def _first_broken(self, feeds: Feeds) -> Constraint | None:
        return self._constraints.first_broken(probes.shapes_of(self._inputs, feeds))
