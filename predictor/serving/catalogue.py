"""The models that are loaded, and how they come and go. All of it belongs to the event loop's thread."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator
from typing import Any

from converters.errors import ModelNotFoundError
from predictor.serving import served
from predictor.serving.protocol import RequestError
from predictor.serving.repository import Repository
from predictor.serving.served import Configure, Served
from predictor.serving.telemetry import Metrics, ModelMetrics, log

_MAX_WAITING_CHANGES = 16
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.:/])/(?:[^/\s]+/)+")


class Catalogue:
    def __init__(self, repository: Repository, configure: Configure) -> None:
        self.metrics = Metrics()
        self._repository, self._configure = repository, configure
        self._listed = repository.listing()  # As of the last load.
        self._served: dict[str, dict[str, Served]] = {}
        self._failures: dict[tuple[str, str], str] = {}
        self._loading: tuple[str, str] | None = None
        self._unloaded: set[str] = set()  # On request. A reload leaves them so.
        self._has_started = False
        self._changing = asyncio.Lock()
        self._changes: set[asyncio.Task[Any]] = set()

    def __iter__(self) -> Iterator[Served]:
        return (model for versions in self._served.values() for model in versions.values())

    @property
    def is_ready(self) -> bool:
        return self._has_started and not any(model.scheduler.problem for model in self)

    def versions(self, name: str) -> list[str]:
        return sorted(self._served.get(name, ()), key=int)

    def find(self, name: str, version: str = "") -> Served:
        """Without a version, the highest that is loaded."""
        loaded, listed = self._served.get(name, {}), self._listed.get(name, [])
        if model := loaded.get(version or max(loaded, key=int, default="")):
            return model
        if name in self._unloaded:
            raise RequestError(f"The model {name!r} has been unloaded.", 404)
        if listed and version in ("", *listed):
            failure = self._failures.get((name, version or listed[0]))
            raise RequestError(f"The model {name!r} {f'did not load: {failure}' if failure else 'is loading.'}", 503)
        if loaded:
            raise RequestError(f"The model {name!r} has the versions {self.versions(name)}, not {version[:20]!r}.", 404)
        raise RequestError(f"There is no model {name[:100]!r}: the models are {list(self._served)}.", 404)

    def check_ready(self, name: str, version: str) -> None:
        if problem := self.find(name, version).scheduler.problem:
            raise RequestError(f"The model {name!r} is not ready: {problem}.", 503)

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        listing = await self._listing()
        keys = {(name, version) for name, versions in listing.items() for version in versions}
        keys |= {(model.entry.name, model.entry.version) for model in self}
        ordered = sorted(keys, key=lambda key: (key[0], int(key[1])))
        rows = [dict(zip(("name", "version", "state", "reason"), (*key, *self._state(*key)))) for key in ordered]
        return [row for row in rows if row["state"] == "READY" or not only_ready]

    async def start(self, may_be_empty: bool = False) -> None:
        """A model that was given by name must load. One in the repository may fail, as long as not all do."""
        async with self._changing:
            errors = []
            for name, versions in self._listed.items():
                errors += await self._update(name, versions)
                if errors and (name, versions[0]) in self._repository.named:  # Those come first.
                    raise errors[0]
            if not self._served and not may_be_empty:
                cure = "Put each in a folder NAME/ or NAME/VERSION/ there."
                raise errors[0] if errors else ModelNotFoundError(f"{self._repository.folder} has no models. {cure}")
            self._has_started = True

    async def reload(self) -> None:
        """Loads what is new or has changed, and withdraws what has gone."""
        async with self._changing:
            try:
                self._listed = await self._listing()
            except RequestError as error:
                return self._note_failure("", "", error)
            self._unloaded &= self._listed.keys()
            for name in sorted((self._listed.keys() | self._served.keys()) - self._unloaded):
                await self._update(name, self._listed.get(name, []))
            log("reloaded")

    async def control(self, name: str, load: bool) -> None:
        """Loads or unloads a model of the repository. Once begun, that goes on even if the client leaves."""
        if len(self._changes) >= _MAX_WAITING_CHANGES:
            raise RequestError(f"{len(self._changes)} loads and unloads are waiting. Try again shortly.", 503)
        self._changes.add(change := asyncio.create_task(self._control(name, load)))
        change.add_done_callback(self._changes.discard)
        await asyncio.shield(change)

    async def _control(self, name: str, load: bool) -> None:
        async with self._changing:
            versions = (await self._listing()).get(name, [])
            if any(name == given for given, _ in self._repository.named):
                raise RequestError(f"{name!r} was given on the command line, so it is not in the repository.")
            if not versions and (load or name not in self._served):
                raise RequestError(f"The repository has no folder {name[:100]!r}.", 404)
            if not load:
                self._unloaded.add(name)
                await self._update(name, [])
                return
            if name not in self._listed and self._repository.leads_outside(name):
                raise RequestError(f"{name!r} is a link that leads out of the repository. Only SIGHUP adds those.", 403)
            self._unloaded.discard(name)
            self._listed[name] = versions
            if errors := await self._update(name, versions):
                raise RequestError(f"The model {name!r} did not load: {self._public(errors[0])}")

    async def _update(self, name: str, versions: list[str]) -> list[Exception]:
        """Serves those versions and no others. What fails to load leaves its predecessor serving."""
        self._failures = {key: reason for key, reason in self._failures.items() if key[0] != name}
        errors = []
        for version in versions:
            try:
                await self._load(name, version)
            except Exception as error:
                self._failures[name, version] = self._public(error)
                self._note_failure(name, version, error)
                errors.append(error)
        if not errors:
            for version in set(self._served.get(name, ())) - set(versions):
                _withdraw(self._served[name].pop(version))
                log("model unloaded", model=name, version=version)
            self._served = {key: loaded for key, loaded in self._served.items() if loaded}
        return errors

    async def _load(self, name: str, version: str) -> None:
        old, self._loading = self._served.get(name, {}).get(version), (name, version)
        try:
            entry = await asyncio.to_thread(self._repository.entry, name, version)
            is_current = old is not None and await asyncio.to_thread(old.is_current, entry)
            if is_current:
                return
            new = await asyncio.to_thread(served.load, entry, self._configure, ModelMetrics(self.metrics, name))
        finally:
            self._loading = None
        self._served.setdefault(name, {})[version] = new
        details: dict[str, Any] = {"workers": new.scheduler.workers, "batching": new.scheduler.batching}
        log("model loaded", model=name, version=version, backend=new.backend, warmed_up=new.is_warm, **details)
        if old:
            _withdraw(old)

    async def _listing(self) -> dict[str, list[str]]:
        try:
            return await asyncio.to_thread(self._repository.listing)
        except OSError as error:
            raise RequestError(f"The repository cannot be read: {error.strerror}.", 503) from None

    def _state(self, name: str, version: str) -> tuple[str, str]:
        failure = self._failures.get((name, version), "")
        if model := self._served.get(name, {}).get(version):
            if problem := model.scheduler.problem:
                return "UNAVAILABLE", problem
            return "READY", failure and f"its reload failed: {failure}"
        if (name, version) == self._loading:
            return "LOADING", ""
        return "UNAVAILABLE", failure or ("unloaded" if name in self._unloaded else "not loaded")

    def _note_failure(self, name: str, version: str, error: Exception) -> None:
        self.metrics.failed_reloads.labels(name).inc()
        event = "reload failed" if self._has_started else "load failed"
        log(event, "error", model=name, version=version, error=f"{type(error).__name__}: {error}")

    def _public(self, error: Exception) -> str:
        """The cause without the server's paths."""
        text = str(error).replace(f"{self._repository.folder}/", "") or type(error).__name__
        return str(RequestError(_FOLDERS_OF_A_PATH.sub("", text)))


def _withdraw(model: Served) -> None:
    model.is_withdrawn = True
    model.retire_if_unused()
