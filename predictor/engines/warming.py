"""Fills the cache ahead of time, for another user, installation and processor."""

from __future__ import annotations

import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from converters.cache_folders import cache_root, share
from converters.conversion import fill_cache
from converters.converted import ConvertedModel
from converters.errors import CacheWarning, ConversionError
from converters.options import REPAIRED_FOR_CUDA, Feeds, Target
from converters.runtime.instruction_sets import INSTRUCTION_SETS
from converters.sources.files import OnnxSource, PaddleSource, Source
from predictor.engines.onnx_runtime import OrtEngine, explaining_failures
from predictor.engines.variants import with_free_sizes
from predictor.errors import warn, warn_of
from predictor.settings import Settings


@dataclass(frozen=True)
class WarmEntry:
    model: str
    target: str
    status: str
    file: Path


def warm(settings: Settings, samples: Sequence[Feeds] = (), instruction_sets: Sequence[str] = ()) -> list[WarmEntry]:
    """Makes what these settings need, by default for every instruction set, and lets other users read it."""
    source = settings.source
    assert source is not None
    if source.in_memory or not settings.conversion.use_cache:
        raise ValueError("A model that is given as bytes, or whose cache is disabled, cannot be warmed.")
    if isinstance(source, OnnxSource):
        with explaining_failures(source):
            OrtEngine(source.model, Settings(source, conversion=settings.conversion))
    entries = list(_entries(settings, _targets(settings, instruction_sets), samples))
    require_room(entries)
    _share(source, entries)
    return entries


def require_room(entries: Sequence[WarmEntry]) -> None:
    if not all(entry.file.exists() for entry in entries):
        raise OSError(f"The entries do not all fit in {cache_root()}. Raise PADDLE_ORT_CACHE_MB, and warm it again.")


def _targets(settings: Settings, names: Sequence[str]) -> list[Target]:
    if unknown := [name for name in names if name not in INSTRUCTION_SETS]:
        raise ValueError(f"The kernels must be among {list(INSTRUCTION_SETS)}, not {unknown[0]!r}.")
    # Whatever this environment's own limit is, the cache is for others.
    if not (target := replace(settings, kernels=next(iter(INSTRUCTION_SETS))).target):
        return []
    if target.only_repairs:
        return [target]
    if target.device == "gpu":  # TensorRT takes the second, and other GPU settings fall back on it.
        return [target, REPAIRED_FOR_CUDA]
    return [replace(target, instruction_set=name) for name in names or INSTRUCTION_SETS]


def _entries(settings: Settings, targets: Sequence[Target], samples: Sequence[Feeds]) -> Iterator[WarmEntry]:
    source, options = settings.source, settings.conversion_options()
    assert source is not None
    has_declared_sizes = False
    for target, model in fill_cache(source, options, targets, samples):
        _require_usable(source, model)
        if isinstance(source, PaddleSource):
            warn_of(model.report, options)
        if target is None:
            inputs = OrtEngine(model, Settings(source, conversion=options)).inputs
            has_declared_sizes = any(spec.loose_axes for spec in inputs)
        label = str(target or "portable") + (", any size" if options.free_sizes else "")
        yield WarmEntry(source.name, label, model.report.verification.status, Path(model.cache_entry))
    if has_declared_sizes and not options.free_sizes:
        try:
            yield from _entries(with_free_sizes(settings), targets, ())  # The samples may all be of one size.
        except ConversionError as error:
            warn(f"Only inputs of the declared sizes will run without Paddle. {error}", CacheWarning)


def _require_usable(source: Source, model: ConvertedModel) -> None:
    report = model.report
    if not report:
        raise ConversionError(f"{source.name} cannot run without Paddle. {report}", report)
    if report.verification.status == "unverified":
        cure = "Give real inputs with --samples; `paddle-ort exec --record` keeps some."
        raise ConversionError(f"{source.name} cannot run without Paddle until it is verified. {cure}\n{report}", report)
    if not model.is_repeatable:
        raise ConversionError(f"{source.name} could not be specialised: {report.rewrite_failure}", report)
    if not model.cache_entry:
        raise OSError(
            f"The cache at {cache_root()} did not keep {source.name}. Set PADDLE_ORT_CACHE to another folder."
        )


def _share(source: Source, entries: Sequence[WarmEntry]) -> None:
    """An entry holds the weights, so it is no easier to read than the model's own files."""
    files = [path for path in source.paths if path.exists()]
    if private := [path for path in files if not path.stat().st_mode & stat.S_IROTH]:
        warn(f"Other users cannot read {private[0]}, so they may not read its entries in the cache.", CacheWarning)
        return
    unpacked = [path for path in files if path.is_relative_to(cache_root() / "archives")]
    for path in (*unpacked, *(entry.file for entry in entries)):
        share(path)
