"""Folds constant scales, biases and batch norms into the convolutions and matrix products beside them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.kinds import AFFINE, ARITHMETIC
from converters.graph.matching import Node, is_float32, maker, rule, users


@dataclass(frozen=True)
class Affine:
    """x * scale + bias, with one float64 value in each, or one for each index of the channel axis."""

    x: Var
    scale: np.ndarray
    bias: np.ndarray

    def for_channels(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(self.scale, count), np.broadcast_to(self.bias, count)


def as_affine(node: Node | None, axis: int = 1) -> Affine | None:
    """The node as an affine map along `axis`, if it is one and keeps its operand's shape."""
    if node is None or not is_float32(node.out):
        return None
    if node.op_type == "BatchNormalization":
        return _batch_norm(node) if axis % node.out.rank == 1 else None
    for position in (1,) if node.op_type == "Div" else (1, 0):
        x, values = node[1 - position], _along_axis(node[1 - position], node.const(position), axis)
        if values is None or (node.op_type == "Div" and not values.all()):
            continue
        one, zero = np.ones(1), np.zeros(1)
        if node.op_type == "Sub":
            return Affine(x, one, -values) if position else Affine(x, -one, values)
        if node.op_type == "Add":
            return Affine(x, one, values)
        return Affine(x, values if node.op_type == "Mul" else 1 / values, zero)
    return None


def per_channel(values: np.ndarray, rank: int) -> np.ndarray:
    """As a float32 constant that broadcasts along axis 1, or as a scalar."""
    return values.astype(np.float32).reshape([] if values.size == 1 else [-1] + [1] * (rank - 2))


def weights_of(conv: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """A convolution's constant kernel and bias."""
    kernel, bias = conv.const(1), conv.const(2)
    if kernel is None or not is_float32(conv.out) or (bias is None and conv.optional(2) is not None):
        return None
    channels = kernel.shape[0] if conv.op_type == "Conv" else kernel.shape[1] * conv.attrs.get("group", 1)
    return kernel, np.zeros(channels) if bias is None else bias.astype(np.float64)


def is_padded(node: Node) -> bool:
    return any(node.attrs.get("pads", ())) or node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID")


@rule(*AFFINE)
def fold_into_previous_conv(g: Builder, node: Node) -> Var | None:
    """conv(x, w, c) * s + b = conv(x, w * s, c * s + b)"""
    affine = as_affine(node)
    conv = affine and maker(affine.x, "Conv", "ConvTranspose")
    if not affine or not conv or not (weights := weights_of(conv)):
        return None
    kernel, bias = weights
    scale, shift = affine.for_channels(len(bias))
    if conv.op_type == "Conv":
        kernel = _scaled(kernel, scale, (len(bias), -1), (-1, 1))
    else:
        groups = conv.attrs.get("group", 1)
        kernel = _scaled(kernel, scale, (groups, len(kernel) // groups, kernel.shape[1], -1), (groups, 1, -1, 1))
    return _with_weights(conv, conv[0], kernel, bias * scale + shift)


@rule("Conv")
def fold_into_next_conv(g: Builder, conv: Node) -> Var | None:
    """conv(x * s + b, w) = conv(x, w * s) + sum(w * b). Padding is not shifted, so there only the scale can go."""
    source = maker(conv[0], *AFFINE, shared=True)
    affine, weights = as_affine(source), weights_of(conv)
    if not affine or not weights or any(user.op_type != "Conv" for user in users(conv[0])):
        return None
    kernel, bias = weights
    groups = conv.attrs.get("group", 1)
    scale, shift = affine.for_channels(groups * kernel.shape[1])
    x = affine.x
    if shift.any() and is_padded(conv):
        # x * s + b = (x + b / s) * s, which saves one pass of the two.
        inner = as_affine(maker(x, "Mul", "Div", shared=True)) if (scale == 1).all() else Affine(x, affine.scale, shift)
        if not inner or not _is_tame(inner.scale):
            return None
        scale, shift = inner.for_channels(len(scale))[0], np.zeros_like(scale)
        x = inner.x + per_channel(affine.bias / inner.scale, x.rank)
    grouped = (groups, len(kernel) // groups, kernel.shape[1], -1)
    gained = np.einsum("goik,gi->go", kernel.reshape(grouped), shift.reshape(groups, -1)).ravel() if shift.any() else 0
    return _with_weights(conv, x, _scaled(kernel, scale, grouped, (groups, 1, -1, 1)), bias + gained)


@rule(*ARITHMETIC)
def fold_into_layer_norm(g: Builder, node: Node) -> Var | None:
    affine = as_affine(node, -1)
    norm = affine and maker(affine.x, "LayerNormalization")
    if not affine or not norm or norm.attrs.get("axis", -1) != -1 or (scale := norm.const(1)) is None:
        return None
    if (shift := np.zeros(1) if norm.optional(2) is None else norm.const(2)) is None:
        return None
    parameters = np.broadcast_arrays(scale * affine.scale, shift * affine.scale + affine.bias)
    return norm.on(norm[0], *(values.astype(np.float32) for values in parameters))


@rule("Conv")
def fold_padding_into_conv(g: Builder, conv: Node) -> Var | None:
    pad = maker(conv[0], "Pad")
    if not pad or (amounts := pad.const(1)) is None or pad.optional(3) is not None or "auto_pad" in conv.attrs:
        return None
    value = np.zeros(1) if pad.optional(2) is None else pad.const(2)
    amounts = amounts.reshape(2, -1)
    if pad.attrs.get("mode", "constant") != "constant" or value is None or value.any():
        return None
    if amounts[:, :2].any() or amounts.min() < 0:
        return None
    return conv.on(pad[0], pads=(amounts[:, 2:].ravel() + conv.attrs.get("pads", 0)).tolist())


@rule("GlobalAveragePool", "AveragePool")
def pool_before_affine(g: Builder, pool: Node) -> Var | None:
    """An average commutes with an affine map, which then has less to do, or a convolution to fold into."""
    source = maker(pool[0], *AFFINE)
    affine = as_affine(source)
    if not source or not affine or is_padded(pool) or pool.attrs.get("ceil_mode"):
        return None
    pooled = pool.on(affine.x)
    return source.on(*(pooled if item is not None and item.value is affine.x.value else item for item in source.inputs))


@rule(*AFFINE)
def fold_into_previous_matmul(g: Builder, node: Node) -> Var | None:
    """(x @ w + c) * s + b = x @ (w * s) + (c * s + b)"""
    outer = as_affine(node, -1)
    inner = outer and as_affine(maker(outer.x, "Add"), -1)
    product = outer and maker(inner.x if inner else outer.x, "MatMul")
    if not outer or not product or (weight := product.const(1)) is None or weight.ndim != 2:
        return None
    if not inner and (outer.scale == 1).all():
        return None
    bias = (inner.bias if inner else 0) * outer.scale + outer.bias
    result = product[0] @ _scaled(weight, outer.scale, weight.shape, (1, -1))
    return result + np.broadcast_to(bias, weight.shape[1]).astype(np.float32) if bias.any() else result


def _batch_norm(node: Node) -> Affine | None:
    statistics = [node.const(index) for index in range(1, 5)]
    if any(item is None for item in statistics) or node.attrs.get("training_mode"):
        return None
    gamma, beta, mean, variance = np.array(statistics, np.float64)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return Affine(node[0], scale, beta - mean * scale) if np.isfinite(scale).all() else None


def _along_axis(x: Var, values: np.ndarray | None, axis: int) -> np.ndarray | None:
    if values is None or x.const is not None or not is_float32(x) or x.rank < max(values.ndim, 2):
        return None
    shape = (1,) * (x.rank - values.ndim) + values.shape
    if values.size != 1 and not values.size == shape[axis] == x.shape[axis]:
        return None
    return values.astype(np.float64).ravel() if np.isfinite(values).all() else None


def _is_tame(scale: np.ndarray) -> bool:
    """Safe to divide a bias by."""
    return bool((np.abs(scale) > 1e-12).all())


def _scaled(
    kernel: np.ndarray, scale: np.ndarray, layout: tuple[int, ...], scale_layout: tuple[int, ...]
) -> np.ndarray:
    if (scale == 1).all():
        return kernel
    return (kernel.reshape(layout) * scale.reshape(scale_layout).astype(np.float32)).reshape(kernel.shape)


def _with_weights(conv: Node, x: Var, kernel: np.ndarray, bias: np.ndarray) -> Var | None:
    unchanged = kernel is conv.const(1)
    if not unchanged and not np.isfinite(kernel).all():
        return None
    return conv.on(x, conv[1] if unchanged else kernel, bias.astype(np.float32))


RULES = [
    fold_into_previous_conv,
    fold_into_previous_matmul,
    fold_into_layer_norm,
    fold_padding_into_conv,
    pool_before_affine,
]
