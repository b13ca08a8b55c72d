"""Treats a transformer's tokens as the pixels of an image, so that its linear layers become 1x1 convolutions.

ONNX Runtime's blocked convolution is about a quarter faster than its matrix product.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.rewrites.affine import AFFINE_OPS, as_affine, per_channel
from converters.rewrites.blocked.layout import ACTIVATIONS
from converters.rewrites.blocked.tensor import CHANNELS_FIRST, CHANNELS_LAST
from converters.rewrites.engine import Node, is_float32, is_live, maker, rule, users
from converters.rewrites.sizes import Sizes

MIN_FEATURES = 64  # For narrower layers, changing the layout costs more than it gains.
_NEVER_EMPTYING = (
    *ACTIVATIONS, *AFFINE_OPS, "MaxPool", "AveragePool", "Concat", "Resize", "DepthToSpace", "Reshape", "Transpose",
    "Squeeze", "Unsqueeze", "LayerNormalization",
)  # fmt: skip


@dataclass(frozen=True)
class _Image:
    """`value` is [N, C, H, W], and its pixels are in order the rows of a tensor of shape [*leading, C]."""

    value: ir.Value
    leading: ir.Value

    def as_tokens(self, g: Builder, features: int) -> Var:
        return Var(g, self.value).transpose(*CHANNELS_LAST).reshape(Var(g, self.leading), features)


class TokensAsPixels:
    """Replaces nodes one by one, in order, by their form on the image and a way back."""

    def __init__(self) -> None:
        self._twins: dict[ir.Value, _Image] = {}
        self._entered: dict[ir.Value, _Image] = {}

    def __call__(self, g: Builder, node: Node) -> Var | None:
        if node.op_type == "Shape" and (twin := self._twins.get(node[0].value)):
            sizes = g.ints(Var(g, twin.leading), node[0].shape[-1])
            return sizes[node.attrs.get("start") : node.attrs.get("end")]
        if not is_float32(node.out) or node.out.rank < 2 or not (features := node.out.shape[-1]):
            return None
        if node.op_type == "MatMul":
            image = self._linear(g, node)
        elif node.op_type == "Transpose":
            image = _from_feature_map(g, node)
        else:
            image = self._elementwise(g, node) if node.op_type in (*ACTIVATIONS, *AFFINE_OPS) else None
        if image is None:
            return None
        result = image.as_tokens(g, features)
        self._twins[result.value] = image
        return result

    def _linear(self, g: Builder, node: Node) -> _Image | None:
        x, weight = node[0], node.const(1)
        # Each layer that shares a weight would get its own copy.
        if weight is None or weight.ndim != 2 or len(users(node[1])) > 1:
            return None
        if (image := self._twins.get(x.value)) is None:
            if min(weight.shape) < MIN_FEATURES:
                return None
            image = self._entered.get(x.value)
            if image is None or not all(is_live(Var(g, value)) for value in (image.value, image.leading)):
                image = self._entered[x.value] = _as_one_row(g, x, len(weight))
        return replace(image, value=g.Conv(Var(g, image.value), weight.T[:, :, None, None]).value)

    def _elementwise(self, g: Builder, node: Node) -> _Image | None:
        images = [self._twins.get(x.value) for x in node.inputs if x is not None and x.const is None]
        if not images or not (first := images[0]) or any(not x or x.leading is not first.leading for x in images):
            return None
        is_pair = len(images) == 2 and node.op_type in ("Add", "Sub", "Mul")
        if node.op_type in AFFINE_OPS and not is_pair and (len(node.inputs) > 2 or not as_affine(node, -1)):
            return None

        def operand(x: Var) -> Var | np.ndarray:
            return Var(g, self._twins[x.value].value) if x.const is None else per_channel(x.const, 4)

        return replace(first, value=node.on(*(x if x is None else operand(x) for x in node.inputs)).value)


def _as_one_row(g: Builder, x: Var, features: int) -> _Image:
    """All rows of the batch share one pass over the weights. Conv takes an empty batch, but not an empty image."""
    is_empty = g.const(False) if None not in x.shape and 0 not in x.shape else g.Equal(g.Size(x), 0)
    row = g.Reshape(x, g.Where(is_empty, g.const([0, 1, 1, features]), [1, 1, -1, features]), allowzero=1)
    return _Image(row.hint([None, 1, None, features]).transpose(*CHANNELS_FIRST).value, x.sizes(0, -1).value)


def _from_feature_map(g: Builder, node: Node) -> _Image | None:
    """[N, C, H, W] turned into [N, H, W, C] or [N, H * W, C]."""
    order = tuple(node.attrs["perm"])
    if order == CHANNELS_LAST and maker(node[0], "Conv", shared=True):
        return _Image(node[0].value, g.ints(node[0].size(0), node[0].sizes(2)).value)
    flat = maker(node[0], "Reshape", "Squeeze") if order == (0, 2, 1) else None
    if not flat or flat[0].rank != 4 or not _keeps_batch_and_channels(flat) or not _has_pixels(flat[0]):
        return None
    x = flat[0]
    return _Image(x.value, g.ints(x.sizes(0, 1), x.sizes(2, 3) * x.sizes(3)).value)


def _has_pixels(x: Var) -> bool:
    """Conv takes no empty image, so a map that comes from one has pixels."""
    if all(x.shape[2:]):
        return True
    while step := maker(x, *_NEVER_EMPTYING, shared=True):
        x = next((item for item in step.inputs if item is not None and item.const is None), step[0])
    return maker(x, "Conv", "ConvTranspose", shared=True) is not None


@rule("Reshape")
def tokens_as_feature_map(g: Builder, node: Node) -> Var | None:
    """[N, H * W, C] to [N, C, H, W] by way of [N, H, W, C], which is one step from the blocked layout."""
    swap = maker(node[0], "Transpose")
    if not swap or tuple(swap.attrs["perm"]) != (0, 2, 1) or not is_float32(node.out) or node.out.rank != 4:
        return None
    if not _keeps_batch_and_channels(node) or not any(user.op_type in ("Conv", "Resize") for user in users(node.out)):
        return None
    target, channels = node[1], node.out.shape[1]
    pixels = node.on(swap[0], g.ints(target[:1], target[2:], channels))
    return pixels.hint([None, None, None, channels]).transpose(*CHANNELS_FIRST)


def _keeps_batch_and_channels(reshape: Node) -> bool:
    sizes, x, y = Sizes(), reshape[0], reshape.out
    if reshape.op_type == "Squeeze":
        return (axes := reshape.const(1)) is not None and axes.item() % x.rank > 1
    return x.shape[1] is not None and x.shape[1] == y.shape[1] and sizes.of(x, 0) == sizes.of(y, 0)
