"""Compares the two engines on one set of inputs, looking inside the model where its outputs cannot tell."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters import runtime
from converters.assembly import Blocked, tap_name
from converters.options import Feeds
from converters.program import Program, TensorType, Value
from converters.report import Blocker
from converters.verification.compare import FLOAT32_NOISE, Difference, compare
from converters.verification.cuts import Cuts, proves_little
from converters.verification.engines import OrtRunner, Reference, RunFailed

_SHAKE = 2e-6  # About the rounding error of one layer.
_MAX_SLACK = 1e-2  # Of a tensor's largest value.
_COARSE_TYPES = {"bfloat16": 5e-2, "float16": 1e-2}

# Builds the graph with extra outputs and forced values, optionally without rewrites.
ProbeGraph = Callable[[Sequence[Value], Sequence[Value], bool], OrtRunner]


@dataclass
class Trial:
    feeds: Feeds
    error: float = 0.0
    problem: str = ""
    note: str = ""
    vacuous: bool = False  # Nothing that was compared could have shown a fault.

    def add(self, name: str, difference: Difference) -> None:
        self.error = max(self.error, difference.error)
        self.problem = self.problem or (difference.problem and f"{name} is {difference.problem}")

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in self.feeds.items())
        return f"{inputs or 'no inputs'}: {self.problem or f'error {self.error:.1e}'}{self.note}"


@dataclass
class Comparison:
    """With `shaken`, a tensor may also be off by as much as rounding the inputs moves it in Paddle itself."""

    program: Program
    cuts: Cuts
    paddle: Reference
    probe_graph: ProbeGraph
    feeds: Feeds
    seconds: int
    tolerance: float = 0.0
    shaken: bool = False

    def __post_init__(self) -> None:
        types = (value.type for op in self.program.body.walk() for value in op.results)
        self._tolerance = max(
            (_COARSE_TYPES.get(kind.dtype.name, 0.0) for kind in types if isinstance(kind, TensorType)), default=0.0
        )
        self._outputs = [op.results[0] for op in self.program.outputs]
        self._forced = list(dict.fromkeys([*self.cuts.before_jumps(), *self.cuts.chance(), *self.cuts.ranks()]))

    def judge(self, got: list[np.ndarray], want: list[np.ndarray]) -> Trial:
        if len(got) != len(want):
            return Trial(self.feeds, 1.0, f"{len(got)} outputs where Paddle gives {len(want)}")
        trial = self._trial([], got, want, "")
        trial.vacuous = not any(np.isfinite(array).any() for array in want)
        try:
            if not trial.problem and any(map(proves_little, want)) and (taps := self.cuts.further_in()):
                got, want = self._run(taps, [])
                note = f", with {len(taps)} inner values since an output was saturated, empty or discrete"
                vacuous, trial = trial.vacuous, self._trial(taps, got, want, note)
                trial.vacuous = vacuous and all(map(proves_little, want))
            if trial.problem and self._forced:
                # Each jumpy operator gets Paddle's own operands, and each random one Paddle's own numbers.
                note = f", piecewise around {len(self._forced)} near-tie or random values"
                got, want = self._run(self._forced, self._forced)
                trial = self._trial(self._forced, got, want, note)
        except (RunFailed, Blocked):
            trial.vacuous = trial.vacuous or all(not array.size for array in want)
        return trial

    def first_divergence(self) -> Blocker | None:
        """The first operator of the unrewritten graph whose result differs from Paddle's."""
        taps = self.cuts.everything()
        try:
            got, want = self._run(taps, self._forced, plain=True)
        except (RunFailed, Blocked) as failure:
            named = re.search(r"#[\d/#]*\d", str(failure))  # Nodes are named after their operators.
            ops = (op for op in self.program.body.walk() if named and op.position == named[0])
            return next((Blocker(op.full_name, op.location, str(failure)) for op in ops), None)
        for value, difference in self._differences(taps, got, want):
            if difference.problem and value.producer and value in taps:
                return Blocker(value.producer.full_name, value.producer.location, difference.problem)
        return None

    def _trial(self, taps: list[Value], got: list[np.ndarray], want: list[np.ndarray], note: str) -> Trial:
        trial = Trial(self.feeds, note=note + (", within Paddle's own sensitivity to rounding" if self.shaken else ""))
        for value, difference in self._differences(taps, got, want):
            op = value.producer
            assert op is not None
            inner = f"the result of {op.full_name} ({op.location})"
            trial.add(f"output {op.attrs['name']}" if op.name == "fetch" else inner, difference)
        return trial

    def _run(self, taps: list[Value], forced: list[Value], plain: bool = False) -> tuple[list[np.ndarray], ...]:
        want = self.paddle.run(self.feeds, self.seconds, taps)
        count = len(self._outputs)
        want[count:] = map(_as_declared, want[count:], taps)
        extra = {tap_name(value, "forced"): array for value, array in zip(taps, want[count:]) if value in forced}
        return self.probe_graph(tuple(taps), tuple(forced), plain).run(self.feeds | extra, self.seconds), want

    def _differences(
        self, taps: list[Value], got: list[np.ndarray], want: list[np.ndarray]
    ) -> Iterator[tuple[Value, Difference]]:
        values = [*self._outputs, *taps]
        chance, ranks = set(self.cuts.chance()), set(self.cuts.ranks())
        known: dict[Value | None, np.ndarray] = dict(zip(values, want))
        known.update((op.results[0], self.feeds[op.attrs["name"]]) for op in self.program.inputs)
        for value, ours, theirs, slack in zip(values, got, want, self._slack(taps, want)):
            op = value.producer
            if theirs.dtype.kind == "c":
                ours = runtime.as_complex(ours)
            if value in chance and ours.shape == theirs.shape:
                continue
            if value in ranks and op and ours.shape == theirs.shape and op.operands[0] in known and ours.ndim:
                # Either order of a tie picks the same values.
                ranked = known[op.operands[0]]
                ours, theirs = (np.take_along_axis(ranked, index, op.attrs["axis"]) for index in (ours, theirs))
            difference = compare(ours, theirs, max(self._tolerance, self.tolerance))
            if difference.problem and ours.shape == theirs.shape and ours.dtype == theirs.dtype == np.float32:
                slack = max(slack, FLOAT32_NOISE if proves_little(theirs) else 0)
                if np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True):
                    difference = Difference(difference.error if self.shaken else 0.0)
            yield value, difference

    def _slack(self, taps: list[Value], want: list[np.ndarray]) -> list[float]:
        if not self.shaken:
            return [0.0] * len(want)
        rng = np.random.default_rng(0)
        feeds = {
            name: np.asarray(x * rng.normal(1, _SHAKE, x.shape), x.dtype) if x.dtype == np.float32 else x
            for name, x in self.feeds.items()
        }
        try:
            moved, again = (self.paddle.run(given, self.seconds, taps) for given in (feeds, self.feeds))
        except RunFailed:
            return [0.0] * len(want)
        # What moves with the inputs unchanged is random, and says nothing of rounding.
        return [0.0 if _moved_by(same, x) else _moved_by(other, x) for other, same, x in zip(moved, again, want)]


def _moved_by(other: np.ndarray, array: np.ndarray) -> float:
    if array.dtype != np.float32 or other.shape != array.shape or not np.isfinite([other, array]).all():
        return 0.0
    return min(4 * np.abs(other - array).max(initial=0), _MAX_SLACK * np.abs(array).max(initial=0))


def _as_declared(array: np.ndarray, value: Value) -> np.ndarray:
    """Old programs declare [1] for what is 0-D inside Paddle, and the graph follows the declaration."""
    assert isinstance(value.type, TensorType)
    return array.reshape([1] * value.type.rank) if array.size == 1 else array
