"""Evens out the channels of the tensors that become 8-bit. One step serves them all, so loud ones drown the rest.

A layer's result stays the same if a channel of its input is divided by a number and its weights are multiplied by it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph import graphs
from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, Replace, maker, try_rule
from converters.precision.quantization import layers
from converters.rewrites.affine import as_affine, fold_into_next_conv, fold_into_previous_conv, per_channel

_LOUD = 3  # Times the median channel. Less is not worth a pass over the tensor.
_QUIETEST = 1 / 4  # Likewise. A channel that was silent in calibration may yet speak.
# A positive scale for each channel passes through these.
_COMMUTING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Add")


@dataclass(frozen=True)
class Stream:
    """Tensors that must share their scales, such as those along a residual path, and the nodes between them."""

    values: list[ir.Value]
    inner: set[ir.Node]
    axis: int

    @property
    def sources(self) -> list[ir.Value]:
        return [value for value in self.values if value.producer() not in self.inner]

    def peaks_of(self, x: np.ndarray) -> np.ndarray:
        return np.abs(x).max(axis=tuple({*range(x.ndim)} - {self.axis % x.ndim}), initial=0)


def streams(graph: ir.Graph) -> list[Stream]:
    """Those that some layer reads."""
    found: list[Stream] = []
    taken: set[ir.Value] = set()
    for layer in layers(graph):
        if (start := layer[0].value) not in taken:
            found.append(stream := _around(graph, start) if layer.op_type == "Conv" else Stream([start], set(), -1))
            taken.update(stream.values)
    return found


def balance(graph: ir.Graph, peaks: Mapping[ir.Value, np.ndarray]) -> None:
    """`peaks` has each channel's largest magnitude, for every value of every stream."""
    folds: list[tuple[Replace, ir.Node]] = []
    for stream in streams(graph):
        if (scale := _scale_for(stream, peaks)) is not None:
            folds += [fold for value in stream.values for fold in _divided(graph, stream, value, scale)]
    # Last, since they replace nodes that other streams know; and readers first, for the same reason.
    for fold, raw in sorted(folds, key=lambda item: item[1].op_type == "Mul"):
        try_rule(fold, raw)


def _divided(graph: ir.Graph, stream: Stream, value: ir.Value, scale: np.ndarray) -> list[tuple[Replace, ir.Node]]:
    """Divides a source, and multiplies again for readers outside the stream. Returns how to fold that into layers."""
    g, uses = Builder(), list(value.uses())
    x, is_source = Var(g, value), value.producer() not in stream.inner
    factors = per_channel(scale, x.rank) if stream.axis == 1 else scale
    quiet = x * (1 / factors) if is_source else x
    folds = [(fold_into_previous_conv.replace, raw) for raw in g.nodes]
    restored = x if is_source and not _is_free(x) else quiet * factors
    layer, fold = ("Conv", fold_into_next_conv.replace) if stream.axis == 1 else ("MatMul", _fold_into_next_product)
    for reader, slot in uses:
        if reader.op_type == layer and slot == 0:
            reader.replace_input_with(slot, (quiet * factors).value)
            folds.append((fold, reader))
        else:
            reader.replace_input_with(slot, (quiet if reader in stream.inner else restored).value)
    graphs.insert_after(graph, value, g.nodes)
    return folds


def _scale_for(stream: Stream, peaks: Mapping[ir.Value, np.ndarray]) -> np.ndarray | None:
    if not all(np.isfinite(peaks[value]).all() for value in stream.values):
        return None
    shares = np.max([peaks[value] / (peaks[value].max() or 1) for value in stream.values], axis=0)
    is_free = stream.axis == 1 and all(_is_free(Var(Builder(), value)) for value in stream.sources)
    if not (median := np.median(shares)) or not shares.max() > median * (1 if is_free else _LOUD):
        return None
    # A transformer's loudest channels are so loud that its weights could not take on all of the imbalance.
    return np.maximum(shares / median, _QUIETEST) if is_free else np.sqrt(np.maximum(shares / median, 1))


def _is_free(x: Var) -> bool:
    """Whether a convolution makes it, and so can divide it."""
    return maker(x, "Conv", shared=True) is not None


def _fold_into_next_product(g: Builder, product: Node) -> Var | None:
    affine, weight = as_affine(maker(product[0], "Mul"), -1), product.const(1)
    if not affine or weight is None or weight.ndim != 2:
        return None
    return product.on(affine.x, weight * affine.scale[:, None].astype(np.float32))


def _around(graph: ir.Graph, start: ir.Value) -> Stream:
    stream = Stream([start], set(), 1)
    for value in stream.values:
        for raw in (value.producer(), *value.consumers()):
            if raw is None or raw in stream.inner or raw.op_type not in _COMMUTING or len(raw.outputs) > 1:
                continue
            ends = dict.fromkeys([*raw.inputs[: 2 if raw.op_type == "Add" else 1], raw.outputs[0]])
            if value in ends and all(_is_like(end, start) for end in ends) and raw.graph is graph:
                stream.inner.add(raw)
                stream.values.extend(end for end in ends if end is not None and end not in stream.values)
    return stream


def _is_like(value: ir.Value | None, other: ir.Value) -> bool:
    if value is None or value.const_value is not None or value.is_graph_output():
        return False
    if value.shape is None or other.shape is None or len(value.shape) != len(other.shape):
        return False
    return isinstance(value.shape[1], int) and value.shape[1] == other.shape[1]
