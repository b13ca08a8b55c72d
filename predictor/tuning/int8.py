"""Calibrates a model, and makes its int8 forms with any layers left in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from converters import graphs, nodes, quantization, runtime
from converters.converted import ROWS_KEY
from converters.options import Feeds
from predictor.settings import Settings
from predictor.tuning.metrics import relative_error

_SENSITIVITY_SAMPLES = 3


class Quantizer:
    def __init__(self, model: ir.Model, settings: Settings, calibration: Sequence[Feeds]) -> None:
        self._float = ir.to_proto(model).SerializeToString()
        self._settings, self._calibration = settings, calibration
        inputs = [layer[0].value for layer in quantization.layers(model.graph, ["MatMul"])]
        peaks = self._observed(inputs, lambda x: np.abs(x).max(axis=tuple(range(x.ndim - 1)), initial=0))
        quantization.balance_channels(model.graph, {name: np.max(seen, axis=0) for name, seen in peaks.items()})
        self._float = _serialized(model)

    def build(self, precision: str, provider: str, keep: Collection[str] = ()) -> bytes:
        model = self._fresh()
        if precision == "int8":
            quantization.quantize_static(model.graph, self._ranges, keep, with_results=provider == "cpu")
        else:
            quantization.quantize_dynamic(model.graph, keep)
            model.metadata_props[ROWS_KEY] = "false"
        return _serialized(model)

    def by_sensitivity(self, precision: str, provider: str) -> list[str]:
        """Layers by how much the outputs move when each alone is quantised, the worst first."""
        names, samples = self.layer_names(precision), self._calibration[:_SENSITIVITY_SAMPLES]

        def outputs(graph: bytes) -> list[list[np.ndarray]]:
            session = self._session(graph)
            return [session.run(None, sample) for sample in samples]

        want = outputs(self._float)
        errors = {
            name: relative_error(want, outputs(self.build(precision, provider, {*names} - {name}))) for name in names
        }
        return sorted(names, key=lambda name: -errors[name])

    def layer_names(self, precision: str) -> list[str]:
        op_types = ["Conv", "MatMul"] if precision == "int8" else ["MatMul"]
        return list(map(quantization.name_of, quantization.layers(self._fresh().graph, op_types)))

    @functools.cached_property
    def _ranges(self) -> quantization.Ranges:
        """The mean of the samples' extremes, which one outlier cannot stretch."""
        values = [
            value for layer in quantization.layers(self._fresh().graph) for value in quantization.edges(layer, True)
        ]
        extremes = self._observed(values, lambda x: np.array([x.min(initial=0), x.max(initial=0)]))
        return {name: tuple(np.mean(seen, axis=0).tolist()) for name, seen in extremes.items()}

    def _observed(self, values: list[ir.Value], measure: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        """By the name of each value, its measure on each calibration sample."""
        if not (names := list(dict.fromkeys(value.name or "" for value in values))):
            return {}
        model = onnx.load_from_string(self._float)
        outputs = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
        session = self._session(model.SerializeToString())
        return dict(zip(names, zip(*(list(map(measure, session.run(names, feeds))) for feeds in self._calibration))))

    def _fresh(self) -> ir.Model:
        return ir.from_proto(onnx.load_from_string(self._float))

    def _session(self, graph: bytes) -> ort.InferenceSession:
        options = runtime.quiet_options(self._settings.conversion.ort_libraries, self._settings.intra_op_threads)
        return runtime.open_session(graph, b"", options)


def from_onnx(data: bytes | str) -> ir.Model | None:
    """A user's ONNX model in the form that our own have; None if it cannot be brought to their opset."""
    proto = onnx.load_from_string(data) if isinstance(data, bytes) else onnx.load(data)
    try:
        proto = onnx.shape_inference.infer_shapes(onnx.version_converter.convert_version(proto, nodes.OPSET))
    except RuntimeError:
        return None
    return ir.from_proto(onnx.load_from_string(_serialized(ir.from_proto(proto))))


def _serialized(model: ir.Model) -> bytes:
    finished = graphs.finish(model.graph)
    finished.metadata_props.update(model.metadata_props)
    return ir.to_proto(finished).SerializeToString()
