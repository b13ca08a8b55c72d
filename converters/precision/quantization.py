"""Puts the layers of a float graph into integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from converters.graph import graphs
from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, is_float32, maker, try_rule, users
from converters.precision.rounding import Moments, Rounded, round_weights
from converters.rewrites.affine import as_affine, weights_of

Ranges = Mapping[str, tuple[float, float]]  # By the name of a value.
Weights = Mapping[str, Rounded]  # By the name of a layer.
Grid = tuple[np.float32, np.uint8]  # The step and the zero point.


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


def sample_rows(layer: Node, x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray | None:
    """Some of the rows that the layer multiplies by its matrix, for the input `x`. None for a grouped convolution."""
    if layer.attrs.get("group", 1) != 1 or not x.size:
        return None
    if layer.op_type == "MatMul":
        rows = x.reshape(-1, x.shape[-1])
        return rows[rng.permutation(len(rows))[:count]]
    window = layer[1].known("the kernel").shape[2:]
    dilations = layer.attrs.get("dilations", [1] * len(window))
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilations)]
    padded = np.pad(x, [(0, 0), (0, 0), *((span // 2, (span - 1) // 2) for span in spans)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, [1, x.shape[1], *spans])[:, 0]
    windows = windows[(slice(None),) * (x.ndim + 1) + tuple(slice(None, None, step) for step in dilations)]
    places = windows.shape[: x.ndim - 1]
    chosen = windows[np.unravel_index(rng.permutation(math.prod(places))[:count], places)]
    return chosen.reshape(len(chosen), -1)


def rounded(layer: Node, moments: Moments | None, ranges: Ranges) -> Rounded:
    if not (weights := weights_of(layer) if layer.op_type == "Conv" else None):
        return round_weights(layer[1].known("the weights"), moments)
    (kernel, bias), (step, _) = weights, _input_grid(layer, ranges)
    finest = np.abs(bias) / step / 2**30 + 1e-20  # The bias must fit in an int32.
    return round_weights(kernel.reshape(len(kernel), -1).T, moments, finest)


def quantize_static(graph: ir.Graph, weights: Weights, ranges: Ranges, with_results: bool) -> None:
    """In the QuantizeLinear and DequantizeLinear form. Layers that `weights` lacks stay float."""
    chosen = [layer for layer in layers(graph) if name_of(layer) in weights]
    grids = {name_of(layer): _input_grid(layer, ranges) for layer in chosen}
    # Left to itself, ONNX Runtime joins a product with its bias first, and then dequantises the weights at every run.
    products = [layer for layer in chosen if with_results and layer.op_type == "MatMul"]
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
        name = name_of(layer)
        try_rule(functools.partial(_with_int8_weights, weights=weights[name], step=steps[name]), layer.raw)
    for layer in products:
        _quantize_product(layer, weights[name_of(layer)], grids[name_of(layer)])


def quantize_dynamic(graph: ir.Graph, weights: Weights) -> None:
    """Matrix products find their input's range at each run. It is the whole batch's, so rows affect each other."""
    for layer in layers(graph, ["MatMul"]):
        if name_of(layer) in weights:
            _quantize_product(layer, weights[name_of(layer)], None)


def _quantize_product(layer: Node, weights: Rounded, grid: Grid | None) -> None:
    readers = users(layer.out)
    has_bias = len(readers) == 1 and readers[0].op_type == "Add" and as_affine(readers[0], -1)
    rule = functools.partial(_integer_product, weights=weights, grid=grid)
    try_rule(rule, readers[0].raw if has_bias else layer.raw)


def _weights(node: Node) -> np.ndarray | None:
    if node.op_type == "Conv":
        return found[0] if (found := weights_of(node)) else None
    weight = node.const(1)
    return weight if weight is not None and weight.ndim == 2 and is_float32(node.out) else None


def _grid(low: float, high: float) -> Grid:
    low, high = min(low, 0.0), max(high, 0.0)
    step = (high - low) / 255 or 1.0
    return np.float32(step), np.uint8(round(-low / step))


def _input_grid(layer: Node, ranges: Ranges) -> Grid:
    return _grid(*ranges[layer[0].value.name or ""])


def _round_trip(graph: ir.Graph, value: ir.Value, step: np.float32, zero: np.uint8) -> None:
    g, uses = Builder(), list(value.uses())
    result = g.DequantizeLinear(g.QuantizeLinear(Var(g, value), step, zero), step, zero)
    graphs.insert_after(graph, value, g.nodes)
    for user, slot in uses:
        user.replace_input_with(slot, result.value)


def _with_int8_weights(g: Builder, layer: Node, weights: Rounded, step: np.float32) -> Var:
    def restored(integers: np.ndarray, steps: np.ndarray, axis: int) -> Var:
        return g.DequantizeLinear(integers, steps, np.zeros(len(steps), integers.dtype), axis=axis)

    if not (exact := weights_of(layer) if layer.op_type == "Conv" else None):
        return layer.on(layer[0], restored(weights.integers, weights.steps, 1)) + weights.shift.astype(np.float32)
    kernel, bias_steps = weights.integers.T.reshape(exact[0].shape), weights.steps * step
    bias = np.rint((exact[1] + weights.shift) / bias_steps).astype(np.int32)
    return layer.on(layer[0], restored(kernel, weights.steps, 0), restored(bias, bias_steps, 0))


def _integer_product(g: Builder, node: Node, weights: Rounded, grid: Grid | None) -> Var | None:
    shift = as_affine(node, -1) if node.op_type == "Add" else None
    product = maker(shift.x, "MatMul") if shift else node
    if product is None:
        return None
    bias = (weights.shift + (shift.bias if shift else 0)).astype(np.float32)
    if grid is None:
        return g.DynamicQuantizeMatMul(product[0], weights.integers, weights.steps, None, bias, domain="com.microsoft")
    step, zero = grid
    x = g.QuantizeLinear(product[0], step, zero)
    return g.MatMulIntegerToFloat(x, weights.integers, step, weights.steps, zero, None, bias, domain="com.microsoft")
