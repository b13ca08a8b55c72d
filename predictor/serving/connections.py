"""HTTP connections. aiohttp limits headers, pipelining and idle time; this adds a limit on their number."""

from __future__ import annotations

import asyncio
import collections
import functools
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from predictor.serving.http import Exchange, HttpApp, Reply, refusal
from predictor.serving.protocol import GREETING_SECONDS, IDLE_CONNECTION_SECONDS, PIECE_BYTES, RequestError
from predictor.serving.service import Service

MAX_HEADERS = 64
MAX_HEADER_BYTES = 8190
_WRITE_BYTES = 4 * PIECE_BYTES


class HttpServer(web.Server):
    """At its limit, a new connection takes the place of the one whose client has been silent for longest."""

    def __init__(self, service: Service, most_connections: int) -> None:
        super().__init__(self._handle, handler_cancellation=True)  # A client that hangs up cancels its run.
        self._service, self._app, self._most = service, HttpApp(service), most_connections
        self.by_last_heard: collections.OrderedDict[_Connection, None] = collections.OrderedDict()

    def __call__(self) -> web.RequestHandler:
        return _Connection(self)

    def admit(self, connection: _Connection) -> None:
        self.by_last_heard[connection] = None
        if len(self.by_last_heard) > self._most:
            next(other for other in self.by_last_heard if not other.awaits_answer).abort()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, response = request.protocol, web.StreamResponse()
        assert isinstance(connection, _Connection)
        connection.greeting.cancel()
        send = functools.partial(self._send, connection, request, response)
        await self._app.answer(Exchange(request.method, request.path, request.headers, connection.body(request), send))
        return response

    async def _send(
        self, connection: _Connection, request: web.BaseRequest, response: web.StreamResponse, reply: Reply
    ) -> None:
        connection.awaits_answer = False
        if response.prepared:
            raise ConnectionError
        response.set_status(reply.status)
        response.headers.update(_headers(reply))
        response.content_length = sum(map(len, reply.parts))
        if self._service.is_draining or reply.status == 408:
            response.force_close()
        try:
            await response.prepare(request)
            for part in reply.parts if request.method != "HEAD" else ():
                for start in range(0, len(part), _WRITE_BYTES):
                    await response.write(memoryview(part)[start : start + _WRITE_BYTES])
                    connection.note_progress()
            await response.write_eof()
        except BaseException:
            connection.abort()  # Closing would keep what is unsent until the client reads it.
            raise


class _Connection(web.RequestHandler):
    def __init__(self, server: HttpServer) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE_CONNECTION_SECONDS,
            max_headers=MAX_HEADERS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=PIECE_BYTES // 4,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
        )
        self._server = server
        self.awaits_answer = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=1, low=0)  # A write ends only when nothing of it is held here.
        self._wire = transport  # aiohttp forgets it as it begins to close.
        self.greeting = asyncio.get_running_loop().call_later(GREETING_SECONDS, self.abort)
        self._server.admit(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.greeting.cancel()
        self._server.by_last_heard.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.note_progress()
        super().data_received(data)

    def note_progress(self) -> None:
        if self in self._server.by_last_heard:
            self._server.by_last_heard.move_to_end(self)

    def abort(self) -> None:
        self._server.by_last_heard.pop(self, None)
        self._wire.abort()

    async def body(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        if request.headers.get("expect", "").lower() == "100-continue":
            self._wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            while chunk := await request.content.readany():
                yield chunk
        except (HttpProcessingError, web.RequestPayloadError):
            raise RequestError("The body does not keep to its Content-Length or its chunks' sizes.") from None
        self.awaits_answer = True

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """A request that aiohttp cannot parse gets its cause as JSON, and no traceback in the log."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong) or "Too many headers" in exc.message:
            error = RequestError(f"A request may have {MAX_HEADERS} headers of {MAX_HEADER_BYTES} bytes each.", 431)
        else:
            cause = exc.message.partition("\n")[0].rstrip(":")
            error = RequestError(f"This is not a valid HTTP/1 request: {cause}. gRPC has a port of its own.")
        reply = refusal(error)
        response = web.Response(body=reply.parts[0], status=reply.status, headers=_headers(reply))
        response.force_close()
        return response


def _headers(reply: Reply) -> dict[str, str]:
    return {"server": "paddle-ort", "content-type": reply.content_type, **reply.headers}
