"""The entry point: takes a model through the two stages, each answered by the cache or by the worker."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace

from converters.cache import store
from converters.cache.keys import cache_key, pickled_lowerings
from converters.converted import ConvertedModel
from converters.errors import ChildDiedError, ModelError
from converters.options import ConversionOptions, Feeds, Target
from converters.report import ConversionReport
from converters.sources.files import OnnxSource, PaddleSource, Source
from converters.worker.jobs import Job, run_job

_SPECIALISING_PACKAGES = ("filelock", "platformdirs", "psutil")
_GRAPH_PACKAGES, _KERNEL_PACKAGES = ("onnx", "onnx_ir"), ("llvmlite", "elftools")


def convert(source: PaddleSource, options: ConversionOptions, target: Target | None = None) -> ConvertedModel:
    """The graph for `target`, or else the portable one.

    Raises ModelError for damaged files. A sound model that does not convert gives a falsy report.
    """
    entries = _Entries(source, options)
    if target and (specialised := entries.load(target)):
        return specialised
    portable = entries.load(None) or entries.build(None, lambda: _convert(source, options))
    if not target or not _is_for_specialising(portable.report, options, target):
        return portable
    if portable.report.verification.status == "unverified":  # Its first run replaces it.
        return replace(_specialise(portable, replace(options, verify=False), target), source_digest=entries.digest)
    return entries.build(target, lambda: _specialise(portable, options, target))


def specialise_onnx(source: OnnxSource, options: ConversionOptions, target: Target) -> ConvertedModel:
    """If the model must run as it is, the graph is empty, and the report's `rewrite_failure` may say why."""
    if not options.rewrite:
        return ConvertedModel(ConversionReport())
    if lacking := _for_want_of(_SPECIALISING_PACKAGES):
        return lacking
    entries = _Entries(source, options)
    if specialised := entries.load(target):
        return specialised
    in_worker = _GRAPH_PACKAGES + (_KERNEL_PACKAGES if target.instruction_set else ())
    if not options.interpreter and (lacking := _for_want_of(in_worker)):
        return lacking
    return entries.build(target, lambda: _specialise(source, options, target))


def _for_want_of(packages: Sequence[str]) -> ConvertedModel | None:
    absent = [name for name in packages if not importlib.util.find_spec(name)]
    return ConvertedModel(ConversionReport(rewrite_failure=f"they need {', '.join(absent)}")) if absent else None


def settle(
    source: PaddleSource,
    options: ConversionOptions,
    target: Target | None,
    report: ConversionReport,
    feeds: Feeds,
    is_cached: bool,
) -> ConvertedModel:
    """Converts again what `report` calls `unverified`, on real inputs. The verdict is for the graph returned."""
    entries = _Entries(source, options, is_cached)
    # Passing now would not undo the rewrites' failure on a probe.
    options = replace(options, samples=[feeds], rewrite=options.rewrite and not report.rewrite_failure)
    portable = _convert(source, options)
    if report.rewrite_failure:
        portable.report.drop_rewrites(report.rewrite_failure)
    is_settled = portable.report.verification.status in ("verified", "mismatch")
    if is_settled:
        portable = entries.keep(None, portable)
    if not target or not _is_for_specialising(portable.report, options, target):
        return portable
    specialised = _specialise(portable, options, target)
    return entries.keep(target, specialised) if is_settled else specialised


class _Entries:
    """One model's entries in the cache: the portable graph under the target None, and a graph for each target."""

    def __init__(self, source: Source, options: ConversionOptions, is_cached: bool | None = None) -> None:
        self._source, self._options = source, options
        if is_cached is None:
            is_cached = options.use_cache and not source.in_memory
        try:
            self.digest = source.content_digest() if is_cached else ""
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def load(self, target: Target | None) -> ConvertedModel | None:
        model = store.load(self._key(target)) if self.digest else None
        return model and replace(model, source_digest=self.digest)

    def build(self, target: Target | None, make: Callable[[], ConvertedModel]) -> ConvertedModel:
        if not self.digest:
            return make()
        with store.building(self._key(target), self._options.time_limit):
            return self.load(target) or self.keep(target, make())

    def keep(self, target: Target | None, model: ConvertedModel) -> ConvertedModel:
        model = replace(model, source_digest=self.digest)
        if not self.digest or not model.is_repeatable:
            return model
        if self._source.content_digest() != self.digest:  # The files changed meanwhile.
            return model
        store.store(self._key(target), model, self._source.name, str(target or "portable"))
        loaded = self.load(target)  # As loaded, its weights need no second copy.
        # If there was no room, or another process came between, the entry is some other graph.
        return loaded if loaded and loaded.report == model.report else model

    def _key(self, target: Target | None) -> str:
        return cache_key(self.digest, self._options, target)


def _is_for_specialising(report: ConversionReport, options: ConversionOptions, target: Target) -> bool:
    if not report:
        return False
    if target.half:  # It changes the answer and the inputs' types, so it is not ours to leave out.
        return True
    return options.rewrite and not report.rewrite_failure and report.verification.status != "unverified"


def _convert(source: PaddleSource, options: ConversionOptions) -> ConvertedModel:
    lowerings = pickled_lowerings(options) if options.lowerings else b""
    try:
        model = run_job(Job.CONVERT, options, source, replace(options, lowerings={}), lowerings)
    except ChildDiedError as error:
        model = ConvertedModel(ConversionReport(failure=str(error)))
    return replace(model, is_repeatable=not model.report.failure)


def _specialise(portable: ConvertedModel | OnnxSource, options: ConversionOptions, target: Target) -> ConvertedModel:
    plain = portable if isinstance(portable, ConvertedModel) else ConvertedModel(ConversionReport())
    is_repeatable = True
    try:
        result = run_job(Job.SPECIALISE, options, portable, replace(options, lowerings={}), target)
    except (RuntimeError, OSError) as error:  # A crash, a time limit, or no room for the worker's folder.
        result, is_repeatable = str(error), False
    if isinstance(result, ConvertedModel):
        return result
    report = ConversionReport.from_dict(plain.report.to_dict())
    if target.half:
        report.verification.status, report.verification.detail = "mismatch", f"in half precision, {result}"
        return ConvertedModel(report, is_repeatable=is_repeatable)
    report.rewrite_failure = result
    return replace(plain, report=report, is_repeatable=is_repeatable)
