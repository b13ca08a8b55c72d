"""Runs a specialised graph beside the portable graph that it was made from."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from converters.converted import ConvertedModel
from converters.graph import onnx_files
from converters.options import ConversionOptions, Feeds
from converters.runtime import tolerance
from converters.runtime.tolerance import Difference
from converters.samples import probes
from converters.samples.inputs import Input, kind_by_name, recorded_probes
from converters.verification import watching
from converters.verification.ort_runner import OrtRunner, RunFailed
from converters.verification.search import Search
from converters.worker.isolation import in_background

Arrays = list[np.ndarray]
Edit = Callable[[ir.Graph], None]

_TRIES_FOR_FINITE = 3
# Threads, and how far the limits shrink: whole tensors, shares of them, and the bands and rings of large inputs.
_PLANS = ((1, 0), (2, 3), (3, 7), (1, 7))
# A large input goes those ways by itself, and each run of it is slow. Such inputs take these in turn.
_PLANS_FOR_LARGE = ((2, 0), (3, 3))


@dataclass
class _Probe:
    feeds: Feeds
    arrays: Arrays  # The portable graph's outputs, and then its watched values.
    plans: Sequence[tuple[int, int]] = _PLANS


@dataclass
class _Answers:
    """What the portable graph gives."""

    watched: watching.Watched
    probes: list[_Probe]


class PortableReference:
    """Runs the portable graph in the background, so that the specialised one can be built meanwhile."""

    def __init__(self, portable: ConvertedModel, options: ConversionOptions) -> None:
        self.portable, self._options = portable, options
        self.answers = in_background(self._answer).result

    def runner(self, watched: watching.Watched) -> OrtRunner:
        model = replace(self.portable, graph=watched.graph)
        return OrtRunner(model, self._options.ort_libraries, limits_loops=not self._options.samples)

    def _answer(self) -> _Answers:
        model = onnx_files.editable(self.portable)
        watched = watching.watched(self.portable, watching.values_before_losses(model.graph))
        inputs = list(map(_described, model.graph.inputs))
        search = Search(self.portable, self.runner(watched), inputs)
        series = [iter([sample]) for sample in self._options.samples] or _guesses(model, inputs, search)
        started = [in_background(_first_accepted, search, guesses, watched) for guesses in series]
        found = [probe for child in started if (probe := child.result())]
        large = (probe for probe in found if probes.is_large(probe.feeds))
        for probe, plan in zip(large, itertools.cycle(_PLANS_FOR_LARGE)):
            probe.plans = [plan]
        return _Answers(watched, found)


class PortableCheck:
    """`ours` runs the specialised graph, and `rebuild` specialises an edited one."""

    def __init__(self, reference: PortableReference, ours: OrtRunner, rebuild: Callable[[Edit], OrtRunner]) -> None:
        self._reference, self._ours, self._rebuild = reference, ours, rebuild
        answers = reference.answers()
        self._watched, self._probes = answers.watched, answers.probes
        self._in_int16: Collection[str] = ()

    def compare(self, explain: bool = True) -> Difference:
        """With no problem, the graphs agree on inputs that could have shown one."""
        if not self._probes:
            return Difference(1, "no generated input suits the model, so they cannot be checked; give it samples")
        outputs = [in_background(self._compare, self._ours, probe) for probe in self._probes]
        if any(map(self._says_little, self._probes)):
            _ = self._inside  # Built while those run.
        verdicts = [self._settle(probe, child.result()) for probe, child in zip(self._probes, outputs)]
        differences = [wait() for wait in verdicts]
        for probe, difference in zip(self._probes, differences):
            if difference.problem:
                return (explain and self._first_divergence(probe)) or difference
        return Difference(max(difference.error for difference in differences))

    def holds_with(self, in_int16: Collection[str]) -> bool:
        """A quick look at switchable kernels."""
        self._probes, self._in_int16 = [replace(probe, plans=_PLANS[:1]) for probe in self._probes], in_int16
        return not self.compare(explain=False).problem

    def _says_little(self, probe: _Probe) -> bool:
        return any(map(tolerance.proves_little, self._watched.outputs_among(probe.arrays)))

    @functools.cached_property
    def _inside(self) -> OrtRunner | None:
        """Ours, going on from the portable graph's values, so that every near-tie falls the same way in both."""
        adds_anything = self._watched.names or self._watched.is_random
        return self._rebuild(self._watched.replace_in) if adds_anything else None

    def _settle(self, probe: _Probe, outputs: Difference) -> Callable[[], Difference]:
        """Returns what waits for the verdict on a probe, given how the outputs compare."""
        if isinstance(outputs, _Failure):
            return lambda: outputs
        if not outputs.problem and not self._says_little(probe):
            return lambda: outputs
        if not outputs.problem and not self._inside:
            return lambda: outputs
        return in_background(self._look_closer, probe, self._inside).result

    def _look_closer(self, probe: _Probe, inside: OrtRunner | None) -> Difference:
        found = self._compare(inside, probe, self._watched, is_lenient=True) if inside else None
        if found and (not found.problem or self._says_little(probe)):
            return found
        outputs = self._compare(self._ours, probe, is_lenient=True)
        return found if found and outputs.problem else outputs

    def _first_divergence(self, probe: _Probe) -> Difference | None:
        portable = self._reference.portable
        watched = watching.watched(portable, watching.every_value(onnx_files.editable(portable).graph))
        with contextlib.suppress(RunFailed):
            probe = replace(probe, arrays=self._reference.runner(watched).run(probe.feeds))
            found = self._compare(self._rebuild(watched.replace_in), probe, watched, is_lenient=True)
            return found if found.problem and not isinstance(found, _Failure) else None
        return None

    def _compare(
        self, ours: OrtRunner, probe: _Probe, inner: watching.Watched | None = None, is_lenient: bool = False
    ) -> Difference:
        """`inner` are the values that `ours` shows and replaces. Leniency allows for the reference's sensitivity."""
        watched, feeds = inner or self._watched, probe.feeds | (inner.given(probe.arrays) if inner else {})
        sensitivities = functools.cache(functools.partial(self._sensitivities, probe, watched))
        error = 0.0
        for threads, shrink in probe.plans if ours.has_kernels else _PLANS[:1]:
            try:
                got = ours.run(feeds, threads, shrink, self._in_int16)
            except RunFailed as failure:
                return _Failure(1, f"the specialised graph fails where the portable one does not: {failure}")
            # In the order in which they are computed.
            for position in sorted(range(len(got)), key=lambda position: position < watched.output_count):
                compare = functools.partial(tolerance.compare, got[position], probe.arrays[position])
                found = compare(ours.rounded_by(position))
                if found.problem and is_lenient:
                    found = compare(ours.rounded_by(position), sensitivities().get(position, 0))
                if found.problem:
                    return replace(found, problem=f"{watched.output_names[position]} is {found.problem}")
                error = max(error, found.error)
        return Difference(error)

    def _sensitivities(self, probe: _Probe, watched: watching.Watched) -> dict[int, float]:
        runner = self._reference.runner(watched)
        try:
            again = runner.run(probe.feeds) if watched.is_random else probe.arrays
            moved = runner.run(tolerance.with_rounding_errors(probe.feeds))
        except RunFailed:
            return {}
        return dict(enumerate(map(tolerance.sensitivity_of, probe.arrays, again, moved)))


class _Failure(Difference):
    """No near-tie excuses it."""


def _guesses(model: ir.Model, inputs: list[Input], search: Search) -> list[Iterator[Feeds]]:
    """First the shapes on which the model agreed with Paddle, if it says."""
    guesses = probes.series(inputs, least_length=1, fit=search.fit)
    if not (recorded := recorded_probes(model.metadata_props)):
        return guesses
    known = [probes.with_shapes(recorded.inputs, shapes) for shapes in recorded.shapes]
    return list(map(itertools.chain, known, guesses)) or guesses


def _first_accepted(search: Search, guesses: Iterator[Feeds], watched: watching.Watched) -> _Probe | None:
    """Its outputs are finite, if a few tries can make them so."""
    probe = None
    for feeds, arrays in itertools.islice(search.accepted(guesses, []), _TRIES_FOR_FINITE):
        probe = _Probe(feeds, arrays)
        if all(np.isfinite(array).all() for array in watched.outputs_among(arrays)):
            break
    return probe


def _described(value: ir.Value) -> Input:
    assert value.name is not None and value.dtype is not None
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape or ())
    return Input(value.name, value.dtype.numpy(), shape, kind_by_name(value.name))
