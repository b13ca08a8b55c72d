"""Recognises activations and norms that models spell out in arithmetic, so that they fuse."""

from __future__ import annotations

import math

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, is_float32, maker, near, rule, same, users
from converters.rewrites.affine import as_affine

_SIXTH = 1 / 6
_EXACT_IN_FLOAT32 = 2**24
_MANY_CLASSES = 64


def _scalar_chain(x: Var) -> tuple[Var, float, float]:
    """(source, scale, bias) such that x = source * scale + bias."""
    scale, bias = 1.0, 0.0
    while (step := as_affine(maker(x, "Add", "Sub", "Mul", "Div"))) and step.scale.size == step.bias.size == 1:
        x, scale, bias = step.x, scale * step.scale.item(), bias + scale * step.bias.item()
    return x, scale, bias


def _factors(x: Var, top: bool = True) -> tuple[list[Var], float]:
    """The tensors and the number whose product is x."""
    node = maker(x, "Mul", "Div", shared=top)
    if x.const is not None and x.const.size == 1:
        return [], x.const.item()
    if node is None or (node.op_type == "Div" and (node[1].const is None or not node[1].const.all())):
        return [x], 1.0
    (left, first), (right, second) = _factors(node[0], False), _factors(node[1], False)
    if node.op_type == "Div":
        return ([x], 1.0) if right else (left, first / second)
    return left + right, first * second


def _gated(node: Node) -> list[tuple[Var, Var, float]]:
    """Each way to read the node as x * gate * number."""
    if not is_float32(node.out):
        return []
    tensors, number = _factors(node.out)
    if len(tensors) != 2 or any(item.value.shape is None or item.rank != node.out.rank for item in tensors):
        return []
    return [(tensors[0], tensors[1], number), (tensors[1], tensors[0], number)]


def _close(*pairs: tuple[float, float]) -> bool:
    return all(math.isclose(got, want, rel_tol=1e-6) for got, want in pairs)


@rule("Mul", "Div")
def recognize_hard_swish(g: Builder, node: Node) -> Var | None:
    """x * clip(x + 3, 0, 6) / 6, or x * hard_sigmoid(x)."""
    for x, gate, number in _gated(node):
        if hard := maker(gate, "HardSigmoid"):
            slope, offset = hard.attrs.get("alpha", 0.2), hard.attrs.get("beta", 0.5)
            if same(hard[0], x) and _close((slope, _SIXTH), (offset, 0.5), (number, 1)):
                return g.HardSwish(x)
        if (clip := maker(gate, "Clip")) and clip.optional(1) is not None and clip.optional(2) is not None:
            shift = maker(clip[0], "Add")
            shifted = shift and any(same(a, x) and near(b, 3) for a, b in shift.either_way())
            if shifted and near(clip[1], 0) and near(clip[2], 6) and _close((number, _SIXTH)):
                return g.HardSwish(x)
    return None


@rule("Mul", "Div")
def recognize_gelu(g: Builder, node: Node) -> Var | None:
    """x * (1 + erf(x / sqrt 2)) / 2, or with tanh(sqrt(2 / pi) * (x + 0.044715 x^3)) for the erf."""
    for x, gate, number in _gated(node):
        curve, scale, bias = _scalar_chain(gate)
        if not _close((scale * number, 0.5), (bias * number, 0.5)) or not (inner := maker(curve, "Erf", "Tanh")):
            continue
        argument, slope = _factors(inner[0])
        if inner.op_type == "Erf" and len(argument) == 1 and same(argument[0], x) and _close((slope, 0.5**0.5)):
            return g.Gelu(x)
        if inner.op_type == "Tanh" and len(argument) == 1 and _close((slope, (2 / math.pi) ** 0.5)):
            total = maker(argument[0], "Add")
            if total and any(same(a, x) and _is_cubic_term(b, x) for a, b in total.either_way()):
                return g.Gelu(x, approximate="tanh")
    return None


def _is_cubic_term(term: Var, x: Var) -> bool:
    tensors, number = _factors(term)
    power = maker(tensors[0], "Pow") if len(tensors) == 1 else None
    cubed = (same(power[0], x) and near(power[1], 3)) if power else [same(t, x) for t in tensors] == [True] * 3
    return cubed and _close((number, 0.044715))


@rule("Div")
def recognize_layer_norm(g: Builder, node: Node) -> Var | None:
    """(x - mean) / sqrt(mean of its square + epsilon), over the last axis. Exporters before opset 17 spell it so."""
    centring, root = maker(node[0], "Sub", shared=True), maker(node[1], "Sqrt")
    total = root and maker(root[0], "Add")
    if not centring or not total or not is_float32(node.out) or not (features := node.out.shape[-1]):
        return None
    epsilon, square = total.const(1), maker(_averaged(total[0]), "Mul")
    if epsilon is None or epsilon.size != 1 or not square or not same(_averaged(centring[1]), centring[0]):
        return None
    if not same(square[0], node[0]) or not same(square[1], node[0]):
        return None
    return g.LayerNormalization(centring[0], np.ones(features, np.float32), epsilon=float(epsilon.item()))


def _averaged(x: Var) -> Var | None:
    """What `x` is the mean of, over the last axis."""
    mean = maker(x, "ReduceMean")
    if not mean or (axes := mean.const(1)) is None or not mean.attrs.get("keepdims", 1):
        return None
    return mean[0] if (axes.ravel() % x.rank).tolist() == [x.rank - 1] else None


@rule("Add")
def merge_residual_gate(g: Builder, node: Node) -> Var | None:
    """x + x * gate = x * (gate + 1), where the gate is one number for each channel."""
    for x, gated in node.either_way():
        for factor, gate in product.either_way() if (product := maker(gated, "Mul")) else ():
            if same(factor, x) and is_float32(gate) and gate.rank > 2 and set(gate.shape[2:]) == {1}:
                return x * (gate + np.float32(1))
    return None


@rule("Softmax")
def softmax_over_planes(g: Builder, node: Node) -> Var | None:
    """For an inner axis ONNX Runtime transposes, and then pays a call for each pixel's few classes."""
    x, axis = node[0], node.attrs.get("axis", -1)
    if not is_float32(x) or axis % x.rank == x.rank - 1 or (x.shape[axis] or _MANY_CLASSES) >= _MANY_CLASSES:
        return None
    powers = g.Exp(x - g.ReduceMax(x, [axis]))
    # A product with ones is ten times as fast as ReduceSum over an inner axis.
    axis, classes = axis % x.rank, x.shape[axis]
    planes = powers.reshape(x.sizes(0, axis + 1), g.ReduceProd(x.sizes(axis + 1)))
    total = g.const(np.ones((1, classes or 0), np.float32)) @ planes
    return powers * g.Reciprocal(total).reshape(x.sizes(0, axis), 1, x.sizes(axis + 1))


@rule("Reshape")
def softmax_without_flattening(g: Builder, node: Node) -> Var | None:
    """As ONNX's converter spells a softmax from before opset 13."""
    softmax, sizes = maker(node[0], "Softmax"), maker(node[1], "Shape", shared=True)
    flatten = softmax and maker(softmax[0], "Flatten")
    if not softmax or not flatten or not sizes or sizes.attrs or not same(sizes[0], x := flatten[0]):
        return None
    is_last = flatten.attrs.get("axis", 1) in (-1, x.rank - 1) and softmax.attrs.get("axis", -1) in (-1, 1)
    return softmax.on(x, axis=-1) if is_last else None


@rule("ArgMax")
def labels_through_floats(g: Builder, node: Node) -> Var | None:
    """Our kernels can then find them, without the scores ever leaving the cache."""
    classes = node[0].shape[node.attrs.get("axis", 0)]
    if not is_float32(node[0]) or not classes or classes > _EXACT_IN_FLOAT32:
        return None
    if all(user.op_type == "Cast" and is_float32(user.out) for user in users(node.out)):
        return None
    return node.on().astype(np.float32).astype(np.int64)


@rule("Pow")
def square_as_product(g: Builder, node: Node) -> Var | None:
    exponent = node.const(1)
    is_square = exponent is not None and exponent.size == 1 and exponent.item() == 2
    return node[0] * node[0] if is_square and is_float32(node.out) and node[0].rank == node.out.rank else None


RULES = [
    softmax_without_flattening,
    recognize_layer_norm,
    recognize_hard_swish,
    recognize_gelu,
    merge_residual_gate,
    square_as_product,
]
