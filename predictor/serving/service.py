"""What both protocols ask of the server. All of it belongs to the event loop's thread."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from predictor.serving import descriptions
from predictor.serving.budget import Budget, Hold
from predictor.serving.calls import Call, Output
from predictor.serving.catalogue import Catalogue
from predictor.serving.protocol import PIECE_BYTES, Buffer, Limits, RequestError
from predictor.serving.served import Served
from predictor.serving.telemetry import log, log_exception
from predictor.serving.tensors import size_of

T = TypeVar("T")
Encode = Callable[[dict[str, str], Call, list[Output], Limits], list[Buffer]]
_HUNG_UP = 499
_CODING_THREADS = 2  # Their work holds the GIL, so more would only take more memory.


class Service:
    def __init__(
        self, models: Catalogue, limits: Limits, token: str = "", access_log: bool = False, model_control: bool = False
    ) -> None:
        self.models, self.limits, self.budget = models, limits, Budget(limits)
        self.is_draining = False
        self._token, self._access_log, self.model_control = token, access_log, model_control
        self._coders = ThreadPoolExecutor(_CODING_THREADS, "paddle-ort coder")

    @property
    def is_ready(self) -> bool:
        return not self.is_draining and self.models.is_ready

    def authorize(self, header: str) -> None:
        scheme, _, given = header.encode(errors="replace").partition(b" ")
        if not self._token:
            return
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._token.encode()):
            raise RequestError("This server needs the header `Authorization: Bearer TOKEN`, with its token.", 401)

    def metadata(self, name: str, version: str) -> dict[str, Any]:
        return descriptions.metadata(self.models.find(name, version), self.models.versions(name))

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        """Without a version, of each version; without a name, of each model."""
        if name:
            self.models.find(name, version)
        chosen = [m for m in self.models if name in ("", m.entry.name) and version in ("", m.entry.version)]
        return descriptions.statistics(chosen)

    def metrics(self) -> bytes:
        metrics = self.models.metrics
        metrics.held_bytes.set(self.budget.held)
        return metrics.text((m.entry.name, m.entry.version, m.backend, m.scheduler.waiting) for m in self.models)

    async def control(self, name: str, load: bool, parameters: Iterable[str]) -> None:
        if not self.model_control:
            raise RequestError("Models are loaded and unloaded only if the server starts with --model-control.", 403)
        if any(key == "config" or key.startswith("file:") for key in parameters):
            raise RequestError("A request cannot bring a model's files or configuration. Put them in the repository.")
        await self.models.control(name, load)

    @contextlib.contextmanager
    def admitted(self, name: str, version: str) -> Iterator[Served]:
        """Holds a model for one inference request, and accounts for how that ends."""
        model, started, status = self.models.find(name, version), time.perf_counter(), 500
        model.requests += 1
        try:
            model.scheduler.check_room()
            yield model
            status = 200
        except RequestError as error:
            status = error.status
            raise
        except (asyncio.CancelledError, ConnectionError):
            status = _HUNG_UP
            raise
        finally:
            model.requests -= 1
            model.scheduler.tidy_when_idle()
            model.retire_if_unused()
            model.metrics.ended(status, seconds := time.perf_counter() - started)
            if self._access_log:
                log("request", model=name, version=model.entry.version, status=status, seconds=round(seconds, 6))

    async def answer(self, model: Served, call: Call, hold: Hold, encode: Encode) -> list[Buffer]:
        """Runs the call, and makes the response. `hold` follows what is in memory at each step."""
        hold.resize(max(hold.size, size_of(call.feeds.values())))
        results = await model.scheduler.infer(call)
        call.feeds = {}
        self.limits.check_response(size := size_of(results))
        hold.resize(size + len(call.id))
        about = {"model_name": model.entry.name, "model_version": model.entry.version}
        parts = await self.compute(
            0 if call.is_sent_as_it_is(results) else size,
            lambda: encode(about, call, model.signature.outputs_of(call, results), self.limits),
        )
        self.limits.check_response(size := sum(map(len, parts)))
        hold.resize(size)
        return parts

    async def compute(self, size: int, work: Callable[[], T]) -> T:
        """Does work on `size` bytes: here if that is brief, and else on another thread."""
        if size <= PIECE_BYTES:
            return work()
        try:
            async with asyncio.timeout(self.limits.seconds):
                return await asyncio.get_running_loop().run_in_executor(self._coders, work)
        except TimeoutError:
            raise RequestError(f"The request passed its deadline of {self.limits.seconds:g} s.", 504) from None

    async def drain(self) -> None:
        """Waits for the requests that have been accepted."""
        self.is_draining = True
        deadline = time.monotonic() + self.limits.seconds
        while self.budget.holds and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def as_refusal(error: Exception) -> RequestError:
    """What the client may know of an error. The error's frames, with the request's data, are let go at once."""
    if not isinstance(error, RequestError):
        log_exception("request failed", error)
        return RequestError("The server failed; its log has the cause.", 500)
    error.__traceback__ = error.__context__ = None
    return error
