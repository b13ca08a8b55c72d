"""The protocol's HTTP paths, apart from any server library: our own listener and Ray's both call it."""

from __future__ import annotations

import asyncio
import contextlib
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from predictor.serving import bounded_json, descriptions, http_codec, tensors
from predictor.serving.budget import Hold
from predictor.serving.calls import JSON, Call
from predictor.serving.openapi import DOCUMENT
from predictor.serving.protocol import PIECE_BYTES, Buffer, RequestError
from predictor.serving.served import Served
from predictor.serving.service import Encode, Service, as_refusal

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(ready|config|stats|infer|call))?")
_CONTROL_PATH = re.compile(r"/v2/repository/models/([^/]+)/(load|unload)")
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")  # Orchestrators probe these without credentials.
_JSON_LENGTH = "inference-header-content-length"
_STARTS_AS_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")
_ADVICE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


@dataclass
class Reply:
    parts: Sequence[Buffer]
    status: int = 200
    content_type: str = JSON
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Exchange:
    method: str
    path: str
    headers: Mapping[str, str]  # Looked up in any case.
    chunks: AsyncIterator[bytes]
    send: Callable[[Reply], Awaitable[None]]  # Returns when the reply has left this process.

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def number(self, header: str, default: int) -> int:
        if (text := self.headers.get(header)) is not None and not re.fullmatch(r" *[0-9]{1,19} *", text):
            raise RequestError(f"The header {header} must be a number.")
        return default if text is None else int(text)


class HttpApp:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pages: dict[str, Callable[[], Reply]] = {
            "/v2": lambda: _json(descriptions.SERVER_METADATA),
            "/v2/health/live": lambda: _json({"live": True}),
            "/v2/health/ready": lambda: _json({"ready": service.is_ready}, 200 if service.is_ready else 503),
            "/v2/models/stats": lambda: _json(service.statistics("", "")),
            "/metrics": lambda: Reply([service.metrics()], content_type="text/plain; version=0.0.4; charset=utf-8"),
            "/openapi.json": lambda: _json(DOCUMENT),
        }

    async def answer(self, exchange: Exchange) -> None:
        with Hold(self._service.budget) as hold, contextlib.suppress(ConnectionError, RequestError):
            try:
                reply = await self._route(exchange, hold)
            except ConnectionError:
                raise
            except Exception as error:
                reply = refusal(as_refusal(error))
                hold.resize(0)
            if reply:
                async with hold.transfer():
                    await exchange.send(reply)

    async def _route(self, exchange: Exchange, hold: Hold) -> Reply | None:
        """None if the reply has been sent."""
        path = exchange.path.removesuffix("/")
        if path not in _OPEN_PATHS:
            self._service.authorize(exchange.headers.get("authorization", ""))
        if path in self._pages:
            return _wrong_method(exchange, "GET", "HEAD") or self._pages[path]()
        if path == "/v2/repository/index":
            return _wrong_method(exchange, "POST") or await self._index(exchange, hold)
        if found := _CONTROL_PATH.fullmatch(path):
            return _wrong_method(exchange, "POST") or await self._control(exchange, hold, *found.groups())
        if not (found := _MODEL_PATH.fullmatch(path)):
            raise RequestError(f"There is no path {path[:100]!r}. /openapi.json lists them.", 404)
        name, version, action = found.groups("")
        if action not in ("infer", "call"):
            return _wrong_method(exchange, "GET", "HEAD") or _json(self._about(name, version, action))
        if wrong := _wrong_method(exchange, "POST"):
            return wrong
        with self._service.admitted(name, version) as model:
            reply = await self._infer(exchange, hold, model, action)
            async with hold.transfer():
                await exchange.send(reply)
        return None

    def _about(self, name: str, version: str, topic: str) -> dict[str, Any]:
        if topic == "ready":
            self._service.models.check_ready(name, version)
            return {"name": name, "ready": True}
        if topic == "config":
            return descriptions.configuration(self._service.models.find(name, version))
        return (self._service.statistics if topic == "stats" else self._service.metadata)(name, version)

    async def _index(self, exchange: Exchange, hold: Hold) -> Reply:
        return _json(await self._service.models.index(bool((await self._options(exchange, hold)).get("ready"))))

    async def _control(self, exchange: Exchange, hold: Hold, name: str, action: str) -> Reply:
        if "origin" in exchange.headers:  # Any web page can make its visitor's browser post to loopback.
            raise RequestError("A web page may not load or unload models.", 403)
        parameters = http_codec.parameters_of(await self._options(exchange, hold), "The request")
        await self._service.control(name, action == "load", parameters)
        return _json({})

    async def _options(self, exchange: Exchange, hold: Hold) -> dict[str, Any]:
        body = await self._body(exchange, hold)
        options = await self._service.compute(len(body), lambda: bounded_json.loads(body or b"{}"))
        if not isinstance(options, dict):
            raise RequestError("The request must be a JSON object.")
        return options

    async def _infer(self, exchange: Exchange, hold: Hold, model: Served, action: str) -> Reply:
        if exchange.content_type.startswith("multipart/"):
            raise RequestError("This path takes no form. Send the file as the body: curl --data-binary @FILE.", 415)
        body = await self._body(exchange, hold)
        call, encode = await self._service.compute(len(body), lambda: _call_for(exchange, body, model, action))
        body = bytearray()  # Only what the call needs of it stays in memory.
        parts = await self._service.answer(model, call, hold, encode)
        if not call.binary:
            return Reply(parts)
        return Reply(parts, content_type="application/octet-stream", headers={_JSON_LENGTH: str(len(parts[0]))})

    async def _body(self, exchange: Exchange, hold: Hold) -> bytearray:
        limits, encoding = self._service.limits, exchange.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise RequestError("Content-Encoding must be gzip or deflate.", 415)
        limits.check_body(exchange.number("content-length", 0))
        body = bytearray()
        async with hold.transfer():
            async for piece in exchange.chunks if encoding == "identity" else self._inflated(exchange.chunks):
                limits.check_body(len(body) + len(piece))
                hold.resize(len(body) + len(piece))
                body += piece
        return body

    async def _inflated(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        inflater, size = zlib.decompressobj(zlib.MAX_WBITS + 32), 0  # Either header.
        async for chunk in chunks:
            self._service.limits.check_body(size := size + len(chunk))
            while True:
                try:
                    piece = inflater.decompress(chunk, PIECE_BYTES)
                except zlib.error as error:
                    raise RequestError(f"The body does not decompress: {error}.") from None
                if inflater.unused_data:
                    raise RequestError("The body goes on after the end of its compressed data.")
                yield piece
                if inflater.eof or len(piece) < PIECE_BYTES:
                    break
                chunk = inflater.unconsumed_tail
                await asyncio.sleep(0)  # One chunk may inflate a thousandfold.
        if not inflater.eof:
            raise RequestError("The compressed body is cut short.")


def refusal(error: RequestError) -> Reply:
    return Reply([orjson.dumps({"error": str(error)})], error.status, headers=_ADVICE.get(error.status, {}))


def _call_for(exchange: Exchange, body: bytearray, model: Served, action: str) -> tuple[Call, Encode]:
    """A body that is not the protocol's goes to the handler as it is, and its answer comes back as it is."""
    is_json = exchange.content_type == JSON
    if not body:
        raise RequestError("The request has no body.")
    if action == "infer" and (is_json or _JSON_LENGTH in exchange.headers or _STARTS_AS_JSON.match(body)):
        request = http_codec.parse(body, exchange.number(_JSON_LENGTH, len(body)))
        return model.signature.call_for(request), http_codec.render
    if not model.signature.has_handler:
        raise RequestError(
            f"The model {model.entry.name!r} takes only tensors, as the protocol's JSON at .../infer. "
            "Images and other plain bodies need a handler, or inference.yml and the paddlex extra.",
            415,
        )
    call = model.signature.plain_call(tensors.strings([bytes(body)], [1]), is_json)
    return call, lambda about, call, outputs, limits: list(outputs[0].array)


def _wrong_method(exchange: Exchange, *allowed: str) -> Reply | None:
    if exchange.method in allowed:
        return None
    reply = refusal(RequestError(f"This path takes {allowed[0]}, not {exchange.method[:20]}.", 405))
    reply.headers = {"allow": ", ".join(allowed)}
    return reply


def _json(data: Any, status: int = 200) -> Reply:
    return Reply([orjson.dumps(data)], status)
