"""Brings gRPC's calls from its threads to the event loop, with every wait for a client under our control.

Only gRPC's threaded server can cancel a call. Its asyncio one keeps an unread response for as long as the client likes.
Every method is declared as a stream, which is the same on the wire: a unary one's message would be read before its
token is checked.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import grpc

from predictor.engines.memory import resident_bytes
from predictor.serving.protocol import Limits, RequestError

MAX_CALLS = 512  # Each has a thread.
_MAX_WAITING = MAX_CALLS // 2  # For their clients. Past that, the oldest is cancelled.
_TURN_SECONDS = 0.005
_CHECK_SECONDS = 0.05
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Calls:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.loop = limits, asyncio.get_running_loop()
        self.waiting: dict[object, RpcCall] = {}
        self.turn_to_read = asyncio.Lock()

    def handler(self, answer: Callable[[RpcCall], Coroutine[Any, Any, RequestError | None]]) -> grpc.RpcMethodHandler:
        """`answer` runs on the loop. It is cancelled when the client's deadline passes or it hangs up."""

        def on_its_thread(messages: Iterator[bytes], context: Any) -> Iterator[bytes]:
            call = RpcCall(self, context)
            answering = asyncio.run_coroutine_threadsafe(answer(call), self.loop)
            answering.add_done_callback(lambda _: call.orders.put("end"))
            if not context.add_callback(answering.cancel):
                answering.cancel()
            with contextlib.suppress(grpc.RpcError):  # The call has ended.
                while (order := call.orders.get()) != "end":
                    if order == "read":
                        call.messages.append(next(messages, None))
                    else:
                        yield call.messages.pop() or b""
                    self.loop.call_soon_threadsafe(call.is_done.set)
                if not answering.cancelled() and (refusal := answering.result()):
                    context.abort(_CODES[refusal.status], str(refusal))

        return grpc.stream_stream_rpc_method_handler(on_its_thread)


class RpcCall:
    def __init__(self, calls: Calls, context: Any) -> None:
        self._calls, self._context = calls, context
        self.authorization = dict(context.invocation_metadata()).get("authorization", "")
        self.orders: queue.SimpleQueue[str] = queue.SimpleQueue()  # For its thread.
        self.messages: list[bytes | None] = []  # The one that is being handed over.
        self.is_done = asyncio.Event()

    async def read(self) -> bytes | None:
        """gRPC shows no byte of a message until it is whole and inflated, so two rules stand in for counting."""
        with contextlib.ExitStack() as stack:
            async with self._calls.turn_to_read:  # 1. Reads start one by one, and not all inflate at once.
                stack.enter_context(self._ordered("read"))
                await self._wait_at_most(_TURN_SECONDS)
            before = None
            while not self.is_done.is_set():  # 2. A read is dropped if meanwhile the process grows too much.
                with contextlib.suppress(OSError):
                    before = before or resident_bytes()
                    if resident_bytes() - before > self._calls.limits.held_bytes:
                        raise RequestError("The server holds as much data as it may. Try again shortly.", 503)
                await self._wait_at_most(_CHECK_SECONDS)
        return self.messages.pop()

    async def write(self, message: bytes) -> None:
        self.messages.append(message)
        with self._ordered("write"):
            await self.is_done.wait()

    @contextlib.contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        waiting = self._calls.waiting
        waiting[key := object()] = self
        if len(waiting) > _MAX_WAITING:
            waiting.pop(next(iter(waiting)))._context.cancel()
        try:
            yield
        except BaseException:
            self._context.cancel()  # Its thread may be blocked, and so cannot send a status.
            raise
        finally:
            waiting.pop(key, None)

    @contextlib.contextmanager
    def _ordered(self, order: str) -> Iterator[None]:
        self.is_done.clear()
        self.orders.put(order)
        with self.waiting_for_client():
            yield

    async def _wait_at_most(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.is_done.wait()
