"""The OpenAPI description of the HTTP interface."""

from __future__ import annotations

from typing import Any

from predictor.serving.protocol import DATATYPES, MAX_RANK
from predictor.version import __version__

Schema = dict[str, Any]
_STRING: Schema = {"type": "string"}
_BOOLEAN: Schema = {"type": "boolean"}


def _object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _content(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


_HEADER = {
    "name": _STRING,
    "datatype": {"enum": list(DATATYPES.values())},
    "shape": _array({"type": "integer"}) | {"maxItems": MAX_RANK},
}
_TENSOR = _object(_HEADER, data=_array({}), parameters=_object({}, binary_data_size={"type": "integer"}))
_REQUEST = _object(
    {"inputs": _array(_TENSOR)},
    id=_STRING,
    outputs=_array(_object({"name": _STRING}, parameters=_object({}, binary_data=_BOOLEAN))),
    parameters=_object({}, binary_data_output=_BOOLEAN, timeout={"type": "integer", "description": "Microseconds."}),
)
_RESPONSE = _object({"model_name": _STRING, "model_version": _STRING, "outputs": _array(_TENSOR)}, id=_STRING)
_SIGNATURE = dict.fromkeys(("inputs", "outputs"), _array(_object(_HEADER)))
_MODEL = _object({"name": _STRING, "versions": _array(_STRING), "platform": _STRING, **_SIGNATURE})
_BINARY = {"application/octet-stream": {"schema": {"description": "The JSON, then each binary tensor's bytes."}}}
_JSON_LENGTH = {"name": "Inference-Header-Content-Length", "in": "header", "schema": {"type": "integer"}}


def _operation(summary: str, content: Schema, **more: Any) -> Schema:
    error = {"description": "The cause.", "content": _content(_object({"error": _STRING}))}
    return {
        "summary": summary,
        "responses": {"200": {"description": summary, "content": content}, "default": error},
        **more,
    }


def _paths() -> Schema:
    server = _object({"name": _STRING, "version": _STRING, "extensions": _array(_STRING)})
    paths: Schema = {
        "/v2": {"get": _operation("Server metadata", _content(server))},
        "/v2/health/live": {
            "get": _operation("The process answers", _content(_object({"live": _BOOLEAN})), security=[])
        },
        "/v2/health/ready": {
            "get": _operation("Every model is warm", _content(_object({"ready": _BOOLEAN})), security=[])
        },
        "/metrics": {"get": _operation("Prometheus metrics", {"text/plain": {}})},
    }
    body = {"required": True, "content": _content(_REQUEST) | _BINARY}
    for base, names in (("/v2/models/{name}", ["name"]), ("/v2/models/{name}/versions/{version}", ["name", "version"])):
        shared = {"parameters": [{"name": name, "in": "path", "required": True, "schema": _STRING} for name in names]}
        infer = _operation("Run the model", _content(_RESPONSE) | _BINARY, requestBody=body, parameters=[_JSON_LENGTH])
        paths[base] = shared | {"get": _operation("Model metadata", _content(_MODEL))}
        paths[f"{base}/ready"] = shared | {
            "get": _operation("The model is warm", _content(_object({"ready": _BOOLEAN})))
        }
        paths[f"{base}/infer"] = shared | {"post": infer}
    return paths


DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "paddle-ort: Open Inference Protocol", "version": __version__},
    "paths": _paths(),
    "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    "security": [{"token": []}, {}],
}
