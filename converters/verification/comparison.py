"""Compares the two engines on one set of inputs, looking inside the model where its outputs cannot tell."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from converters import runtime
from converters.assembly.assembler import replacement_name
from converters.options import Feeds
from converters.paddle_model.program import Op, Value
from converters.report import Blocker
from converters.runtime import tolerance
from converters.runtime.tolerance import Difference, proves_little
from converters.verification.engines import Engines
from converters.verification.inner_values import RANDOM
from converters.verification.ort_runner import RunFailed
from converters.verification.paddle_values import PaddleValues, as_declared
from converters.verification.unrolling import given_name, left_behind

Values = tuple[Value, ...]


@dataclass
class Trial:
    """What one set of inputs showed."""

    feeds: Feeds
    error: float = 0.0
    problem: str = ""
    note: str = ""
    is_conclusive: bool = True  # Something was compared that could have shown a fault.
    first_divergence: Callable[[], Blocker | None] = lambda: None

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in self.feeds.items())
        return f"{inputs or 'no inputs'}: {self.problem or f'error {self.error:.1e}'}{self.note}"


@dataclass
class _Run:
    """Both engines' outputs, followed by their `inner` values."""

    got: list[np.ndarray]
    want: list[np.ndarray]
    inner: Values = ()
    replaced: Values = ()  # Those of `inner` whose users, in our graph, read Paddle's value.


class Comparison:
    """Paddle starts at once, in the background."""

    def __init__(self, engines: Engines, feeds: Feeds) -> None:
        self._engines, self._values, self.feeds = engines, engines.values, feeds
        self._outputs = [op.results[0] for op in engines.program.outputs]
        self._random = tuple(self._values.random_numbers())
        # With these replaced, no near-tie can fall one way here and another way there.
        self._decisive = _joined(self._random, self._values.before_discontinuities(), self._values.rankings())
        self._watched = _joined(self._inner(says_little=True), self._decisive)
        self.paddle = PaddleValues(engines.paddle, feeds, self._watched)
        self._run = functools.cache(self._run_both)

    def judge(self, got: list[np.ndarray], want: list[np.ndarray]) -> Trial:
        """Raises RunFailed if the outputs cannot tell, and the look inside fails."""
        if len(got) != len(want):
            return Trial(self.feeds, 1.0, f"{len(got)} outputs where Paddle gives {len(want)}")
        outputs = _Run(got, want)
        says_little = any(map(proves_little, want))
        inner = self._inner(says_little)
        trial = self._judge_values(outputs, inner, allows_sensitivity=False)
        if trial.problem and any(array.dtype == np.float32 for array in self.feeds.values()):
            lenient = self._judge_values(outputs, inner, allows_sensitivity=True)
            trial = trial if lenient.problem else lenient
        for op in self._blocks(says_little):
            if not trial.problem:
                self._add_blocks(trial, op)
        return trial

    def _blocks(self, says_little: bool) -> list[Op]:
        """The loops and branches that need a look inside."""
        return list(
            dict.fromkeys([*self._values.sampling_blocks, *(self._values.greedy_decoders if says_little else ())])
        )

    def _inner(self, says_little: bool) -> Values:
        """The values that must be compared, even if the outputs agree."""
        before_losses = self._values.before_losses() if says_little else ()
        return _joined(
            self._values.before_random(), before_losses, *map(self._values.entering, self._blocks(says_little))
        )

    def _judge_values(self, outputs: _Run, inner: Values, allows_sensitivity: bool) -> Trial:
        trial = self._trial(outputs, allows_sensitivity)
        if not trial.problem and not inner and not self._random:
            return trial
        piecewise = None
        if self._decisive != self._random:  # Tried first, so that one graph looks inside for every probe.
            with contextlib.suppress(RunFailed):
                piecewise = self._trial(self._run(self._watched, self._decisive), allows_sensitivity)
                if not piecewise.problem:
                    return piecewise
        if not trial.problem:
            trial = self._trial(self._run(_joined(inner, self._random), self._random), allows_sensitivity)
        return piecewise if piecewise and trial.problem else trial

    def _add_blocks(self, trial: Trial, op: Op) -> None:
        """Compares a loop's first trips, or each of two branches that Paddle can run on these inputs."""
        found = [body for block in range(len(op.blocks)) if (body := self._judge_block(op, block))]
        if not found:
            raise RunFailed(f"Paddle cannot run the body of {op.full_name} ({op.location}) by itself")
        trial.note += f", and inside {op.full_name} ({op.location})"
        trial.error = max(trial.error, *(body.error for body in found))
        trial.is_conclusive |= any(body.is_conclusive for body in found)
        if failed := next((body for body in found if body.problem), None):
            trial.problem, trial.first_divergence = failed.problem, failed.first_divergence

    def _judge_block(self, op: Op, block: int) -> Trial | None:
        if not left_behind(op.blocks[block]):
            return Trial(self.feeds, is_conclusive=False)
        entering = self._values.entering(op)
        arrays = self.paddle.with_inner(entering)[len(self._outputs) :]
        feeds = self.feeds | {given_name(value): as_declared(x, value) for value, x in zip(entering, arrays)}
        # A loop's state often starts as zeros, which hide whatever is done with it until the second trip.
        for trips in (2, 1) if op.name == "while" else (1,):
            unrolled, engines = self._engines.unrolled(op, block, trips)
            comparison = Comparison(engines, feeds)
            with contextlib.suppress(RunFailed):
                want = comparison.paddle.outputs()
                break
        else:
            return None
        body = comparison.judge(engines.ours.run(feeds), list(map(as_declared, want, comparison._outputs)))

        def first_divergence() -> Blocker | None:
            found = body.first_divergence()
            return found and replace(found, location=unrolled.as_in_the_model(found.location))

        problem = body.problem and f"inside {op.full_name} ({op.location}), {unrolled.as_in_the_model(body.problem)}"
        return replace(body, problem=problem, first_divergence=first_divergence)

    def first_divergence(self) -> Blocker | None:
        """The first operator of the unrewritten graph whose result differs from Paddle's."""
        inner = tuple(self._values.everything())
        try:
            run = self._run_both(inner, self._decisive, plain=True)
        except RunFailed as failure:
            named = re.search(r"#[\d/#]*\d", str(failure))  # Nodes are named after their operators.
            ops = (op for op in self._engines.program.body.walk() if named and op.position == named[0])
            return next((Blocker(op.full_name, op.location, str(failure)) for op in ops), None)
        for value, _, difference in self._differences(run, allows_sensitivity=False):
            if difference.problem and value.producer and value not in self._outputs:
                return Blocker(value.producer.full_name, value.producer.location, difference.problem)
        return None

    def _trial(self, run: _Run, allows_sensitivity: bool) -> Trial:
        trial = Trial(self.feeds, is_conclusive=False, first_divergence=self.first_divergence)
        trial.note += f", with {len(run.inner)} inner values" if run.inner else ""
        trial.note += f", piecewise around {len(run.replaced)} near-tie or random values" if run.replaced else ""
        trial.note += ", within Paddle's own sensitivity to rounding" if allows_sensitivity else ""
        for value, want, difference in self._differences(run, allows_sensitivity):
            op = value.producer
            assert op is not None
            if op.name == "fetch":
                name = f"output {op.attrs['name']}"
                trial.is_conclusive |= op.operands[0] not in self._values.random and bool(np.isfinite(want).any())
            else:
                name = f"the result of {op.full_name} ({op.location})"
                trial.is_conclusive |= value not in self._values.random and not proves_little(want)
            trial.error = max(trial.error, difference.error)
            trial.problem = trial.problem or (difference.problem and f"{name} is {difference.problem}")
        return trial

    def _run_both(self, inner: Values, replaced: Values, plain: bool = False) -> _Run:
        want = self.paddle.with_inner(inner)
        want = list(map(as_declared, want, (*self._outputs, *inner)))
        given = {replacement_name(value): x for value, x in zip(inner, want[len(self._outputs) :]) if value in replaced}
        runner = self._engines.build(inner, replaced, plain)
        return _Run(runner.run(self.feeds | given), want, inner, replaced)

    def _differences(self, run: _Run, allows_sensitivity: bool) -> Iterator[tuple[Value, np.ndarray, Difference]]:
        """Each value that can be compared, with Paddle's array."""
        values, rankings = (*self._outputs, *run.inner), set(self._values.rankings())
        known: dict[Value | None, np.ndarray] = dict(zip(values, run.want))
        known.update((op.results[0], self.feeds[op.attrs["name"]]) for op in self._engines.program.inputs)
        sensitivities = self._sensitivities(run) if allows_sensitivity else {}
        for position, (value, ours, theirs) in enumerate(zip(values, run.got, run.want)):
            op = value.producer
            assert op is not None
            if theirs.dtype.kind == "c":
                ours = runtime.as_complex(ours)
            if value in self._values.after_random and not run.replaced:
                continue  # It waits for the run in which both engines have the same random numbers.
            if value in self._values.random:
                if op.name not in RANDOM or ours.shape == theirs.shape:  # A loop may even stop at random.
                    continue
            elif value in rankings and ours.shape == theirs.shape and op.operands[0] in known and ours.ndim:
                # Either order of a tie picks the same values.
                ranked = known[op.operands[0]]
                ours, theirs = (np.take_along_axis(ranked, index, op.attrs["axis"]) for index in (ours, theirs))
            rounded_by = self._values.coarse_types_before(value)
            yield value, known[value], tolerance.compare(ours, theirs, rounded_by, sensitivities.get(position, 0))

    def _sensitivities(self, run: _Run) -> dict[int, float]:
        try:
            others = [side.with_inner(run.inner) if run.inner else side.outputs() for side in self._again_and_moved]
        except RunFailed:
            return {}
        again, moved = (map(as_declared, arrays, (*self._outputs, *run.inner)) for arrays in others)
        return dict(enumerate(map(tolerance.sensitivity_of, run.want, again, moved)))

    @functools.cached_property
    def _again_and_moved(self) -> tuple[PaddleValues, PaddleValues]:
        start = functools.partial(PaddleValues, self._engines.paddle, watched=self._watched)
        again = start(self.feeds) if self._values.after_random else self.paddle
        return again, start(tolerance.with_rounding_errors(self.feeds))


def _joined(*groups: Values | list[Value]) -> Values:
    return tuple(dict.fromkeys(value for group in groups for value in group))
