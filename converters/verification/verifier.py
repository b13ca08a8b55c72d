"""Runs the final graph beside native Paddle and decides whether they give the same answer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from converters.options import Feeds
from converters.program import Program, TensorType
from converters.report import Verification
from converters.verification.comparison import Comparison, ProbeGraph, Trial
from converters.verification.cuts import Cuts, is_jumpy
from converters.verification.engines import OrtRunner, Reference, RunFailed
from converters.verification.probes import probe_series
from converters.verification.roles import describe_inputs

_PROBE_SECONDS = 60
_LOOP_SECONDS = 10  # A made-up input can keep a loop from ever ending.
_MAX_PADDLE_RUNS = 6  # For each series of probes.


class Verifier:
    def __init__(
        self, program: Program, paddle: Reference, ours: OrtRunner, probe_graph: ProbeGraph, tolerance: float
    ) -> None:
        self._tolerance = tolerance
        self._program, self._paddle, self._ours = program, paddle, ours
        self._probe_graph = functools.cache(probe_graph)
        self._cuts = Cuts(program)
        self._jumps_in_loops = any(op.blocks and is_jumpy(op) for op in program.body.ops)
        self._seconds = _LOOP_SECONDS if any(op.name == "while" for op in program.body.walk()) else _PROBE_SECONDS

    def verify(self, samples: Sequence[Feeds], large_probe: bool) -> Verification:
        if samples:
            self._seconds = 0
            found = [self._try_sample(sample) for sample in samples]
        else:
            found = [self._try_series(series) for series in probe_series(describe_inputs(self._program), large_probe)]
        trials = [trial for trial in found if isinstance(trial, Trial)]
        result = Verification(compared=list(map(str, trials)), max_error=max((t.error for t in trials), default=0.0))
        origin = "your samples" if samples else "generated inputs"
        if failed := next((trial for trial in trials if trial.problem), None):
            result.status, result.detail = "mismatch", f"on {origin}, {failed.problem}"
            result.diverges_at = self._comparison(failed.feeds, shaken=False).first_divergence()
        elif (samples and len(trials) == len(samples)) or (not samples and any(not trial.vacuous for trial in trials)):
            result.status, result.detail = "verified", f"agrees with Paddle on {origin}"
        elif not trials and (reason := self._paddle.load_error()):
            result.status, result.detail = (
                "skipped",
                f"Paddle cannot load the model, so there is no reference: {reason}",
            )
        else:
            reason = next((item for item in found if isinstance(item, str)), "every output was empty or not finite")
            result.status, result.detail = "unverified", f"{origin} did not suit the model: {reason}"
        return result

    def _try_sample(self, feeds: Feeds) -> Trial | str:
        """A trial, or why there could be none."""
        try:
            want = self._paddle.run(feeds, self._seconds)
        except RunFailed as failure:
            return f"Paddle failed: {failure}"
        try:
            return self._judge(feeds, self._ours.run(feeds, self._seconds), want)
        except RunFailed as failure:
            declared = [op.results[0].type for op in self._program.outputs]
            if any(isinstance(kind, TensorType) and array.ndim > kind.rank for kind, array in zip(declared, want)):
                return "they break an assumption of the export, such as that a squeezed axis has size 1"
            return Trial(feeds, 1.0, f"ONNX Runtime fails where Paddle does not: {failure}")

    def _try_series(self, series: Iterator[Feeds]) -> Trial | str:
        """The first guess that both engines accept and that proves something."""
        rejected: list[Feeds] = []
        outcomes: list[Trial | str] = []
        for feeds in series:
            try:
                got = self._ours.run(feeds, self._seconds)  # First, because it is much the quicker to refuse.
            except RunFailed as failure:
                rejected.append(feeds)
                if "SIGALRM" in str(failure):
                    return "it did not finish"
                continue
            try:
                outcomes.append(trial := self._judge(feeds, got, self._paddle.run(feeds, self._seconds)))
                # Nothing can be forced inside a loop, so a near-tie there shows only by not recurring.
                doubtful = trial.problem and self._jumps_in_loops and len(outcomes) == 1
                if not trial.vacuous and not doubtful:
                    return trial
            except RunFailed as failure:
                outcomes.append(f"Paddle failed: {failure}")
            if len(outcomes) >= _MAX_PADDLE_RUNS or sum(isinstance(item, Trial) for item in outcomes) >= 2:
                break
        # Only when we accept no guess at all does it matter whether Paddle does.
        late = map(self._try_sample, () if outcomes else rejected[:_MAX_PADDLE_RUNS])
        best: Trial | str = "no guess fits"
        for best in itertools.chain(outcomes, late):
            if isinstance(best, Trial):
                break
        return best

    def _judge(self, feeds: Feeds, got: list[np.ndarray], want: list[np.ndarray]) -> Trial:
        trial = self._comparison(feeds, shaken=False).judge(got, want)
        if trial.problem and any(array.dtype == np.float32 for array in feeds.values()):
            lenient = self._comparison(feeds, shaken=True).judge(got, want)
            return trial if lenient.problem else lenient
        return trial

    def _comparison(self, feeds: Feeds, shaken: bool) -> Comparison:
        return Comparison(
            self._program, self._cuts, self._paddle, self._probe_graph, feeds, self._seconds, self._tolerance, shaken
        )
