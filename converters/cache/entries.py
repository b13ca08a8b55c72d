"""One model's entries in the cache."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from converters.cache import keys, store
from converters.converted import ConvertedModel
from converters.errors import CacheWarning, ModelError
from converters.options import ConversionOptions, Target
from converters.sources.files import Source


class Entries:
    """The portable graph under the target None, and a graph for each target. Only the first trouble is warned of."""

    def __init__(self, source: Source, options: ConversionOptions, is_cached: bool | None = None) -> None:
        self._source, self._options = source, options
        self.trouble = ""
        if is_cached is None:
            is_cached = options.use_cache and not source.in_memory
        try:
            self.digest = source.content_digest() if is_cached else ""
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def load(self, target: Target | None) -> ConvertedModel | None:
        if not self.digest:
            return None
        try:
            model = self._find(self._request(target))
        except OSError as error:
            self.warn(f"The cache's entry for {self._source.name} cannot be used: {_cause(error)}.")
            return None
        return model and replace(model, source_digest=self.digest, is_cache_hit=True)

    def build(self, target: Target | None, make: Callable[[], ConvertedModel]) -> ConvertedModel:
        if not self.digest:
            return make()
        with store.building(self._request(target), self._options.time_limit):
            return self.load(target) or self.keep(target, make())

    def keep(self, target: Target | None, model: ConvertedModel) -> ConvertedModel:
        model = replace(model, source_digest=self.digest, cache_entry="", is_cache_hit=False)
        if not self.digest or not model.is_repeatable:
            return model
        if self._source.content_digest() != self.digest:  # The files changed meanwhile.
            return model
        name = keys.entry_name(self._request(target), self._versions)
        try:
            store.store(name, model, self._source.name, str(target or "portable"), self._versions)
            loaded = store.load(name)  # As loaded, its weights need no second copy.
        except OSError as error:
            self.warn(f"The cache cannot keep {self._source.name}, so each start repeats the work: {_cause(error)}.")
            return model
        # If another process came between, the entry is some other graph.
        return replace(loaded, source_digest=self.digest) if loaded and loaded.report == model.report else model

    def drop(self, targets: Sequence[Target]) -> None:
        for target in targets:
            store.remove(self._request(target))

    def warn(self, trouble: str) -> None:
        if not self.trouble:
            self.trouble = trouble
            _warn_once(trouble)

    def _find(self, request: str) -> ConvertedModel | None:
        if model := store.load(keys.entry_name(request, self._versions)):
            return model
        objections = []
        for versions in store.versions_of(request):
            if not (objection := keys.objection(versions, self._versions)):
                return store.load(keys.entry_name(request, versions))
            objections.append(objection)
        if objections:
            raise OSError(objections[0])
        return None

    def _request(self, target: Target | None) -> str:
        return keys.request_key(self.digest, self._options, target)

    @functools.cached_property
    def _versions(self) -> keys.Versions:
        return keys.installed_versions(self._options.interpreter)


def _cause(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


@functools.cache  # Python's own memory of warnings is wiped whenever a library touches the filters.
def _warn_once(message: str) -> None:
    warnings.warn_explicit(message, CacheWarning, "paddle-ort", 0, __name__)  # No line of code is at fault.
