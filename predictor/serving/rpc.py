"""The protocol over gRPC."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from predictor.serving import protocol
from predictor.serving.messages import MESSAGES
from predictor.serving.protocol import RequestError
from predictor.serving.served import Served
from predictor.serving.service import SERVER_METADATA, Service

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_CONTENTS = {
    "BOOL": "bools", "INT8": "ints", "INT16": "ints", "INT32": "ints", "INT64": "int64s", "UINT8": "uints",
    "UINT16": "uints", "UINT32": "uints", "UINT64": "uint64s", "FP32": "floats", "FP64": "doubles", "BYTES": "strings",
}  # fmt: skip


class GrpcService:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "ServerLive": (self._live, "Empty", "ServerLiveResponse"),
            "ServerReady": (self._ready, "Empty", "ReadyResponse"),
            "ServerMetadata": (self._server_metadata, "Empty", "ServerMetadataResponse"),
            "ModelReady": (self._model_ready, "ModelRequest", "ReadyResponse"),
            "ModelMetadata": (self._model_metadata, "ModelRequest", "ModelMetadataResponse"),
            "ModelInfer": (self._infer, "ModelInferRequest", "ModelInferResponse"),
        }
        handlers = {
            name: self._method(*parts, is_open=name in ("ServerLive", "ServerReady")) for name, parts in methods.items()
        }
        return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)

    def _method(self, answer: Callable[[Any, int], Awaitable[Any]], takes: str, gives: str, is_open: bool) -> Any:
        async def call(data: bytes, context: Any) -> bytes:
            try:
                if not is_open:
                    self._service.authorize(dict(context.invocation_metadata()).get("authorization", "").encode())
                return MESSAGES[gives](**await answer(MESSAGES[takes].FromString(data), len(data))).SerializeToString()
            except DecodeError:
                refusal = RequestError(f"The message is not a valid {takes}.")
            except RequestError as error:
                refusal = error
            return await context.abort(_CODES[refusal.status], str(refusal))

        return grpc.unary_unary_rpc_method_handler(call)

    async def _live(self, request: Any, size: int) -> dict[str, Any]:
        return {"live": True}

    async def _ready(self, request: Any, size: int) -> dict[str, Any]:
        return {"ready": self._service.is_ready}

    async def _server_metadata(self, request: Any, size: int) -> dict[str, Any]:
        return SERVER_METADATA

    async def _model_ready(self, request: Any, size: int) -> dict[str, Any]:
        try:
            return {"ready": bool(self._service.find(request.name, request.version))}
        except RequestError:
            return {"ready": False}

    async def _model_metadata(self, request: Any, size: int) -> dict[str, Any]:
        return self._service.metadata(request.name, request.version)

    async def _infer(self, request: Any, size: int) -> dict[str, Any]:
        """gRPC itself cancels this when the client's deadline passes or it hangs up."""
        with self._service.admitted(request.model_name, request.model_version, size) as model:
            owners = (request, *request.inputs, *request.outputs)
            protocol.check_parameters(entry.key for owner in owners for entry in owner.parameters)
            timeouts = (e.value.int64_param or e.value.uint64_param for e in request.parameters if e.key == "timeout")
            seconds = protocol.time_limit(next(timeouts, 0), self._service.limits)
            names = protocol.check_outputs([output.name for output in request.outputs], model.outputs)
            results = await model.scheduler.infer(self._feeds(request, model), names, seconds)
        return {
            "model_name": model.name,
            "model_version": model.version,
            "id": request.id,
            "outputs": [
                {"name": n, "datatype": protocol.DATATYPES[x.dtype], "shape": x.shape} for n, x in zip(names, results)
            ],
            "raw_output_contents": [bytes(protocol.to_bytes(array)) for array in results],
        }

    def _feeds(self, request: Any, model: Served) -> dict[str, np.ndarray]:
        protocol.check_names([tensor.name for tensor in request.inputs], model.inputs)
        raw = request.raw_input_contents
        if raw and len(raw) != len(request.inputs):
            raise RequestError(f"raw_input_contents has {len(raw)} entries for {len(request.inputs)} inputs.")
        feeds = {}
        for index, tensor in enumerate(request.inputs):
            shape = list(tensor.shape[: protocol.MAX_RANK + 1])
            spec = protocol.check_header(model.inputs, tensor.name, tensor.datatype, shape, self._service.limits)
            if raw:
                feeds[spec.name] = protocol.from_bytes(spec, shape, raw[index])
            elif tensor.datatype not in _CONTENTS:
                raise RequestError(f"{tensor.datatype} can be sent only in raw_input_contents.")
            else:
                items = getattr(tensor.contents, _CONTENTS[tensor.datatype])
                is_text = tensor.datatype == "BYTES" and len(items) <= protocol.MAX_STRINGS
                feeds[spec.name] = protocol.from_elements(
                    spec, shape, [protocol.decoded(spec, x) for x in items] if is_text else items
                )
        return feeds
