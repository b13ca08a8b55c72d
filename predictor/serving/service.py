"""The models of one server, and what both protocols ask of them."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from predictor.config.analysis_config import AnalysisConfig
from predictor.serving import served
from predictor.serving.protocol import Limits, RequestError, describe
from predictor.serving.served import Served
from predictor.serving.telemetry import Metrics, ModelMetrics, log, log_exception
from predictor.version import __version__

SERVER_METADATA = {"name": "paddle-ort", "version": __version__, "extensions": ["binary_tensor_data"]}
_HUNG_UP = 499


@dataclass(frozen=True)
class ModelEntry:
    name: str
    version: str
    make_config: Callable[[], AnalysisConfig]  # Called again at each reload.
    workers: int


class Service:
    """All of its methods belong to the event loop's thread."""

    def __init__(
        self, entries: Sequence[ModelEntry], limits: Limits, token: str = "", access_log: bool = False
    ) -> None:
        self.limits, self.metrics = limits, Metrics()
        self.is_draining = False
        self._entries, self._token, self._access_log = entries, token, access_log
        self._models: dict[str, dict[str, Served | None]] = {entry.name: {} for entry in entries}
        for entry in sorted(entries, key=lambda entry: int(entry.version)):
            self._models[entry.name][entry.version] = None
        self._held_bytes = 0
        self._loading = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        return not self.is_draining and all(model for versions in self._models.values() for model in versions.values())

    async def load(self) -> None:
        """Loads or reloads every model. One that fails keeps serving as it was; at the start, the failure is raised."""
        async with self._loading:
            for entry in self._entries:
                old = self._models[entry.name][entry.version]
                try:
                    self._models[entry.name][entry.version] = new = await asyncio.to_thread(self._open, entry)
                except Exception as error:
                    if old is None:
                        raise
                    log("reload failed", "error", model=entry.name, version=entry.version, error=str(error))
                    continue
                details: dict[str, Any] = {
                    "backend": new.platform,
                    "workers": entry.workers,
                    "batching": new.scheduler.batching,
                }
                log("model loaded", model=entry.name, version=entry.version, warmed_up=new.is_warm, **details)
                if old:
                    old.is_replaced = True
                    _retire_if_unused(old)

    def authorize(self, header: bytes) -> None:
        scheme, _, given = header.partition(b" ")
        if self._token and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token.encode())
        ):
            raise RequestError("This server needs the header `Authorization: Bearer TOKEN`, with its token.", 401)

    def find(self, name: str, version: str = "") -> Served:
        """Without a version, the highest."""
        versions = self._models.get(name)
        if versions is None or (version and version not in versions):
            cause = (
                f"{name!r} has the versions {list(versions)}" if versions else f"the models are {list(self._models)}"
            )
            raise RequestError(
                f"There is no model {name[:100]!r}{version and f' of version {version[:20]!r}'}: {cause}.", 404
            )
        if (model := versions[version or next(reversed(versions))]) is None:
            raise RequestError(f"The model {name!r} is still loading.", 503)
        return model

    def metadata(self, name: str, version: str) -> dict[str, Any]:
        model = self.find(name, version)
        signature = {"inputs": describe(model.inputs), "outputs": describe(model.outputs)}
        return {"name": name, "versions": list(self._models[name]), "platform": model.platform, **signature}

    @contextlib.contextmanager
    def admitted(self, name: str, version: str, size: int) -> Iterator[Served]:
        """Holds a model and room for `size` bytes for one inference request, and accounts for how it ends."""
        model, started, status = self.find(name, version), time.perf_counter(), 200
        model.requests += 1
        self._held_bytes += size
        try:
            if size > self.limits.body_bytes:
                raise RequestError(f"The request is past the limit of {self.limits.body_bytes} bytes.", 413)
            if self._held_bytes > max(self.limits.held_bytes, size):
                raise RequestError("The server holds as much request data as it may. Try again shortly.", 503)
            model.scheduler.check_room()
            yield model
        except RequestError as error:
            status = error.status
            raise
        except (asyncio.CancelledError, ConnectionError):
            status = _HUNG_UP
            raise
        except Exception as error:
            status = 500
            log_exception("request failed", error, model=name)
            raise RequestError("The server failed; its log has the cause.", status) from None
        finally:
            self._held_bytes -= size
            model.requests -= 1
            _retire_if_unused(model)
            model.metrics.count(status, seconds := time.perf_counter() - started)
            if self._access_log:
                log("request", model=name, version=model.version, status=status, seconds=round(seconds, 6))

    def close(self) -> None:
        for model in (model for versions in self._models.values() for model in versions.values() if model):
            model.scheduler.retire()

    def _open(self, entry: ModelEntry) -> Served:
        return served.load(
            entry.make_config(), entry.version, entry.workers, self.limits, ModelMetrics(self.metrics, entry.name)
        )


def _retire_if_unused(model: Served) -> None:
    if model.is_replaced and not model.requests:
        model.scheduler.retire()
