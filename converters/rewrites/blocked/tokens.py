"""Treats a transformer's tokens as the pixels of an image, so that its linear layers become 1x1 convolutions.

ONNX Runtime's blocked convolution is about a quarter faster than its matrix product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.rewrites.affine import AFFINE_OPS, as_affine, per_channel
from converters.rewrites.blocked.layout import ACTIVATIONS
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import CHANNELS_FIRST, CHANNELS_LAST
from converters.rewrites.engine import Node, is_float32, is_live, maker, rule, users
from converters.rewrites.sizes import Sizes

MIN_FEATURES = 64  # For narrower layers, changing the layout costs more than it gains.
_MAP_READERS = ("Conv", "Resize", "Concat", "Add", "MaxPool", "AveragePool", "GlobalAveragePool")
_NEVER_EMPTYING = (
    *ACTIVATIONS, *AFFINE_OPS, "MaxPool", "AveragePool", "Concat", "Resize", "DepthToSpace", "Reshape", "Transpose",
    "Squeeze", "Unsqueeze", "LayerNormalization",
)  # fmt: skip


@dataclass(frozen=True)
class _Image:
    """`value` is [N, C, H, W], and its pixels are in order the rows of a tensor of shape [*leading, C]."""

    value: ir.Value
    leading: ir.Value
    keeps_batch: bool = True  # N is the first of `leading`. Otherwise all the rows are in one image.

    def as_tokens(self, g: Builder, features: int) -> Var:
        return Var(g, self.value).transpose(*CHANNELS_LAST).reshape(Var(g, self.leading), features)

    def as_column(self, g: Builder, features: int) -> Var:
        """[N, C, T, 1] for tokens [N, T, C], which broadcasts as they do."""
        return self.with_sides(g, features, Var(g, self.leading)[1:], 1)

    def with_sides(self, g: Builder, features: int, height: Var, width: Var | int) -> Var:
        image = Var(g, self.value)
        return image.reshape(image.sizes(0, 1), features, height, width)


class TokensAsPixels:
    """Replaces nodes one by one, in order, by their form on the image and a way back."""

    def __init__(self) -> None:
        self._twins: dict[ir.Value, _Image] = {}
        self._entered: dict[ir.Value, _Image] = {}
        self._handlers: dict[str, Callable[[Builder, Node], _Image | None]] = {
            "MatMul": self._linear,
            "Transpose": _from_feature_map,
            "LayerNormalization": self._layer_norm,
            **dict.fromkeys((*ACTIVATIONS, *AFFINE_OPS), self._elementwise),
        }

    def __call__(self, g: Builder, node: Node) -> Var | None:
        if node.op_type == "Shape" and (twin := self._twins.get(node[0].value)):
            sizes = g.ints(Var(g, twin.leading), node[0].shape[-1])
            return sizes[node.attrs.get("start") : node.attrs.get("end")]
        if node.op_type == "Transpose" and tuple(node.attrs["perm"]) == CHANNELS_FIRST:
            return self._to_feature_map(g, node)
        if not is_float32(node.out) or node.out.rank < 2 or not (features := node.out.shape[-1]):
            return None
        handler = self._handlers.get(node.op_type)
        if not handler or not (image := handler(g, node)):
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
            is_by_image = x.rank == 3 and self._joins_an_image(node.out)
            if min(weight.shape) < MIN_FEATURES and not is_by_image:
                return None
            image = self._entered.get(x.value)
            if image is None or not all(is_live(Var(g, value)) for value in (image.value, image.leading)):
                image = self._entered[x.value] = _as_columns(g, x, len(weight), is_by_image)
        return replace(image, value=g.Conv(Var(g, image.value), weight.T[:, :, None, None]).value)

    def _joins_an_image(self, x: Var) -> bool:
        """Whether `x`, perhaps after a bias, is added to the tokens of a feature map."""
        sums = [node for node in users(x) if node.op_type == "Add"]
        sums += [node for first in sums for node in users(first.out) if node.op_type == "Add"]
        images = (self._twins.get(item.value) for node in sums for item in (node[0], node[1]))
        return any(image and image.keeps_batch for image in images)

    def _elementwise(self, g: Builder, node: Node) -> _Image | None:
        operands = [x for x in node.inputs if x is not None and x.const is None]
        images = [image for x in operands if (image := self._twins.get(x.value))]
        if not images or len(images) != len(operands):
            return None
        is_pair = len(images) == 2 and node.op_type in ("Add", "Sub", "Mul")
        if node.op_type in AFFINE_OPS and not is_pair and (len(node.inputs) > 2 or not as_affine(node, -1)):
            return None
        if any(image.leading is not images[0].leading for image in images):
            if not is_pair or not all(image.keeps_batch and x.rank == 3 for image, x in zip(images, operands)):
                return None
            result = node.on(*(image.as_column(g, x.shape[2] or 0) for image, x in zip(images, operands)))
            return _Image(result.value, g.ints(result.sizes(0, 1), result.sizes(2, 3)).value)

        def operand(x: Var) -> Var | np.ndarray:
            return Var(g, self._twins[x.value].value) if x.const is None else per_channel(x.const, 4)

        return replace(images[0], value=node.on(*(x if x is None else operand(x) for x in node.inputs)).value)

    def _layer_norm(self, g: Builder, node: Node) -> _Image | None:
        """Spelt out, since ONNX Runtime's own needs the plain layout, and pays for each row."""
        image, features = self._twins.get(node[0].value), node.out.shape[-1] or 0
        scale, shift = node.const(1), np.zeros(1) if node.optional(2) is None else node.const(2)
        if not image or scale is None or shift is None or features % block_size() or len(node.raw.outputs) > 1:
            return None
        if node.attrs.get("axis", -1) % node.out.rank != node.out.rank - 1 or max(scale.ndim, shift.ndim) > 1:
            return None
        x = Var(g, image.value)
        centred = x - g.ReduceMean(x, [1])
        normal = centred / g.Sqrt(g.ReduceMean(centred * centred, [1]) + node.attrs.get("epsilon", 1e-5))
        statistics = (np.full(features, values, np.float32) for values in (scale, shift, 0, 1))
        return replace(image, value=g.BatchNormalization(normal, *statistics, epsilon=0.0).value)

    def _to_feature_map(self, g: Builder, node: Node) -> Var | None:
        """Tokens, perhaps reshaped to [N, H, W, C], turned into [N, C, H, W]."""
        x, features = node[0], node.out.shape[1] or 0
        if image := self._twins.get(x.value):
            return Var(g, image.value) if image.keeps_batch else None
        reshape = maker(x, "Reshape", shared=True)
        if not reshape or not (image := self._twins.get(reshape[0].value)) or not image.keeps_batch:
            return None
        sizes = Sizes()
        target = sizes.held_in(reshape[1])
        if not target or reshape[0].shape[-1] != features or sizes.of(x, 0) != sizes.of(reshape[0], 0):
            return None
        if 0 in target[reshape[0].rank - 1 : 3]:  # It would copy the number of features.
            return None
        sides = [Var(g, image.leading)[axis] if target[axis] == 0 else reshape[1][axis] for axis in (1, 2)]
        return image.with_sides(g, features, *sides)


def _as_columns(g: Builder, x: Var, features: int, keeps_batch: bool) -> _Image:
    """Threads share out an image by its rows. In one image, the whole batch shares a pass over the weights."""
    leading = x.sizes(0, -1)
    shape = g.ints(leading, 1, features) if keeps_batch else g.const([1, -1, 1, features])
    if None in x.shape or 0 in x.shape:  # Conv takes an empty batch, but not an empty image.
        shape = g.Where(g.Equal(g.ReduceProd(leading), 0), g.const([0, 1, 1, features]), shape)
    column = g.Reshape(x, shape, allowzero=1).hint([None, None, 1, features])
    return _Image(column.transpose(*CHANNELS_FIRST).value, leading.value, keeps_batch)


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
    if not _keeps_batch_and_channels(node) or not any(user.op_type in _MAP_READERS for user in users(node.out)):
        return None
    target, channels = node[1], node.out.shape[1]
    pixels = node.on(swap[0], g.ints(target[:1], target[2:], channels))
    return pixels.hint([None, None, None, channels]).transpose(*CHANNELS_FIRST)


def _keeps_batch_and_channels(reshape: Node) -> bool:
    sizes, x, y = Sizes(), reshape[0], reshape.out
    if reshape.op_type == "Squeeze":
        return (axes := reshape.const(1)) is not None and axes.item() % x.rank > 1
    return x.shape[1] is not None and x.shape[1] == y.shape[1] and sizes.of(x, 0) == sizes.of(y, 0)
