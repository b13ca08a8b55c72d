"""The protocol over HTTP, as a plain ASGI application: a framework would cost more than a small model's run."""

from __future__ import annotations

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from predictor.serving import http_codec
from predictor.serving.openapi import DOCUMENT
from predictor.serving.protocol import RequestError
from predictor.serving.service import SERVER_METADATA, Service

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
Headers = dict[bytes, bytes]

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?/?")
_JSON_LENGTH = b"inference-header-content-length"
_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
_WATCH_AFTER_SECONDS = 0.02  # Most requests are answered sooner, and need no task to watch their client.


@dataclass
class Reply:
    parts: Sequence[bytes | memoryview]
    status: int = 200
    content_type: bytes = b"application/json"
    headers: Sequence[tuple[bytes, bytes]] = ()


class HttpApp:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        reply = await self.answer(scope["method"], scope["path"], dict(scope["headers"]), receive)
        length = b"%d" % sum(map(len, reply.parts))
        headers = [(b"content-type", reply.content_type), (b"content-length", length), *reply.headers]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        for left, part in enumerate(reply.parts, 1 - len(reply.parts)):
            await send({"type": "http.response.body", "body": part, "more_body": left < 0})

    async def answer(self, method: str, path: str, headers: Headers, receive: Receive) -> Reply:
        try:
            return await self._route(method, path, headers, receive)
        except ConnectionError:
            return Reply([b""], 400)
        except RequestError as error:
            return Reply([orjson.dumps({"error": str(error)})], error.status, headers=_ADVICE.get(error.status, ()))

    async def _route(self, method: str, path: str, headers: Headers, receive: Receive) -> Reply:
        service = self._service
        name, version, action = found.groups("") if (found := _MODEL_PATH.fullmatch(path)) else ("", "", "")
        if not path.startswith("/v2/health/"):  # Orchestrators probe these without credentials.
            service.authorize(headers.get(b"authorization", b""))
        if method not in (allowed := ("POST",) if action == "/infer" else ("GET", "HEAD")):
            raise RequestError(f"This path takes {allowed[0]}.", 405 if found or path.startswith("/v2/health") else 404)
        if action == "/infer":
            return await self._infer(name, version, headers, receive)
        if action == "/ready":
            return _json({"name": service.find(name, version).name, "ready": True})
        if found:
            return _json(service.metadata(name, version))
        if path == "/v2/health/ready":
            return _json({"ready": service.is_ready}, 200 if service.is_ready else 503)
        if path == "/metrics":
            return Reply([service.metrics.text()], content_type=b"text/plain; version=0.0.4; charset=utf-8")
        fixed = {
            "/v2/health/live": {"live": True},
            "/v2": SERVER_METADATA,
            "/v2/": SERVER_METADATA,
            "/openapi.json": DOCUMENT,
        }
        if path not in fixed:
            raise RequestError("There is no such path. /openapi.json lists them.", 404)
        return _json(fixed[path])

    async def _infer(self, name: str, version: str, headers: Headers, receive: Receive) -> Reply:
        limits, encoding = self._service.limits, headers.get(b"content-encoding", b"identity").lower()
        size = _number(headers, b"content-length", limits.body_bytes)
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise RequestError("Content-Encoding must be gzip or deflate.", 415)
        with self._service.admitted(
            name, version, size if encoding == b"identity" else max(size, limits.body_bytes)
        ) as model:
            body = await _read(receive, size, limits.seconds)
            body = body if encoding == b"identity" else _inflated(body, limits.body_bytes)
            request = http_codec.parse(
                body, _number(headers, _JSON_LENGTH, len(body)), model.inputs, model.outputs, limits
            )
            results = await _unless_hung_up(
                model.scheduler.infer(request.feeds, request.outputs, request.seconds), receive
            )
            parts = http_codec.render(name, model.version, request, results)
        if not request.binary:
            return Reply(parts)
        return Reply(parts, content_type=b"application/octet-stream", headers=[(_JSON_LENGTH, b"%d" % len(parts[0]))])


def _json(data: Any, status: int = 200) -> Reply:
    return Reply([orjson.dumps(data)], status)


def _number(headers: Headers, name: bytes, default: int) -> int:
    if (text := headers.get(name)) is not None and not (text.strip().isdigit() and len(text) < 20):
        raise RequestError(f"The header {name.decode()} must be a number.")
    return default if text is None else int(text)


async def _read(receive: Receive, most: int, seconds: float) -> bytes:
    chunks, size = [], 0
    try:
        async with asyncio.timeout(seconds):
            while (message := await receive())["type"] == "http.request":
                chunks.append(message.get("body", b""))
                if (size := size + len(chunks[-1])) > most:
                    raise RequestError(f"The request is past the limit of {most} bytes.", 413)
                if not message.get("more_body"):
                    return b"".join(chunks)
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {seconds:g} s.", 408) from None
    raise ConnectionError


def _inflated(body: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS + 32)  # Either header.
    try:
        data = inflater.decompress(body, most + 1)
    except zlib.error as error:
        raise RequestError(f"The body does not decompress: {error}.") from None
    if len(data) > most:
        raise RequestError(f"Decompressed, the request is past the limit of {most} bytes.", 413)
    if not inflater.eof:
        raise RequestError("The compressed body is cut short.")
    return data


async def _unless_hung_up(work: Awaitable[Any], receive: Receive) -> Any:
    task, watchers = asyncio.current_task(), []
    assert task is not None

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    timer = asyncio.get_running_loop().call_later(
        _WATCH_AFTER_SECONDS, lambda: watchers.append(asyncio.create_task(watch()))
    )
    try:
        return await work
    except asyncio.CancelledError:
        if watchers and watchers[0].done():
            task.uncancel()
            raise ConnectionError from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
