"""The entry point: takes a model through the two stages, each answered by the cache or by the worker."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters import installed
from converters.cache.entries import Entries
from converters.cache.keys import pickled_lowerings
from converters.cache_folders import cache_root
from converters.converted import ConvertedModel
from converters.errors import ChildDiedError
from converters.options import FLOAT32, INT16, REPAIRED_FOR_CUDA, ConversionOptions, Feeds, Target
from converters.report import ConversionReport
from converters.runtime.instruction_sets import usable_instruction_sets
from converters.sources.files import OnnxSource, PaddleSource, Source
from converters.worker.jobs import Job, run_job

_SAMPLES_FOR_EACH_TARGET = 3  # Of those that warm a cache. Paddle is compared on all.


def convert(source: PaddleSource, options: ConversionOptions, target: Target | None = None) -> ConvertedModel:
    """The graph for `target`, or else the portable one.

    Raises ModelError for damaged files. A sound model that does not convert gives a falsy report.
    """
    entries = Entries(source, options)
    if target and (specialised := entries.load(target)):
        return specialised
    portable = entries.load(None) or entries.build(None, lambda: _convert(source, options))
    if options.samples and portable.report.failure and installed.lacking_to_convert(options):
        if (model := convert(source, replace(options, samples=[]), target)).report:
            entries.warn(f"The samples cannot be compared with Paddle here, so {source.name} keeps its cached verdict.")
        return model
    if not target or not _is_for_specialising(portable.report, options, target):
        return portable
    if portable.report.verification.status == "unverified":  # Its first run replaces it.
        target = target if target.half else REPAIRED_FOR_CUDA
        return replace(_specialise(portable, replace(options, verify=False), target), source_digest=entries.digest)
    if not target.half and (lacking := installed.lacking_to_specialise(options, target)):
        if lower := _for_a_lower_instruction_set(entries, target):
            return lower
        cause = f"the cache has no entry for {target}, and making one needs {lacking}. {_cure(source, target)}"
        if (plain := portable if target.device == "cpu" else entries.load(REPAIRED_FOR_CUDA)) is None:
            return _failed(cause)
        entries.warn(f"{source.name} runs on its portable graph, which is slower: {cause}")
        return plain
    return entries.build(target, lambda: _specialise(portable, options, target))


def specialise_onnx(source: OnnxSource, options: ConversionOptions, target: Target) -> ConvertedModel:
    """If the model must run as it is, the graph is empty, and the report's `rewrite_failure` may say why."""
    if not options.rewrite and target.device == "cpu":
        return ConvertedModel(ConversionReport())
    target = target if options.rewrite else REPAIRED_FOR_CUDA
    entries = Entries(source, options, is_cached=False if installed.lacking_to_cache() else None)
    if specialised := entries.load(target):
        return specialised
    if lacking := installed.lacking_to_specialise(options, target):
        if lower := _for_a_lower_instruction_set(entries, target):
            return lower
        repaired = entries.load(REPAIRED_FOR_CUDA) if target.device == "gpu" else None
        report = ConversionReport(rewrite_failure=f"they need {lacking}")
        return replace(repaired, report=report) if repaired else ConvertedModel(report)
    return entries.build(target, lambda: _specialise(source, options, target))


def fill_cache(
    source: Source, options: ConversionOptions, targets: Sequence[Target], samples: Sequence[Feeds]
) -> Iterator[tuple[Target | None, ConvertedModel]]:
    """Makes and yields each entry that a load with `options` may ask for, whether or not it knows of `samples`."""
    entries = Entries(source, options)
    portable: ConvertedModel | OnnxSource
    if isinstance(source, OnnxSource):
        portable = source
        if not options.rewrite:
            targets = [target for target in targets if target.only_repairs]
    else:
        portable = entries.build(None, lambda: _convert(source, options))
        if samples and portable.report and (revised := _revised_by(samples, portable.report, source, options)):
            portable = entries.keep(None, revised)
            options = replace(options, samples=list(samples[:_SAMPLES_FOR_EACH_TARGET]))
            entries.drop(targets)
        yield None, portable
        targets = [target for target in targets if _is_for_specialising(portable.report, options, target)]
    for target in targets:
        yield target, entries.build(target, functools.partial(_specialise, portable, options, target))


def _revised_by(
    samples: Sequence[Feeds], report: ConversionReport, source: PaddleSource, options: ConversionOptions
) -> ConvertedModel | None:
    """None if the samples only confirm a verdict. It then stays, since generated inputs cover more cases."""
    model = _convert_on(samples, report, source, options)
    if report.verification.status == "unverified":
        return model
    if not model.report:
        return model
    return model if model.report.rewrite_failure != report.rewrite_failure else None


def settle(
    source: PaddleSource,
    options: ConversionOptions,
    target: Target | None,
    report: ConversionReport,
    feeds: Feeds,
    is_cached: bool,
) -> ConvertedModel:
    """Converts again what `report` calls `unverified`, on real inputs. The verdict is for the graph returned."""
    entries = Entries(source, options, is_cached)
    portable, options = _convert_on([feeds], report, source, options), replace(options, samples=[feeds])
    is_settled = portable.report.verification.status in ("verified", "mismatch")
    if is_settled:
        portable = entries.keep(None, portable)
    if not target or not _is_for_specialising(portable.report, options, target):
        return portable
    specialised = _specialise(portable, options, target)
    return entries.keep(target, specialised) if is_settled else specialised


def _convert_on(
    samples: Sequence[Feeds], earlier: ConversionReport, source: PaddleSource, options: ConversionOptions
) -> ConvertedModel:
    # Passing now would not undo the rewrites' failure on a probe.
    rewrite = options.rewrite and not earlier.rewrite_failure
    model = _convert(source, replace(options, samples=list(samples), rewrite=rewrite))
    if earlier.rewrite_failure:
        model.report.drop_rewrites(earlier.rewrite_failure)
    return model


def _is_for_specialising(report: ConversionReport, options: ConversionOptions, target: Target) -> bool:
    if not report:
        return False
    if target.half:  # It changes the answer and the inputs' types, so it is not ours to leave out.
        return True
    if target.device == "gpu":  # It needs its repairs, with or without the rewrites.
        return True
    if report.verification.status == "unverified":
        return False
    return options.rewrite and not report.rewrite_failure


def _for_a_lower_instruction_set(entries: Entries, target: Target) -> ConvertedModel | None:
    lower = usable_instruction_sets(target.instruction_set)[1:] if target.device == "cpu" else []
    models = (entries.load(replace(target, instruction_set=item.name)) for item in lower)
    return next((model for model in models if model and model.kernels), None)


def _cure(source: PaddleSource, target: Target | None = None) -> str:
    if source.in_memory:
        return "A model given as bytes is never cached: write it as ONNX with `paddle-ort convert`, and load that."
    flags = ""
    if target == Target("gpu"):  # Without our kernels, which no flag asks for.
        return "Call `warm_cache()` on the same config in a full install, and put its cache in PADDLE_ORT_CACHE."
    if target and target.device == "gpu":
        flags = " --device gpu"
    elif target and target.precisions != FLOAT32:
        flags = " --precision int16" if target.precisions == INT16 else " --plan PLAN"
    command = f"paddle-ort cache warm {shlex.quote(source.name)}{flags}"
    return f"Run `{command}` in a full install, and put its cache at {cache_root()} or in PADDLE_ORT_CACHE."


def _convert(source: PaddleSource, options: ConversionOptions) -> ConvertedModel:
    if lacking := installed.lacking_to_convert(options):
        return _failed(
            f"the cache has no entry that can be used, and converting needs {lacking}. {_cure(source)} "
            "Or name the Python of a full install in PADDLE_ORT_PYTHON."
        )
    lowerings = pickled_lowerings(options) if options.lowerings else b""
    try:
        model = run_job(Job.CONVERT, options, source, replace(options, lowerings={}), lowerings)
    except ChildDiedError as error:
        return _failed(str(error))
    return replace(model, is_repeatable=not model.report.failure)


def _failed(cause: str) -> ConvertedModel:
    return ConvertedModel(ConversionReport(failure=cause), is_repeatable=False)


def _specialise(portable: ConvertedModel | OnnxSource, options: ConversionOptions, target: Target) -> ConvertedModel:
    plain = portable if isinstance(portable, ConvertedModel) else ConvertedModel(ConversionReport())
    is_repeatable = True
    try:
        result = run_job(Job.SPECIALISE, options, portable, replace(options, lowerings={}), target)
    except (RuntimeError, OSError) as error:  # A crash, a time limit, or no room for the worker's folder.
        result, is_repeatable = str(error), False
    if isinstance(result, ConvertedModel):
        return result
    if target.only_repairs and isinstance(portable, ConvertedModel):
        return _failed(f"its graph could not be made safe for CUDA: {result}")
    if target.device == "gpu" and not target.half and not target.only_repairs:
        plain = _specialise(portable, options, REPAIRED_FOR_CUDA)
        is_repeatable = is_repeatable and plain.is_repeatable
    report = ConversionReport.from_dict(plain.report.to_dict())
    if target.half:
        report.verification.status, report.verification.detail = "mismatch", f"in half precision, {result}"
        return ConvertedModel(report, is_repeatable=is_repeatable)
    report.rewrite_failure = result
    return replace(plain, report=report, is_repeatable=is_repeatable)
