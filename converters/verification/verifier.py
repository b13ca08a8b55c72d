"""Runs the final graph beside native Paddle and decides whether they give the same answer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from converters.options import Feeds
from converters.paddle_model.program import TensorType
from converters.report import Verification
from converters.samples import probes
from converters.samples.inputs import RecordedProbes
from converters.verification.comparison import Comparison, Trial
from converters.verification.engines import Engines
from converters.verification.inner_values import is_discontinuous
from converters.verification.ort_runner import CheckFailed, RunFailed
from converters.verification.roles import describe_inputs
from converters.verification.windows import least_length

_PROBE_SECONDS = 60
_LOOP_SECONDS = 10  # A made-up input can keep a loop from ever ending.
_MAX_PADDLE_RUNS = 6  # For each series of probes.

Outcome = Trial | str  # A trial, or why there could be none.


class Verifier:
    def __init__(self, engines: Engines) -> None:
        self._engines, self._program = engines, engines.program
        self._inputs = describe_inputs(self._program)
        self.probes = RecordedProbes(self._inputs, [])
        self._has_ties_in_blocks = any(op.blocks and is_discontinuous(op) for op in self._program.body.ops)
        self._seconds = _LOOP_SECONDS if any(op.name == "while" for op in self._program.body.walk()) else _PROBE_SECONDS

    def verify(self, samples: Sequence[Feeds]) -> Verification:
        if samples:
            self._seconds = 0
        found = list(map(self._try, samples)) if samples else self._try_probes()
        trials = [trial for trial in found if isinstance(trial, Trial)]
        reasons = [reason for reason in found if isinstance(reason, str)]
        result = Verification(compared=list(map(str, trials)), max_error=max((t.error for t in trials), default=0.0))
        shapes = (tuple(trial.feeds[item.name].shape for item in self._inputs) for trial in trials)
        self.probes.shapes[:] = list(dict.fromkeys(shapes))[:2]
        origin = "your samples" if samples else "generated inputs"
        if failed := next((trial for trial in trials if trial.problem), None):
            result.status, result.detail = "mismatch", f"on {origin}, {failed.problem}"
            result.diverges_at = failed.first_divergence()
        elif not trials and (error := self._engines.paddle.load_error()):
            result.status, result.detail = "skipped", f"Paddle cannot load the model, so there is no reference: {error}"
        elif trials and self._is_only_noise():
            result.status, result.detail = "skipped", "it only draws random numbers, so just their shapes were compared"
        elif any(trial.is_conclusive for trial in trials) and not (samples and reasons):
            result.status, result.detail = "verified", f"agrees with Paddle on {origin}"
        else:
            reason = reasons[0] if reasons else "they were too small, or every output was empty or not finite"
            result.status, result.detail = "unverified", f"{origin} did not suit the model: {reason}"
        return result

    def _is_only_noise(self) -> bool:
        values = self._engines.values
        if values.sampling_blocks or not values.random.issuperset(values.before_random()):
            return False
        return all(op.operands[0] in values.random for op in self._program.outputs)

    def _try_probes(self) -> list[Outcome]:
        found = list(map(self._try_series, probes.series(self._inputs, least_length(self._program))))
        if agreed := [trial for trial in found if isinstance(trial, Trial) and not trial.problem]:
            for feeds in probes.with_unusual_integers(self._inputs, agreed[-1].feeds):
                if isinstance(trial := self._try(feeds), Trial) and trial.is_conclusive:
                    trial.note += ", with large or negative integers"
                    found.append(trial)
        for trial in found:
            if isinstance(trial, Trial) and probes.has_a_length_of_one(self._inputs, trial.feeds):
                trial.is_conclusive = False  # Masks, positions and strides did nothing.
        return found

    def _try_series(self, series: Iterator[Feeds]) -> Outcome:
        """The first guess that both engines accept and that proves something."""
        rejected: list[Feeds] = []
        outcomes: list[Outcome] = []
        for feeds in series:
            try:
                got = self._engines.ours.run(feeds, self._seconds)  # First, because it is much the quicker to refuse.
            except RunFailed as failure:
                rejected.append(feeds)
                if failure.is_timeout:
                    return "it did not finish"
                continue
            outcomes.append(outcome := self._try(feeds, got))
            if isinstance(outcome, Trial) and outcome.is_conclusive:
                # No value can be replaced inside a loop, so a near-tie there shows only by not recurring.
                may_be_a_tie = outcome.problem and self._has_ties_in_blocks and len(outcomes) == 1
                if not may_be_a_tie:
                    return outcome
            if len(outcomes) >= _MAX_PADDLE_RUNS or sum(isinstance(item, Trial) for item in outcomes) >= 2:
                break
        # Only when we accept no guess at all does it matter whether Paddle does.
        late = map(self._try, () if outcomes else rejected[:_MAX_PADDLE_RUNS])
        best: Outcome = "no guess fits"
        for best in itertools.chain(outcomes, late):
            if isinstance(best, Trial):
                break
        return best

    def _try(self, feeds: Feeds, got: list[np.ndarray] | None = None) -> Outcome:
        comparison = Comparison(self._engines, feeds, self._seconds)
        try:
            want = self._engines.paddle.run(feeds, self._seconds)
        except RunFailed as failure:
            return f"Paddle failed: {failure}"
        try:
            got = self._engines.ours.run(feeds, self._seconds) if got is None else got
        except RunFailed as failure:
            problem = f"ONNX Runtime fails where Paddle does not: {failure}"
            return self._excuse(failure, want) or Trial(
                feeds, 1.0, problem, first_divergence=comparison.first_divergence
            )
        try:
            return comparison.judge(got, want)
        except RunFailed as failure:
            return f"its outputs cannot tell, and the look inside failed: {failure}"

    def _excuse(self, failure: RunFailed, want: list[np.ndarray]) -> str:
        """Why it is no fault of our graph that it refuses inputs for which Paddle gives `want`."""
        if isinstance(failure, CheckFailed):
            return str(failure)
        if not any(np.isfinite(array).any() for array in want):
            return "Paddle's outputs are empty or not finite"
        declared = [op.results[0].type for op in self._program.outputs]
        if any(isinstance(kind, TensorType) and array.ndim > kind.rank for kind, array in zip(declared, want)):
            return "they break an assumption of the export, such as that a squeezed axis has size 1"
        return ""
