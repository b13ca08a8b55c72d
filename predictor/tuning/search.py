"""Measures providers, precisions and thread counts on a user's samples."""

from __future__ import annotations

import bisect
import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from converters import conversion
from converters.converted import ConvertedModel
from converters.options import CPU_PRECISIONS, SWITCHABLE, Feeds
from converters.runtime.tolerance import relative_error
from converters.sources.files import PaddleSource
from converters.worker.jobs import reporting_progress
from predictor.config.analysis_config import AnalysisConfig
from predictor.engines.gpu.driver import tensorrt_version
from predictor.predictor import ONNXRuntimePredictor
from predictor.settings.plan import PRECISIONS, Plan
from predictor.timing.busy import warning_if_busy
from predictor.timing.runner import runs_per_second
from predictor.tuning import metrics
from predictor.tuning.layers import SwitchableModel

_TURNS = 5
_FLOAT32_ERROR = 1e-3  # What another provider's rounding may add.
_CLEAR_GAIN = 0.97  # A candidate replaces the default only by more than the noise of timing.
_RISKED = 1 / 2  # Of the disagreement allowed. Among many mixes, one would agree on these samples by luck.
_SENSITIVITY_SAMPLES = 6
_PROGRESS_SECONDS = 2

T = TypeVar("T")


@dataclass
class _Candidate:
    plan: Plan
    model: ONNXRuntimePredictor | None = None
    agreement: float = 0.0
    error: float = 1.0
    failure: str = ""  # Why it does not run.
    shortfall: str = ""  # Why it is not accurate enough.
    milliseconds: float | None = None

    @property
    def accurate(self) -> bool:
        return not self.failure and not self.shortfall

    def row(self) -> dict[str, Any]:
        chosen = {
            name: getattr(self.plan, name) for name in ("provider", "precision", "threads", "workers", "conv_search")
        }
        found = {name: getattr(self, name) for name in ("agreement", "error", "accurate", "failure", "shortfall")}
        layers = {name: len(getattr(self.plan, name)) for name in ("float_layers", "int8_layers")}
        return chosen | found | layers | {"ms": self.milliseconds}


def tune(
    config: AnalysisConfig,
    samples: Sequence[Mapping[str, Any]],
    *,
    min_agreement: float | None = None,
    metric: str | metrics.Metric = "close",
    precisions: Collection[str] | None = None,
    throughput: bool = False,
    seconds: float = 1.0,
    progress: Callable[[str], None] = lambda _: None,
) -> Plan:
    """The fastest plan whose results agree with the float32 model's by `metric`.

    Only float32 is tried unless `min_agreement` or `precisions` asks for more. With `throughput`, the cores are shared
    between workers for the most runs per second.
    """
    if precisions is None:
        precisions = ["fp32"] if min_agreement is None else PRECISIONS
    if unknown := {*precisions} - {*PRECISIONS} or (isinstance(metric, str) and {metric} - {*metrics.METRICS}):
        raise ValueError(f"Unknown: {unknown}. Precisions are {PRECISIONS}; metrics are {tuple(metrics.METRICS)}.")
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise ValueError(f"The agreement is a share from 0 to 1, such as 0.99, not {min_agreement}.")
    if not samples:
        raise ValueError("Tuning needs at least one sample.")
    judge = metrics.METRICS[metric] if isinstance(metric, str) else metric
    with reporting_progress(progress):
        search = _Search(
            config, list(map(dict, samples)), judge, 0.99 if min_agreement is None else min_agreement, progress
        )
        if {*precisions} - {"fp32"}:
            search.require_enough_results()
        candidates = [candidate for plan in search.options({"fp32", *precisions}) for candidate in search.attempt(plan)]
        with warning_if_busy(search.default.threads):
            best = search.fastest(candidates, seconds)
            progress("sharing out the cores")
            splits = [
                replace(best, plan=plan, model=search.open(plan)) for plan in search.splits(best.plan, throughput)
            ]
            best = search.fastest([replace(best), *splits], seconds)
    return replace(best.plan, measurements=[candidate.row() for candidate in (*candidates, *splits)])


class _Search:
    def __init__(
        self,
        config: AnalysisConfig,
        samples: list[Feeds],
        metric: metrics.Metric,
        minimum: float,
        progress: Callable[[str], None],
    ) -> None:
        self._config, self._samples, self._metric, self._minimum = AnalysisConfig(config), samples, metric, minimum
        self._progress = progress
        self._config.disable_fallback()
        self._config.settings.plan = None
        if not config.settings.conversion.samples:
            self._config.set_verification_samples(samples[:2])
        self._settings = self._config.resolved_settings()
        assert self._settings.source is not None
        provider = "cuda" if self._settings.gpu.enabled else "cpu"
        self.default = Plan(self._settings.source.digest(), provider, "fp32", self._settings.intra_op_threads)
        model = self.open(self.default)
        self._want = list(map(model.run, self._counted("running sample", samples)))
        loose = [spec for spec in model.inputs if spec.loose_axes]
        if not all(spec.is_as_declared(np.shape(sample[spec.name])) for spec in loose for sample in samples):
            self._config.settings.conversion.free_sizes = self._settings.conversion.free_sizes = True

    def require_enough_results(self) -> None:
        perfect = self._metric(self._want, self._want)
        if not isinstance(perfect, metrics.Share) or metrics.expected(perfect) >= self._minimum:
            return
        if self._minimum == 1:
            raise ValueError("No samples can show that every result will agree. Ask for less, such as 0.99.")
        needed = math.ceil(round(1 / (1 - self._minimum), 6)) - 2
        raise ValueError(
            f"The samples hold {perfect.count} results, and to show {self._minimum:.4g} agreement takes "
            f"{needed} or more. Give more samples, or ask for less."
        )

    def options(self, precisions: Collection[str]) -> Iterator[Plan]:
        """The default comes first."""
        offered: dict[str, Sequence[str]] = {"cpu": CPU_PRECISIONS}
        if self._settings.gpu.enabled:
            offered = {name: ["fp32", "fp16"] for name in ("cuda", "tensorrt")[: 1 + any(tensorrt_version())]}
        for provider, names in offered.items():
            for precision in (name for name in names if name in precisions):
                for conv_search in ["auto", "heuristic", "exhaustive", "default"] if provider == "cuda" else ["auto"]:
                    yield replace(self.default, provider=provider, precision=precision, conv_search=conv_search)

    def attempt(self, plan: Plan) -> list[_Candidate]:
        self._progress(f"trying {plan.precision} on {plan.provider}")
        if plan.precision not in CPU_PRECISIONS[1:]:
            return [self._evaluate(plan)]
        if reason := self._why_no_layer_takes(plan.precision):
            return [_Candidate(plan, failure=reason)]
        if plan.precision == "int8":
            return self._mixed(plan)
        whole = self._evaluate(plan)
        return [whole, *self._mixed(plan)[1:]] if whole.shortfall else [whole]

    def _mixed(self, plan: Plan) -> list[_Candidate]:
        """With every step that saves time and, if that is too rough, with as many as are safe."""
        assert self._switchable.kernels is not None
        config = AnalysisConfig(self._config)
        config.settings.converted = self._switchable
        model = SwitchableModel(ONNXRuntimePredictor(config), self._switchable.kernels)
        lowest = self._switchable.kernels.lowest
        few = self._samples[:: math.ceil(len(self._samples) / _SENSITIVITY_SAMPLES)]
        steps = model.steps(few, plan.precision, functools.partial(self._counted, "measuring layer"))

        def taking(count: int) -> Plan:
            chosen = dict.fromkeys(lowest, "fp32") | dict(steps[:count])
            floats, bytes_ = (sorted(label for label in chosen if chosen[label] == name) for name in ("fp32", "int8"))
            return replace(plan, float_layers=floats, int8_layers=bytes_)

        @functools.cache
        def judged(count: int) -> tuple[_Candidate, float]:
            self._progress(f"judging {count} of {len(steps)} steps down in precision")
            got = [model.run(feeds, steps[:count]) for feeds in self._counted("running sample", self._samples)]
            return self._judged(_Candidate(taking(count)), got), metrics.risk(self._metric, self._want, got)

        def is_risky(count: int) -> bool:
            candidate, risk = judged(count)
            return not candidate.accurate or risk > (1 - self._minimum) * _RISKED

        if not is_risky(len(steps)):
            return [self._evaluate(taking(len(steps)))]
        whole, _ = judged(len(steps))
        whole.shortfall = whole.shortfall or "it is too near the limit to hold on new samples"
        safe = bisect.bisect_left(range(1, len(steps)), True, key=is_risky)
        has_gained = plan.precision in dict(steps[:safe]).values()
        return [whole, self._evaluate(taking(safe))] if has_gained else [whole]

    def _evaluate(self, plan: Plan) -> _Candidate:
        try:
            model = self.open(plan)
            got = list(map(model.run, self._counted("running sample", self._samples)))
        except (RuntimeError, ValueError) as error:
            return _Candidate(plan, failure=str(error))
        return self._judged(_Candidate(plan, model), got)

    def _judged(self, candidate: _Candidate, got: metrics.Results) -> _Candidate:
        agreement, error = self._metric(self._want, got), relative_error(self._want, got)
        shortfall = ""
        if candidate.plan.precision == "fp32":
            shortfall = f"its error of {error:.1e} is too large for float32" if error > _FLOAT32_ERROR else ""
        elif not (expected := metrics.expected(agreement)) >= self._minimum:
            shortfall = f"it would agree on about {expected:.2%} of new samples, not on {self._minimum:.2%}"
        return replace(candidate, agreement=float(agreement), error=error, shortfall=shortfall)

    def splits(self, plan: Plan, throughput: bool) -> list[Plan]:
        cores = plan.threads
        counts = [count for count in range(1, cores) if cores % count == 0]
        return [replace(plan, threads=count, workers=cores // count if throughput else 1) for count in counts]

    def fastest(self, candidates: list[_Candidate], seconds: float) -> _Candidate:
        """Timed in alternating turns. The first is the one to beat."""
        working = [(candidate, candidate.model) for candidate in candidates if candidate.model]
        turns: list[list[float]] = [[] for _ in working]
        for turn in range(_TURNS):
            self._progress(f"timing, turn {turn + 1} of {_TURNS}")
            for (candidate, model), rates in zip(working, turns):
                time.sleep(0.01)  # The last one's threads stop spinning.
                workers = [model.clone() for _ in range(candidate.plan.workers)]
                rates.append(runs_per_second(workers, self._samples[:8], seconds / _TURNS))
        for (candidate, _), rates in zip(working, turns):
            candidate.milliseconds = 1000 / statistics.median(rates)

        def time_of(candidate: _Candidate) -> float:
            return candidate.milliseconds if candidate.accurate and candidate.milliseconds else math.inf

        best = min(candidates, key=time_of)
        return best if time_of(best) < _CLEAR_GAIN * time_of(candidates[0]) else candidates[0]

    def open(self, plan: Plan) -> ONNXRuntimePredictor:
        config = AnalysisConfig(self._config)
        config.set_tuning_plan(plan)
        return ONNXRuntimePredictor(config)

    def _counted(self, what: str, items: Sequence[T]) -> Iterator[T]:
        last = time.monotonic()
        for index, item in enumerate(items, 1):
            if time.monotonic() > last + _PROGRESS_SECONDS:
                self._progress(f"{what} {index} of {len(items)}")
                last = time.monotonic()
            yield item

    def _why_no_layer_takes(self, precision: str) -> str:
        if self._settings.target is None:
            return "it needs our kernels, which this processor or these settings do not have"
        model = self._switchable
        if not model.kernels:
            return f"the model runs without our kernels: {model.report.rewrite_failure or 'no layer suits them'}"
        if not {*model.kernels.lowest.values()} & {*CPU_PRECISIONS[CPU_PRECISIONS.index(precision) :]}:
            return f"no layer is faster in {precision} on {model.kernels.instruction_set}"
        return ""

    @functools.cached_property
    def _switchable(self) -> ConvertedModel:
        settings = replace(self._settings, cpu_precisions=SWITCHABLE)
        source, options, target = settings.source, settings.conversion_options(), settings.target
        assert source is not None
        assert target is not None
        if isinstance(source, PaddleSource):
            return conversion.convert(source, options, target)
        return conversion.specialise_onnx(source, options, target)
