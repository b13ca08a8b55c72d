"""Many machines, through Ray (the `ray` extra). The driver converts once, and workers never import Paddle."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from converters import conversion
from converters.converted import ConvertedModel
from converters.errors import ConversionError
from converters.options import ConversionOptions, Target
from converters.sources.files import OnnxSource, PaddleSource
from predictor.config.analysis_config import AnalysisConfig
from predictor.predictor import ONNXRuntimePredictor
from predictor.settings import Settings


@dataclass(frozen=True)
class Shipment:
    """A converted model and its settings, which need no files where they arrive."""

    settings: Settings
    specialised: ConvertedModel | None = None
    target: Target | None = None  # A worker with another one runs the graph in the settings.

    def config(self, threads: int = 0) -> AnalysisConfig:
        config = AnalysisConfig()
        config.settings = self.settings.copy()
        config.settings.threads = self.settings.threads or threads
        if self.specialised and self.target == config.settings.target:
            config.settings.converted = self.specialised
        return config


def ship(config: AnalysisConfig) -> Shipment:
    """Converts and verifies here. Raises ConversionError rather than leave anything for the workers to settle."""
    settings = config.resolved_settings()
    source = settings.source
    is_tuned = bool(settings.plan and settings.plan.graph)
    if settings.plan and is_tuned:
        ONNXRuntimePredictor(config).close()  # Checks that the plan is this model's.
        source = OnnxSource(settings.plan.graph)
    bare = replace(settings, plan=None, fallback=False)
    options, target = settings.conversion_options(), settings.target
    if isinstance(source, PaddleSource):
        anywhere = _converted(source, options, target if settings.gpu.enabled else None)
        specialised = _converted(source, options, target) if target and not settings.gpu.enabled else None
        return Shipment(replace(bare, source=PaddleSource(b""), converted=anywhere), specialised, target)
    assert source is not None
    specialised = conversion.specialise_onnx(source, options, target) if target and not is_tuned else None
    # Without rewrites, since a worker that cannot use ours must not make its own.
    bare = replace(bare, source=OnnxSource(_whole_onnx(source)), conversion=replace(options, rewrite=False))
    return Shipment(bare, _detached(specialised) if specialised and specialised.graph else None, target)


class BatchPredictor:
    """A callable class for Ray Data's `map_batches`. Each output becomes a column.

    `columns` maps input names to column names where they differ; `keep` lists columns to pass through.
    """

    def __init__(self, shipment: Any, columns: Mapping[str, str] | None = None, keep: Sequence[str] = ()) -> None:
        import ray

        shipment = shipment if isinstance(shipment, Shipment) else ray.get(shipment)
        self._model = ONNXRuntimePredictor(shipment.config(_assigned_cores()))
        self._columns = {name: (columns or {}).get(name, name) for name in self._model.get_input_names()}
        self._keep = keep

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if missing := {*self._columns.values(), *self._keep} - batch.keys():
            raise ValueError(f"The dataset has no columns {sorted(missing)}; it has {list(batch)}.")
        rows = len(next(iter(batch.values())))
        feeds = {name: batch[column] for name, column in self._columns.items()}
        if any(column.dtype == object and rows and isinstance(column[0], np.ndarray) for column in feeds.values()):
            # Rows of different shapes arrive as an array of arrays, and cannot share a run.
            runs = [self._run({name: np.asarray(x[row])[None] for name, x in feeds.items()}, 1) for row in range(rows)]
            outputs = [np.fromiter((part[0] for part in parts), object, rows) for parts in zip(*runs)]
        else:
            outputs = self._run(feeds, rows)
        return {name: batch[name] for name in self._keep} | dict(zip(self._model.get_output_names(), outputs))

    def _run(self, feeds: dict[str, np.ndarray], rows: int) -> list[np.ndarray]:
        """Each output with one entry for each row."""
        if self._keeps_rows_apart:
            outputs = self._model.run(feeds)
            if all(output.shape[:1] == (rows,) for output in outputs):
                return outputs
        # Such as a detector, whose boxes do not say which image they are from: each row gets its whole result.
        runs = [self._model.run({name: x[row : row + 1] for name, x in feeds.items()}) for row in range(rows)]
        return [np.fromiter(parts, object, rows) for parts in zip(*runs)]

    @functools.cached_property
    def _keeps_rows_apart(self) -> bool:
        from predictor.batching import is_proved

        return is_proved(self._model)


def deployment(models: Mapping[str, AnalysisConfig], token: str = "", **options: Any) -> Any:
    """A Ray Serve application that speaks the Open Inference Protocol over HTTP. `options` go to `serve.deployment`."""
    from ray import serve

    # By value, so that Serve's controller keeps them. What `ray.put` stores dies with this process.
    shipments = {name: ship(config) for name, config in models.items()}
    # A request counts from its headers on, so with a low limit a few silent ones would shut out all others.
    defaults = {"name": "paddle-ort", "max_ongoing_requests": 1024, "max_queued_requests": 1024}
    return serve.deployment(_Replica, **defaults | options).bind(shipments, token)


class _Replica:
    async def __init__(self, shipments: Mapping[str, Shipment], token: str) -> None:  # type: ignore[misc]
        from predictor.serving.catalogue import Catalogue
        from predictor.serving.http import HttpApp
        from predictor.serving.protocol import Limits
        from predictor.serving.repository import ModelEntry, Repository
        from predictor.serving.service import Service

        entries = [ModelEntry(name, model=name, workers=_assigned_cores()) for name in shipments]
        self._models = Catalogue(Repository(entries), lambda entry: shipments[entry.name].config(1))
        await self._models.start()
        self._app = HttpApp(Service(self._models, Limits(), token))

    async def check_health(self) -> None:
        """Serve replaces a replica for which this keeps failing."""
        for model in self._models:
            self._models.check_ready(model.entry.name, model.entry.version)

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import Response

        from predictor.serving.http import Exchange, Reply

        responses = [Response(status_code=400)]  # For a client that has gone.

        async def send(reply: Reply) -> None:
            responses.append(Response(b"".join(reply.parts), reply.status, reply.headers, reply.content_type))

        path = "/" + request.scope["path"].removeprefix(request.scope.get("root_path", "")).lstrip("/")
        await self._app.answer(Exchange(request.method, path, request.headers, _body(request), send))
        return responses[-1]


async def _body(request: Any) -> AsyncIterator[bytes]:
    from starlette.requests import ClientDisconnect

    try:
        async for chunk in request.stream():
            yield chunk
    except ClientDisconnect:
        raise ConnectionError from None


def _assigned_cores() -> int:
    import ray

    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))


def _converted(source: PaddleSource, options: ConversionOptions, target: Target | None) -> ConvertedModel:
    model = conversion.convert(source, options, target)
    if not model.report or model.report.verification.status == "unverified":
        cure = "\nGive real inputs with set_verification_samples." if model.report else ""
        raise ConversionError(f"{model.report}{cure}", model.report)
    return _detached(model)


def _detached(model: ConvertedModel) -> ConvertedModel:
    return replace(model, graph=bytes(model.graph), weights=bytes(model.weights))


def _whole_onnx(source: OnnxSource) -> bytes:
    if isinstance(source.model, bytes):
        return source.model
    import onnx

    return onnx.load(source.model).SerializeToString()  # With any external data inside.
