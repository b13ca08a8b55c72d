"""The entry point: a Paddle model in, a converted one out, from the cache or from the worker."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

from converters import cache
from converters.converted import ConvertedModel
from converters.errors import ChildDiedError, ModelError
from converters.files import PaddleSource
from converters.fingerprint import cache_key, pickled_lowerings
from converters.options import ConversionOptions, Feeds
from converters.report import ConversionReport

_listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def reporting_progress(listener: Callable[[str], None]) -> Iterator[None]:
    """Conversions inside the block tell `listener` of each stage as it starts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def convert(source: PaddleSource, options: ConversionOptions) -> ConvertedModel:
    """Raises ModelError for damaged files. A sound model that does not convert gives a falsy report."""
    if source.in_memory or not options.use_cache:
        return _convert_in_worker(source, options)
    try:
        digest = source.digest()
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None
    key = cache_key(digest, options)
    model = cache.load(key)
    if model is None:
        with cache.building(key, options.time_limit):
            model = cache.load(key) or _convert_and_store(source, options, digest)
    return dataclasses.replace(model, source_digest=model.source_digest or digest)


def settle(
    source: PaddleSource, options: ConversionOptions, report: ConversionReport, feeds: Feeds, cache_as: str = ""
) -> ConvertedModel:
    """Converts again what `report` calls `unverified`, on real inputs. The verdict holds only for the graph returned.

    It is cached under the digest `cache_as`.
    """
    rewrite = options.rewrite and not report.rewrite_failure  # Passing now would not undo their failure on a probe.
    model = _convert_in_worker(source, dataclasses.replace(options, samples=[feeds], rewrite=rewrite))
    if report.rewrite_failure:
        model.report.drop_rewrites(report.rewrite_failure)
    if not cache_as or model.report.verification.status not in ("verified", "mismatch"):
        return model
    return _stored(cache_key(cache_as, options), model, "a model verified on its first run")


def _convert_and_store(source: PaddleSource, options: ConversionOptions, digest: str) -> ConvertedModel:
    model = _convert_in_worker(source, options)
    # Crashes and time limits may not recur; files that changed meanwhile are not what the digest names.
    if model.report.failure or source.digest() != digest:
        return model
    return _stored(cache_key(digest, options), model, source.program_name)


def _stored(key: str, model: ConvertedModel, source_name: str) -> ConvertedModel:
    cache.store(key, model, source_name)
    loaded = cache.load(key)  # As loaded, its weights need no second copy.
    # If there was no room, or another process came between, the entry is some other graph.
    return loaded if loaded and loaded.report == model.report else model


def _convert_in_worker(source: PaddleSource, options: ConversionOptions) -> ConvertedModel:
    from converters.worker.client import shared_worker

    lowerings = pickled_lowerings(options) if options.lowerings else b""
    job = ("converters.pipeline:convert_job", (source, dataclasses.replace(options, lowerings={}), lowerings))
    try:
        with shared_worker(options.interpreter) as worker:
            return worker.exchange(job, options.time_limit, options.verbose, _listener.get())
    except ChildDiedError as error:
        return ConvertedModel(ConversionReport(failure=str(error)))
