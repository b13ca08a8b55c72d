"""What the server says of itself and of a model, in the same form for both protocols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from predictor.serving.served import Served
from predictor.serving.tensors import DATATYPES
from predictor.tensors.specs import TensorSpec
from predictor.version import __version__

_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "model_repository", "statistics"]
SERVER_METADATA = {"name": "paddle-ort", "version": __version__, "extensions": _EXTENSIONS}
# The specification's form is PROJECT_FORMAT. Of these it lists only the first.
_PLATFORMS = {"onnxruntime": "onnx_onnxv1", "paddle": "paddle_inference", "python": "python_handler"}


def metadata(model: Served, versions: Sequence[str]) -> dict[str, Any]:
    def described(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": spec.name, "datatype": _datatype(spec), "shape": spec.paddle_shape} for spec in specs]

    return {
        "name": model.entry.name,
        "versions": versions,
        "platform": _PLATFORMS[model.backend],
        "inputs": described(model.signature.inputs),
        "outputs": described(model.signature.outputs),
    }


def configuration(model: Served) -> dict[str, Any]:
    """In Triton's form, where a model that batches leaves the batch out of its shapes, and no shape is empty."""
    inputs, outputs = model.signature.inputs, model.signature.outputs
    shapes = [spec.paddle_shape for spec in (*inputs, *outputs)]
    batches = model.scheduler.batching and all(len(shape) > 1 and shape[0] == -1 for shape in shapes)

    def described(spec: TensorSpec) -> dict[str, Any]:
        data_type = "TYPE_" + _datatype(spec).replace("BYTES", "STRING")
        return {"name": spec.name, "data_type": data_type, "dims": spec.paddle_shape[1 if batches else 0 :]}

    return {
        "name": model.entry.name,
        "platform": _PLATFORMS[model.backend],
        "backend": model.backend,
        "max_batch_size": model.entry.limits.batch_rows if batches else 0,
        "input": [described(spec) | {"format": "FORMAT_NONE", "optional": not spec.required} for spec in inputs],
        "output": list(map(described, outputs)),
        "instance_group": [{"name": model.entry.name, "count": model.scheduler.workers}],
    } | ({"dynamic_batching": {}} if batches else {})


def statistics(models: Sequence[Served]) -> dict[str, Any]:
    return {
        "model_stats": [{"name": m.entry.name, "version": m.entry.version} | m.metrics.statistics() for m in models]
    }


def _datatype(spec: TensorSpec) -> str:
    assert spec.dtype is not None
    return DATATYPES[spec.dtype]
