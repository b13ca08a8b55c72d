"""Measures providers, precisions and thread counts on a user's samples."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from converters import conversion
from converters.converted import ConvertedModel
from converters.errors import ConversionError
from converters.options import Feeds
from converters.runtime.instruction_sets import processor_flags
from converters.runtime.tolerance import relative_error
from converters.sources.files import PaddleSource, Source
from converters.worker.client import Worker
from converters.worker.jobs import Job
from predictor.config.analysis_config import AnalysisConfig
from predictor.engines import openvino
from predictor.engines.gpu.driver import tensorrt_version
from predictor.predictor import ONNXRuntimePredictor
from predictor.settings.plan import PRECISIONS, Plan
from predictor.timing.runner import runs_per_second
from predictor.tuning import metrics

_TURNS = 5
_FLOAT32_ERROR = 1e-3  # What another provider's rounding may add.
_CLEAR_GAIN = 0.97  # A candidate replaces the default only by more than the noise of timing.
_FLOAT_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
_RISKED = 1 / 4  # Of the disagreement allowed. The rest is for what calibration did not show.
_FEW_RECHECKS = 0.03  # More layers in float32 would cost more than they save.


@dataclass
class _Candidate:
    plan: Plan
    model: ONNXRuntimePredictor | None = None
    agreement: float = 0.0
    error: float = 1.0
    accurate: bool = False
    failure: str = ""
    milliseconds: float = float("inf")
    rechecked: float = 0.0  # The share of results that the float32 model is asked about.

    def row(self) -> dict[str, Any]:
        chosen = {
            name: getattr(self.plan, name) for name in ("provider", "precision", "threads", "workers", "conv_search")
        }
        found = {name: getattr(self, name) for name in ("agreement", "error", "accurate", "failure", "rechecked")}
        timing = {"ms": None if self.failure else self.milliseconds, "float_layers": len(self.plan.float_layers)}
        return chosen | found | timing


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

    Only float32 is tried unless `min_agreement` or `precisions` asks for more. Every other sample then calibrates, and
    the rest judge. With `throughput`, the cores are shared between workers for the most runs per second.
    """
    if precisions is None:
        precisions = ["fp32"] if min_agreement is None else PRECISIONS
    if unknown := {*precisions} - {*PRECISIONS} or (isinstance(metric, str) and {metric} - {*metrics.METRICS}):
        raise ValueError(f"Unknown: {unknown}. Precisions are {PRECISIONS}; metrics are {tuple(metrics.METRICS)}.")
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise ValueError(f"The agreement is a share from 0 to 1, such as 0.99, not {min_agreement}.")
    needed = 2 if any(name.startswith("int8") for name in precisions) else 1
    if len(samples) < needed:
        raise ValueError(f"Tuning needs at least {needed} samples: int8 is calibrated on some and judged on others.")
    judge = metrics.METRICS[metric] if isinstance(metric, str) else metric
    search = _Search(
        config, list(map(dict, samples)), needed > 1, judge, 0.99 if min_agreement is None else min_agreement
    )
    if {*precisions} - {"fp32"}:
        search.require_enough_results()
    candidates = []
    for provider, precision, conv_search in search.options({"fp32", *precisions}):
        progress(f"trying {precision} on {provider}")
        candidates += search.attempt(
            replace(search.default, provider=provider, precision=precision, conv_search=conv_search)
        )
    progress("timing")
    best = search.fastest(candidates, seconds)
    progress("sharing out the cores")
    splits = [replace(search.evaluate(plan), rechecked=best.rechecked) for plan in search.splits(best.plan, throughput)]
    best = search.fastest([replace(best), *splits], seconds)
    return replace(best.plan, measurements=[candidate.row() for candidate in (*candidates, *splits)])


class _Search:
    def __init__(
        self, config: AnalysisConfig, samples: list[Feeds], hold_out: bool, metric: metrics.Metric, minimum: float
    ) -> None:
        self._config, self._metric, self._minimum = AnalysisConfig(config), metric, minimum
        self._config.disable_fallback()
        self._config.settings.plan = None
        if not config.settings.conversion.samples:
            self._config.set_verification_samples(samples[:2])
        self._settings = self._config.resolved_settings()
        assert self._settings.source is not None
        self._calibration, self._judging = (samples[::2], samples[1::2]) if hold_out else ([], samples)
        provider = "cuda" if self._settings.gpu.enabled else "cpu"
        self.default = Plan(self._settings.source.digest(), provider, "fp32", self._settings.intra_op_threads)
        reference = self._open(self.default)
        self._want = list(map(reference.run, self._judging))
        # Neighbours lie closer in a larger collection, so a ranking must also hold among all the samples.
        self._crowd = self._calibration if metric is metrics.ranking else []
        self._want_of_crowd = list(map(reference.run, self._crowd))

    def require_enough_results(self) -> None:
        perfect = self._metric(self._want, self._want)
        if not isinstance(perfect, metrics.Share) or metrics.expected(perfect) >= self._minimum:
            return
        if self._minimum == 1:
            raise ValueError("No samples can show that every result will agree. Ask for less, such as 0.99.")
        needed = math.ceil(round(1 / (1 - self._minimum), 6)) - 2
        raise ValueError(
            f"The samples that judge hold {perfect.count} results, and to show {self._minimum:.4g} agreement takes "
            f"{needed} or more. Give more samples (half of them calibrate int8), or ask for less."
        )

    def options(self, precisions: Collection[str]) -> Iterator[tuple[str, str, str]]:
        """The default comes first."""
        offered = {"cpu": ["fp32", "int8", "int8-dynamic"]}
        if self._settings.gpu.enabled:
            offered = {name: ["fp32", "fp16"] for name in ("cuda", "tensorrt")[: 1 + any(tensorrt_version())]}
        elif not openvino.unavailable():
            offered["openvino"] = [
                "fp32",
                "int8",
                *(["bf16"] if any("bf16" in flag for flag in processor_flags()) else []),
            ]
        for provider, names in offered.items():
            for precision in (name for name in names if name in precisions):
                for conv_search in ["auto", "heuristic", "exhaustive", "default"] if provider == "cuda" else ["auto"]:
                    yield provider, precision, conv_search

    def attempt(self, plan: Plan) -> list[_Candidate]:
        """For int8 that is not accurate enough, also its forms with some of the work in float32."""
        if not plan.precision.startswith("int8"):
            return [self.evaluate(plan)]
        quantizer = self._quantizer
        if not quantizer or not quantizer.exchange(("layer_names", plan.precision)):
            return []

        def keeping(layers: list[str]) -> _Candidate:
            graph, share = quantizer.exchange(("build", plan.precision, plan.provider, layers)), 0.0
            # Among several candidates, one agrees on every judging sample by luck. The leads show its true risk.
            if self._metric is metrics.top1:
                graph, share = quantizer.exchange(("with_recheck", graph, (1 - self._minimum) * _RISKED))
            return replace(self.evaluate(replace(plan, float_layers=layers, graph=graph)), rechecked=share)

        def is_final(candidate: _Candidate) -> bool:
            return bool(candidate.failure) or (candidate.accurate and candidate.rechecked <= _FEW_RECHECKS)

        tried = [keeping([])]
        ranked = [] if is_final(tried[0]) else quantizer.exchange(("by_sensitivity", plan.precision, plan.provider))
        for count in sorted({max(1, int(share * len(ranked))) for share in _FLOAT_SHARES}):
            if is_final(tried[-1]):
                break
            tried = [tried[0], *(other for other in tried[1:] if other.accurate), keeping(ranked[:count])]
        return tried

    def evaluate(self, plan: Plan) -> _Candidate:
        try:
            model = self._open(plan)
            got, got_of_crowd = (list(map(model.run, samples)) for samples in (self._judging, self._crowd))
        except (RuntimeError, ValueError) as error:
            return _Candidate(plan, failure=str(error))
        agreement, error_size = self._metric(self._want, got), relative_error(self._want, got)
        if self._crowd:
            in_crowd = self._metric(self._want + self._want_of_crowd, got + got_of_crowd)
            agreement = min(agreement, in_crowd, key=metrics.expected)
        is_close = error_size <= _FLOAT32_ERROR
        accurate = is_close if plan.precision == "fp32" else metrics.expected(agreement) >= self._minimum
        return _Candidate(plan, model, float(agreement), error_size, accurate)

    def splits(self, plan: Plan, throughput: bool) -> list[Plan]:
        cores = plan.threads
        counts = [count for count in range(1, cores) if cores % count == 0]
        return [replace(plan, threads=count, workers=cores // count if throughput else 1) for count in counts]

    def fastest(self, candidates: list[_Candidate], seconds: float) -> _Candidate:
        """Timed in alternating turns. The first is the one to beat."""
        working = [(candidate, candidate.model) for candidate in candidates if candidate.model]
        turns: list[list[float]] = [[] for _ in working]
        is_uneven = any(candidate.rechecked for candidate in candidates)  # A few samples would not show the mean time.
        for turn in range(_TURNS):
            samples = (self._judging[turn::_TURNS][:32] if is_uneven else []) or self._judging[:8]
            for (candidate, model), rates in zip(working, turns):
                time.sleep(0.01)  # The last one's threads stop spinning.
                workers = [model.clone() for _ in range(candidate.plan.workers)]
                rates.append(runs_per_second(workers, samples, seconds / _TURNS))
        for (candidate, _), rates in zip(working, turns):
            candidate.milliseconds = 1000 / statistics.median(rates)
        best = min((candidate for candidate in candidates if candidate.accurate), key=lambda c: c.milliseconds)
        return best if best.milliseconds < _CLEAR_GAIN * candidates[0].milliseconds else candidates[0]

    def _open(self, plan: Plan) -> ONNXRuntimePredictor:
        config = AnalysisConfig(self._config)
        config.set_tuning_plan(plan)
        return ONNXRuntimePredictor(config)

    @functools.cached_property
    def _quantizer(self) -> Worker | None:
        """A worker that holds the calibrated model, as a `converters.precision.quantizer.Quantizer`."""
        model: Source | ConvertedModel | None = self._settings.source
        options = self._settings.conversion_options()
        if isinstance(model, PaddleSource):
            model = conversion.convert(model, options)
            if not model.report:
                raise ConversionError(str(model.report), model.report)
        worker = Worker(options.interpreter)
        args = (model, self._calibration, options.ort_libraries, self._settings.intra_op_threads)
        return worker if worker.exchange((Job.QUANTIZE, args), verbose=options.verbose) else None
