"""Runs the final graph beside native Paddle and decides whether they give the same answer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters.converted import ConvertedModel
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
from converters.verification.search import Refusal, Search
from converters.verification.windows import least_length

_MAX_PADDLE_RUNS = 6  # For each series of probes.
# Each run of a model with this many bytes of weights takes seconds, so fewer are spent on guesses that it refuses.
_COSTLY_BYTES = 2**25
_COSTLY_FAILED_RUNS = 4  # In looking for a batch of several, which the model may not take at all.

Outcome = Trial | str  # A trial, or why there could be none.


@dataclass
class _Series:
    """Guesses that our graph has taken, each with Paddle at work on it, and those that it has refused."""

    accepted: Iterator[tuple[Comparison, list[np.ndarray]]]
    refusals: list[Refusal]


class Verifier:
    def __init__(self, engines: Engines, converted: ConvertedModel) -> None:
        self._engines, self._program = engines, engines.program
        self._inputs = describe_inputs(self._program)
        self._search = Search(converted, engines.ours, self._inputs)
        self._is_costly = len(converted.weights) > _COSTLY_BYTES
        self.probes = RecordedProbes(self._inputs, [])
        self._has_ties_in_blocks = any(op.blocks and is_discontinuous(op) for op in self._program.body.ops)

    def verify(self, samples: Sequence[Feeds]) -> Verification:
        found = list(map(self._try, samples)) if samples else self._try_probes()
        trials = [trial for trial in found if isinstance(trial, Trial)]
        reasons = [reason for reason in found if isinstance(reason, str)]
        result = Verification(compared=list(map(str, trials)), max_error=max((t.error for t in trials), default=0.0))
        shapes = (probes.shapes_of(self._inputs, trial.feeds) for trial in trials)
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
        single, batched = probes.series(self._inputs, least_length(self._program), self._search.fit)
        longer = self._begin(batched, _COSTLY_FAILED_RUNS if self._is_costly else None)  # Paddle runs it meanwhile.
        found = [self._try_series(self._begin(single)), self._try_series(longer)]
        if agreed := [trial for trial in found if isinstance(trial, Trial) and not trial.problem]:
            for feeds in probes.with_unusual_integers(self._inputs, agreed[-1].feeds):
                if isinstance(trial := self._try(feeds), Trial) and trial.is_conclusive:
                    trial.note += ", with large or negative integers"
                    found.append(trial)
        for trial in found:
            if isinstance(trial, Trial) and probes.has_a_length_of_one(self._inputs, trial.feeds):
                trial.is_conclusive = False  # Masks, positions and strides did nothing.
        return found

    def _begin(self, guesses: Iterator[Feeds], most_failed_runs: int | None = None) -> _Series:
        refusals: list[Refusal] = []
        accepted = self._accepted(guesses, refusals, most_failed_runs)
        return _Series(itertools.chain(list(itertools.islice(accepted, 1)), accepted), refusals)

    def _accepted(
        self, guesses: Iterator[Feeds], refusals: list[Refusal], most_failed_runs: int | None
    ) -> Iterator[tuple[Comparison, list[np.ndarray]]]:
        """Ours runs first, being much the quicker to refuse. But a large first guess has the model's own sizes."""
        first = next(guesses)
        early = Comparison(self._engines, first) if probes.is_large(first) else None
        for feeds, got in self._search.accepted(itertools.chain([first], guesses), refusals, most_failed_runs):
            if early and feeds is not first:
                early.paddle.cancel()
            yield early if early and feeds is first else Comparison(self._engines, feeds), got
        if early:
            early.paddle.cancel()

    def _try_series(self, series: _Series) -> Outcome:
        """The first guess that both engines accept and that proves something."""
        outcomes: list[Outcome] = []
        for comparison, got in series.accepted:
            outcomes.append(outcome := self._judge(comparison, got))
            if len(outcomes) == 1 and self._stands_in_for_guesses(comparison.feeds):
                opinion = self._second_opinion(series.refusals)
                if isinstance(opinion, Trial) and opinion.problem:
                    return opinion
            if isinstance(outcome, Trial) and outcome.is_conclusive:
                # No value can be replaced inside a loop, so a near-tie there shows only by not recurring.
                may_be_a_tie = outcome.problem and self._has_ties_in_blocks and len(outcomes) == 1
                if not may_be_a_tie:
                    return outcome
            if len(outcomes) >= _MAX_PADDLE_RUNS or sum(isinstance(item, Trial) for item in outcomes) >= 2:
                break
        if not outcomes:
            return self._second_opinion(series.refusals)
        return next((item for item in outcomes if isinstance(item, Trial)), outcomes[-1])

    def _stands_in_for_guesses(self, feeds: Feeds) -> bool:
        """Sizes that were fitted to our graph would hide its refusing others. But no guess can suit a decoder."""
        is_decoder = any(item.kind == "cache" for item in self._inputs)
        return not is_decoder and probes.shapes_of(self._inputs, feeds) in self._search.fitted

    def _second_opinion(self, refusals: list[Refusal]) -> Outcome:
        """Only when we accept no guess at all does it matter whether Paddle does."""
        doubtful = [item for item in refusals if not isinstance(item.failure, CheckFailed)]
        if self._is_costly:
            causes = [item.cause for item in doubtful]
            doubtful = [doubtful[causes.index(cause)] for cause in dict.fromkeys(causes)]
        outcome: Outcome = str(refusals[-1].failure) if refusals else "no guess fits"
        for refusal in doubtful[:_MAX_PADDLE_RUNS]:
            if isinstance(outcome := self._try(refusal.feeds), Trial):
                break
        return outcome

    def _try(self, feeds: Feeds) -> Outcome:
        try:
            got = self._engines.ours.run(feeds)
        except CheckFailed as failure:
            return str(failure)
        except RunFailed as failure:
            return self._judge_failure(feeds, failure)
        return self._judge(Comparison(self._engines, feeds), got)

    def _judge(self, comparison: Comparison, got: list[np.ndarray]) -> Outcome:
        try:
            want = comparison.paddle.outputs()
        except RunFailed as failure:
            return f"Paddle failed: {failure}"
        try:
            return comparison.judge(got, want)
        except RunFailed as failure:
            return f"its outputs cannot tell, and the look inside failed: {failure}"

    def _judge_failure(self, feeds: Feeds, failure: RunFailed) -> Outcome:
        try:
            want = self._engines.paddle.run(feeds)
        except RunFailed as paddles:
            return f"Paddle failed: {paddles}"
        problem = f"ONNX Runtime fails where Paddle does not: {failure}"
        return self._excuse(want) or Trial(
            feeds, 1.0, problem, first_divergence=lambda: Comparison(self._engines, feeds).first_divergence()
        )

    def _excuse(self, want: list[np.ndarray]) -> str:
        """Why it is no fault of our graph that it refuses inputs for which Paddle gives `want`."""
        if not any(np.isfinite(array).any() for array in want):
            return "Paddle's outputs are empty or not finite"
        declared = [op.results[0].type for op in self._program.outputs]
        if any(isinstance(kind, TensorType) and array.ndim > kind.rank for kind, array in zip(declared, want)):
            return "they break an assumption of the export, such as that a squeezed axis has size 1"
        return ""
