"""The protocol over gRPC, and gRPC's own health service."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from predictor.serving import descriptions, rpc_codec
from predictor.serving.budget import Hold
from predictor.serving.messages import MESSAGES
from predictor.serving.protocol import RequestError
from predictor.serving.rpc_calls import Calls, RpcCall
from predictor.serving.service import Service, as_refusal

_INFERENCE, _HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
_OPEN_METHODS = ("ServerLive", "ServerReady", "Check", "Watch")  # Orchestrators probe these without credentials.
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_SECONDS = 0.5

Method = Callable[[RpcCall, Hold], Awaitable[None]]


class GrpcService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._calls = Calls(service.limits)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        service, simple = self._service, functools.partial(functools.partial, self._simple)
        inference: dict[str, Method] = {
            "ServerLive": simple("", "Answer", lambda _: {"yes": True}),
            "ServerReady": simple("", "Answer", lambda _: {"yes": service.is_ready}),
            "ServerMetadata": simple("", "ServerMetadataResponse", lambda _: descriptions.SERVER_METADATA),
            "ModelReady": simple("ModelRequest", "Answer", lambda r: {"yes": self._is_ready(r.name, r.version)}),
            "ModelMetadata": simple(
                "ModelRequest", "ModelMetadataResponse", lambda r: service.metadata(r.name, r.version)
            ),
            "ModelStatistics": simple(
                "ModelRequest", "ModelStatisticsResponse", lambda r: service.statistics(r.name, r.version)
            ),
            "ModelConfig": simple("ModelRequest", "ModelConfigResponse", self._configuration),
            "RepositoryIndex": simple("RepositoryIndexRequest", "RepositoryIndexResponse", self._index),
            "RepositoryModelLoad": simple("RepositoryModelRequest", "Empty", lambda r: self._control(r, True)),
            "RepositoryModelUnload": simple("RepositoryModelRequest", "Empty", lambda r: self._control(r, False)),
            "ModelInfer": self._infer,
        }
        health: dict[str, Method] = {
            "Check": simple("HealthCheckRequest", "HealthCheckResponse", self._check),
            "Watch": self._watch,
        }
        return [
            grpc.method_handlers_generic_handler(name, {key: self._guarded(key, x) for key, x in methods.items()})
            for name, methods in ((_INFERENCE, inference), (_HEALTH, health))
        ]

    def _guarded(self, name: str, method: Method) -> grpc.RpcMethodHandler:
        async def answer(rpc: RpcCall) -> RequestError | None:
            try:
                if name not in _OPEN_METHODS:
                    self._service.authorize(rpc.authorization)
                with Hold(self._service.budget) as hold:
                    await method(rpc, hold)
            except Exception as error:
                return as_refusal(error)
            return None

        return self._calls.handler(answer)

    async def _simple(self, takes: str, gives: str, answer: Callable[[Any], Any], rpc: RpcCall, hold: Hold) -> None:
        fields = answer(takes and await self._read(takes, rpc, hold))
        fields = await fields if inspect.isawaitable(fields) else fields
        await self._write(MESSAGES[gives](**fields).SerializeToString(), rpc, hold)

    async def _infer(self, rpc: RpcCall, hold: Hold) -> None:
        service, message = self._service, await self._read("ModelInferRequest", rpc, hold)
        with service.admitted(message.model_name, message.model_version) as model:
            call = await service.compute(hold.size, lambda: model.signature.call_for(rpc_codec.request_from(message)))
            call.binary = frozenset()  # Those parameters are for HTTP.
            message = None  # Only what the call needs of it stays in memory.
            (response,) = await service.answer(model, call, hold, rpc_codec.render)
            await self._write(bytes(response), rpc, hold)

    def _configuration(self, request: Any) -> dict[str, Any]:
        model = self._service.models.find(request.name, request.version)
        return rpc_codec.configuration(descriptions.configuration(model))

    async def _index(self, request: Any) -> dict[str, Any]:
        return {"models": await self._service.models.index(request.ready)}

    async def _control(self, request: Any, load: bool) -> dict[str, Any]:
        await self._service.control(request.model_name, load, (entry.key for entry in request.parameters))
        return {}

    def _is_ready(self, name: str, version: str) -> bool:
        try:
            self._service.models.check_ready(name, version)
        except RequestError:
            return False
        return True

    def _health(self, name: str) -> int:
        if name not in ("", _INFERENCE):
            return _SERVICE_UNKNOWN
        return _SERVING if self._service.is_ready else _NOT_SERVING

    def _check(self, request: Any) -> dict[str, Any]:
        if (status := self._health(request.service)) == _SERVICE_UNKNOWN:
            raise RequestError(f"The only service is {_INFERENCE}.", 404)
        return {"status": status}

    async def _watch(self, rpc: RpcCall, hold: Hold) -> None:
        name, told = (await self._read("HealthCheckRequest", rpc, hold)).service[:100], None
        hold.resize(0)
        while True:
            if (status := self._health(name)) != told:
                await self._write(MESSAGES["HealthCheckResponse"](status=status).SerializeToString(), rpc, hold)
                told = status
            if self._service.is_draining:
                return
            with rpc.waiting_for_client():
                await asyncio.sleep(_WATCH_SECONDS)

    async def _read(self, kind: str, rpc: RpcCall, hold: Hold) -> Any:
        async with hold.transfer():
            data = await rpc.read()
        if data is None:
            raise RequestError(f"The call brought no {kind} of at most {self._service.limits.body_bytes} bytes.")
        hold.resize(len(data))
        return await self._service.compute(len(data), lambda: rpc_codec.parse(kind, data, self._service.limits))

    async def _write(self, data: bytes, rpc: RpcCall, hold: Hold) -> None:
        hold.resize(2 * len(data))  # gRPC keeps a copy.
        async with hold.transfer():
            await rpc.write(data)
