"""The OpenAPI description of the HTTP interface."""

from __future__ import annotations

from typing import Any

from predictor.serving.protocol import MAX_RANK
from predictor.serving.tensors import DATATYPES
from predictor.version import __version__

Schema = dict[str, Any]
_STRING: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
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
    "shape": _array(_INTEGER) | {"maxItems": MAX_RANK},
}
_TENSOR = _object(
    _HEADER, data=_array({}), parameters=_object({}, binary_data_size=_INTEGER, lod=_STRING, content_type=_STRING)
)
_REQUEST = _object(
    {"inputs": _array(_TENSOR)},
    id=_STRING,
    outputs=_array(_object({"name": _STRING}, parameters=_object({}, binary_data=_BOOLEAN, classification=_INTEGER))),
    parameters=_object({}, binary_data_output=_BOOLEAN, timeout={"type": "integer", "description": "Microseconds."}),
)
_RESPONSE = _object({"model_name": _STRING, "model_version": _STRING, "outputs": _array(_TENSOR)}, id=_STRING)
_SIGNATURE = dict.fromkeys(("inputs", "outputs"), _array(_object(_HEADER)))
_MODEL = _object({"name": _STRING, "versions": _array(_STRING), "platform": _STRING, **_SIGNATURE})
_INDEX = _array(_object(dict.fromkeys(("name", "version", "state", "reason"), _STRING)))
_STATISTICS = _content(_object({"model_stats": _array(_object({"name": _STRING, "version": _STRING}))}))
_BINARY = {"application/octet-stream": {"schema": {"description": "The JSON, then each binary tensor's bytes."}}}
_JSON_LENGTH = {"name": "Inference-Header-Content-Length", "in": "header", "schema": _INTEGER}


def _operation(summary: str, content: Schema, **more: Any) -> Schema:
    error = {"description": "The cause.", "content": _content(_object({"error": _STRING}))}
    return {
        "summary": summary,
        "responses": {"200": {"description": summary, "content": content}, "default": error},
        **more,
    }


def _in_path(names: list[str]) -> Schema:
    return {"parameters": [{"name": name, "in": "path", "required": True, "schema": _STRING} for name in names]}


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
        "/v2/models/stats": {"get": _operation("Every model's statistics", _STATISTICS)},
        "/v2/repository/index": {
            "post": _operation(
                "The repository's models",
                _content(_INDEX),
                requestBody={"content": _content(_object({}, ready=_BOOLEAN))},
            )
        },
    }
    for action in ("load", "unload"):
        control = _operation(f"With --model-control, {action} a model of the repository", _content(_object({})))
        paths[f"/v2/repository/models/{{name}}/{action}"] = _in_path(["name"]) | {"post": control}
    plain = {"required": True, "content": _content({}) | {"*/*": {}}}
    body = {"required": True, "content": _content(_REQUEST) | _BINARY}
    for base, names in (("/v2/models/{name}", ["name"]), ("/v2/models/{name}/versions/{version}", ["name", "version"])):
        shared = _in_path(names)
        infer = _operation("Run the model", _content(_RESPONSE) | _BINARY, requestBody=body, parameters=[_JSON_LENGTH])
        paths[base] = shared | {"get": _operation("Model metadata", _content(_MODEL))}
        paths[f"{base}/ready"] = shared | {
            "get": _operation("The model is warm", _content(_object({"ready": _BOOLEAN})))
        }
        paths[f"{base}/infer"] = shared | {"post": infer}
        paths[f"{base}/call"] = shared | {
            "post": _operation("Give the body to the handler", _content({}), requestBody=plain)
        }
        paths[f"{base}/config"] = shared | {"get": _operation("Model configuration", _content(_object({})))}
        paths[f"{base}/stats"] = shared | {"get": _operation("Model statistics", _STATISTICS)}
    return paths


DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "paddle-ort: Open Inference Protocol", "version": __version__},
    "paths": _paths(),
    "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    "security": [{"token": []}, {}],
}
