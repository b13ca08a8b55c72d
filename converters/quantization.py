"""Rewrites a float graph to int8. Unlike the other rewrites these change the answer, so only `tune` applies them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from converters import nodes
from converters.builder import Builder, Var
from converters.rewrites.affine import as_affine, weights_of
from converters.rewrites.engine import Node, is_float32, maker, try_rule, users

Ranges = Mapping[str, tuple[float, float]]  # By the name of a value.
Grid = tuple[np.float32, np.uint8]  # The step and the zero point.
_LOUD = 3  # Times the median channel.


def layers(graph: ir.Graph, op_types: Collection[str] = ("Conv", "MatMul")) -> list[Node]:
    """The convolutions and matrix products with constant weights."""
    found = (Node(Builder(), raw) for raw in graph if raw.op_type in op_types and not raw.domain)
    return [node for node in found if _weights(node) is not None]


def name_of(layer: Node) -> str:
    return layer.raw.name or ""


def edges(layer: Node, with_result: bool) -> list[ir.Value]:
    """The tensors that must be 8-bit for the layer to run in integers. ONNX Runtime's Conv wants its result so too."""
    if not with_result or layer.op_type != "Conv":
        return [layer[0].value]
    readers = users(layer.out)
    is_rectified = len(readers) == 1 and readers[0].op_type in ("Relu", "Clip")
    return [layer[0].value, (readers[0] if is_rectified else layer).out.value]


def balance_channels(graph: ir.Graph, peaks: Mapping[str, np.ndarray]) -> None:
    """x @ w = (x / s) @ (s * w). `peaks` has each channel's largest magnitude, for the inputs of matrix products.

    A transformer has a few channels that are far louder than the rest, and would use up the 8 bits. Square roots
    leave half of that imbalance to the weights.
    """

    def balanced(g: Builder, layer: Node) -> Var | None:
        peak = peaks[layer[0].value.name or ""]
        if not np.isfinite(peak).all() or not peak.max() > _LOUD * np.median(peak) > 0:
            return None
        scale = np.sqrt(np.maximum(peak / np.median(peak), 1))
        return layer.on(layer[0] * (1 / scale), layer[1].known("the weights") * scale[:, None])

    for layer in layers(graph, ["MatMul"]):
        try_rule(balanced, layer.raw)


def quantize_static(graph: ir.Graph, ranges: Ranges, keep: Collection[str], with_results: bool) -> None:
    """In the QuantizeLinear and DequantizeLinear form. Layers named in `keep` stay float."""
    chosen = [layer for layer in layers(graph) if name_of(layer) not in keep]
    # Left to itself, ONNX Runtime joins a product with its bias first, and then dequantises the weights at every run.
    products = [(x, _grid(*ranges[x[0].value.name or ""])) for x in chosen if with_results and x.op_type == "MatMul"]
    chosen = [layer for layer in chosen if not with_results or layer.op_type == "Conv"]
    tensors = {value: _grid(*ranges[value.name or ""]) for layer in chosen for value in edges(layer, with_results)}
    if with_results:  # A maximum of 8-bit values is one of them, so the pool needs no grid of its own.
        for raw in graph:
            if raw.op_type == "MaxPool" and raw.inputs[0] in tensors and raw.outputs[0] in tensors:
                tensors[raw.outputs[0]] = tensors[raw.inputs[0]]
    steps = {name_of(layer): tensors[layer[0].value][0] for layer in chosen}
    for value, grid in tensors.items():
        _round_trip(graph, value, *grid)
    for layer in chosen:
        try_rule(functools.partial(_with_int8_weights, step=steps[name_of(layer)]), layer.raw)
    for layer, grid in products:
        _quantize_product(layer, grid)


def quantize_dynamic(graph: ir.Graph, keep: Collection[str]) -> None:
    """Matrix products find their input's range at each run. It is the whole batch's, so rows affect each other."""
    for layer in layers(graph, ["MatMul"]):
        if name_of(layer) not in keep:
            _quantize_product(layer, None)


def _quantize_product(layer: Node, grid: Grid | None) -> None:
    readers = users(layer.out)
    has_bias = len(readers) == 1 and readers[0].op_type == "Add" and as_affine(readers[0], -1)
    try_rule(functools.partial(_integer_product, grid=grid), readers[0].raw if has_bias else layer.raw)


def _weights(node: Node) -> np.ndarray | None:
    if node.op_type == "Conv":
        return found[0] if (found := weights_of(node)) else None
    weight = node.const(1)
    return weight if weight is not None and weight.ndim == 2 and is_float32(node.out) else None


def _grid(low: float, high: float) -> Grid:
    low, high = min(low, 0.0), max(high, 0.0)
    step = (high - low) / 255 or 1.0
    return np.float32(step), np.uint8(round(-low / step))


def _int8(weight: np.ndarray, axis: int, finest: np.ndarray | float = 1e-30) -> tuple[np.ndarray, np.ndarray]:
    """Integers, and a step for each output channel."""
    largest = np.abs(weight).max(axis=tuple(set(range(weight.ndim)) - {axis}))
    steps = np.maximum(largest / 127, finest).astype(np.float32)
    shaped = np.expand_dims(steps, tuple(set(range(weight.ndim)) - {axis}))
    return np.rint(weight / shaped).astype(np.int8), steps


def _round_trip(graph: ir.Graph, value: ir.Value, step: np.float32, zero: np.uint8) -> None:
    g, uses = Builder(), list(value.uses())
    result = g.DequantizeLinear(g.QuantizeLinear(Var(g, value), step, zero), step, zero)
    if producer := value.producer():
        graph.insert_after(producer, g.nodes)
    else:
        graph.insert_before(graph[0], g.nodes)
    for user, slot in uses:
        user.replace_input_with(slot, result.value)


def _with_int8_weights(g: Builder, layer: Node, step: np.float32) -> Var:
    def restored(integers: np.ndarray, steps: np.ndarray, axis: int) -> Var:
        return g.DequantizeLinear(integers, steps, np.zeros(len(steps), integers.dtype), axis=axis)

    if not (weights := weights_of(layer) if layer.op_type == "Conv" else None):
        return layer.on(layer[0], restored(*_int8(layer[1].known("the weights"), 1), 1))
    kernel, bias = weights
    integers, steps = _int8(kernel, 0, np.abs(bias) / step / 2**30 + 1e-20)  # The bias must fit in an int32.
    whole_bias = np.rint(bias / (steps * step)).astype(np.int32)
    return layer.on(layer[0], restored(integers, steps, 0), restored(whole_bias, steps * step, 0))


def _integer_product(g: Builder, node: Node, grid: Grid | None) -> Var | None:
    shift = as_affine(node, -1) if node.op_type == "Add" else None
    product = maker(shift.x, "MatMul") if shift else node
    if product is None:
        return None
    integers, steps = _int8(product[1].known("the weights"), 1)
    bias = shift and nodes.constant(np.broadcast_to(shift.bias, len(steps)).astype(np.float32))
    if grid is None:
        return g.DynamicQuantizeMatMul(product[0], integers, steps, None, bias, domain="com.microsoft")
    step, zero = grid
    x = g.QuantizeLinear(product[0], step, zero)
    return g.MatMulIntegerToFloat(x, integers, step, steps, zero, None, bias, domain="com.microsoft")
