"""Calibrates a model, and makes its int8 forms with any layers left in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from converters import runtime
from converters.converted import ROWS_KEY, ConvertedModel
from converters.errors import Decline
from converters.graph import graphs, onnx_files
from converters.graph.packing import MAX_PROTOBUF_BYTES
from converters.options import Feeds
from converters.precision import balance, quantization, recheck
from converters.precision.rounding import Moments
from converters.runtime.tolerance import relative_error
from converters.sources.files import OnnxSource
from converters.worker.channel import Channel

_SENSITIVITY_SAMPLES = 3
_SPREADS = 2  # Standard deviations of the samples' extremes that a range reaches beyond their mean.
_MOMENT_ROWS = 8192  # For each layer, from all the samples together.


def serve_job(
    channel: Channel,
    portable: ConvertedModel | OnnxSource,
    calibration: Sequence[Feeds],
    libraries: Sequence[Path],
    threads: int,
) -> bool:
    """Answers True, and then calls of a Quantizer's methods; or False, for a model that we cannot edit."""
    try:
        model = onnx_files.editable(
            onnx_files.read(portable, libraries) if isinstance(portable, OnnxSource) else portable
        )
    except (Decline, RuntimeError):
        return False
    channel.serve(Quantizer(model, calibration, libraries, threads), True)


class Quantizer:
    def __init__(
        self, model: ir.Model, calibration: Sequence[Feeds], libraries: Sequence[Path] = (), threads: int = 1
    ) -> None:
        self._float = _serialized(model)
        self._calibration, self._libraries, self._threads = calibration, libraries, threads
        members = {value: stream for stream in balance.streams(model.graph) for value in stream.values}
        peaks = self._observed(members, lambda value, x: members[value].peaks_of(x))
        balance.balance(model.graph, {value: np.max(seen, axis=0) for value, seen in peaks.items()})
        self._float = _serialized(model)

    def build(self, precision: str, provider: str, keep: Collection[str] = ()) -> bytes:
        model = self._fresh()
        weights = {name: rounded for name, rounded in self._weights.items() if name not in keep}
        if precision == "int8":
            quantization.quantize_static(model.graph, weights, self._ranges, with_results=provider == "cpu")
        else:
            quantization.quantize_dynamic(model.graph, weights)
            model.metadata_props[ROWS_KEY] = "false"
        return _serialized(model)

    def with_recheck(self, graph: bytes, allowed: float) -> tuple[bytes, float]:
        """A classifier's `graph`, asking the float32 model about close calls if it must; and their share."""
        exact, rough = ([outputs[0] for outputs in results] for results in (self._exact, self._outputs(graph)))
        lead, share = recheck.safe_lead(exact, rough, allowed)
        if not share or len(graph) + len(self._float) > MAX_PROTOBUF_BYTES:
            return graph, 0.0
        return ir.to_proto(recheck.with_recheck(_parsed(graph), self._fresh(), lead)).SerializeToString(), share

    def by_sensitivity(self, precision: str, provider: str) -> list[str]:
        """Layers by how much the outputs move when each alone is quantised, the worst first."""
        names, want = self.layer_names(precision), self._outputs(self._float, _SENSITIVITY_SAMPLES)
        errors = {
            name: relative_error(want, self._outputs(self.build(precision, provider, {*names} - {name}), len(want)))
            for name in names
        }
        return sorted(names, key=lambda name: -errors[name])

    def layer_names(self, precision: str) -> list[str]:
        op_types = ["Conv", "MatMul"] if precision == "int8" else ["MatMul"]
        return list(map(quantization.name_of, quantization.layers(self._fresh().graph, op_types)))

    @functools.cached_property
    def _exact(self) -> list[list[np.ndarray]]:
        return self._outputs(self._float)

    @functools.cached_property
    def _ranges(self) -> quantization.Ranges:
        """Clipping costs far more than a coarser step, but one outlier should not stretch a range all the way."""
        values = [
            value for layer in quantization.layers(self._fresh().graph) for value in quantization.edges(layer, True)
        ]
        extremes = self._observed(values, lambda _, x: np.array([-x.min(initial=0), x.max(initial=0)]))
        ranges = {}
        for value, seen in extremes.items():
            below, above = np.minimum(np.mean(seen, axis=0) + _SPREADS * np.std(seen, axis=0), np.max(seen, axis=0))
            ranges[value.name or ""] = -float(below), float(above)
        return ranges

    @functools.cached_property
    def _weights(self) -> quantization.Weights:
        layers, rng = quantization.layers(self._fresh().graph), np.random.default_rng(0)
        count = -(-_MOMENT_ROWS // len(self._calibration))
        moments: dict[int, Moments] = {}
        for seen in self._runs([layer[0].value for layer in layers]):
            for index, layer in enumerate(layers):
                if (rows := quantization.sample_rows(layer, seen[layer[0].value.name or ""], count, rng)) is not None:
                    moments[index] = moments.get(index) or Moments(rows.shape[1])
                    moments[index].add(rows)
        return {
            quantization.name_of(layer): quantization.rounded(layer, moments.pop(index, None), self._ranges)
            for index, layer in enumerate(layers)
        }

    def _observed(
        self, values: Collection[ir.Value], measure: Callable[[ir.Value, np.ndarray], np.ndarray]
    ) -> dict[ir.Value, list[np.ndarray]]:
        """Each value's measure on each calibration sample."""
        found: dict[ir.Value, list[np.ndarray]] = {value: [] for value in values}
        for seen in self._runs(values):
            for value, measures in found.items():
                measures.append(measure(value, seen[value.name or ""]))
        return found

    def _runs(self, values: Collection[ir.Value]) -> Iterator[dict[str, np.ndarray]]:
        """For each calibration sample, the values by name."""
        if not (names := list(dict.fromkeys(value.name or "" for value in values))):
            return
        model = onnx.load_from_string(self._float)
        outputs = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
        session = self._session(model.SerializeToString())
        for feeds in self._calibration:
            yield dict(zip(names, session.run(names, feeds)))

    def _outputs(self, graph: bytes, count: int | None = None) -> list[list[np.ndarray]]:
        session = self._session(graph)
        return [session.run(None, sample) for sample in self._calibration[:count]]

    def _fresh(self) -> ir.Model:
        return _parsed(self._float)

    def _session(self, graph: bytes) -> ort.InferenceSession:
        return runtime.open_session(graph, b"", runtime.quiet_options(self._libraries, self._threads))


def _parsed(graph: bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(graph))


def _serialized(model: ir.Model) -> bytes:
    graphs.finish(model.graph)
    return ir.to_proto(model).SerializeToString()
