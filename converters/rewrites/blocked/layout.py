"""Replaces each node whose input is blocked by its blocked form and a way back. Unread ways back are then dropped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.affine import AFFINE_OPS, Affine, as_affine, weights_of
from converters.rewrites.blocked import convolution, planes, pointwise, pyramid, spatial
from converters.rewrites.blocked.geometry import Extent, Size, after_window, extent_of
from converters.rewrites.blocked.machine import block_size, fuses
from converters.rewrites.blocked.tensor import (
    CHANNELS_LAST,
    Blocked,
    EveryLane,
    Gated,
    Pointwise,
    Total,
    is_channel_axis,
    join,
    to_blocked,
)
from converters.rewrites.engine import Node, is_float32, is_live, maker, users

# Each maps finite filler to finite filler. The values are the parameters that a convolution fuses them with.
ACTIVATIONS: dict[str, Callable[[Node], list[float]] | None] = {
    "Relu": lambda node: [],
    "Sigmoid": lambda node: [],
    "Tanh": lambda node: [],
    "HardSwish": lambda node: [1 / 6, 0.5],
    "LeakyRelu": lambda node: [node.attrs.get("alpha", 0.01)],
    "HardSigmoid": lambda node: [node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)],
    "Clip": lambda node: [_bound(node, 1, -np.inf), _bound(node, 2, np.inf)],
    **dict.fromkeys(("Gelu", "Elu", "Selu", "Softplus", "Softsign", "Mish", "Erf", "Abs", "Neg")),
}
_SPATIAL = {
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"), spatial.pool),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax"), planes.reduce_channels),
    "Sqrt": planes.square_root,
    "Reshape": spatial.reshape,
    "Resize": spatial.resize,
    "DepthToSpace": spatial.depth_to_space,
}
_WINDOW_ATTRIBUTES = ("strides", "pads", "dilations", "auto_pad")


class BlockedLayout:
    def __init__(self) -> None:
        self._twins: dict[ir.Value, Blocked] = {}  # The blocked form of a plain value.
        self._entered: dict[ir.Value, Blocked] = {}  # Likewise, where it was made from the plain one.
        self._open: set[ir.Value] = set()  # Results of blocked convolutions that have one reader and no activation.
        self._is_single: dict[Size, ir.Value] = {}  # Whether a batch size is 1.
        self._handlers: dict[str, Callable[[Builder, Node], Blocked | list[Blocked] | None]] = {
            "Conv": self._conv,
            **dict.fromkeys(ACTIVATIONS, self._activation),
            **dict.fromkeys(AFFINE_OPS, self._arithmetic),
            **dict.fromkeys(_SPATIAL, self._spatial),
            "Concat": self._concat,
            **dict.fromkeys(("Gather", "Slice", "Split"), self._channels),
        }

    def __call__(self, g: Builder, node: Node) -> Var | list[Var] | None:
        if node.op_type == "Shape":
            return self._shape(g, node)
        if node.op_type == "Size" and (x := self._twin(node[0])):
            return g.Size(x.var(g)) / x.width * len(x.positions)
        if node.op_type == "ReduceMean" and (x := self._twin(node[0])) and (mean := spatial.mean(g, node, x)):
            self._twins[(result := mean.plain(g)).value] = mean
            return result if node.out.rank == 4 else result.squeeze(2, 3)
        if node.op_type == "Transpose" and tuple(node.attrs["perm"]) == CHANNELS_LAST and (x := self._twin(node[0])):
            return x.channels_last(g)
        handler = self._handlers.get(node.op_type)
        if not handler or not is_float32(node.out) or node.out.rank != 4:
            return None
        if (found := handler(g, node)) is None:
            return None
        results = found if isinstance(found, list) else [found]
        plain = [blocked.plain(g) for blocked in results]
        for old, new, blocked in zip(node.raw.outputs, plain, results):
            self._twins[new.value] = blocked
            if len(old.uses()) != 1:
                self._open.discard(blocked.value)
        return plain

    def _twin(self, x: Var) -> Blocked | None:
        return self._twins.get(x.value)

    def _blocked(self, g: Builder, x: Var, channels: int) -> Blocked:
        known = self._twins.get(x.value) or self._entered.get(x.value)
        if known is None or not is_live(known.var(g)):
            known = self._entered[x.value] = to_blocked(g, x, channels)
        return known

    def _shape(self, g: Builder, node: Node) -> Var | None:
        if not (x := self._twin(node[0])) or x.value is node[0].value:
            return None
        axes = range(4)[node.attrs.get("start") : node.attrs.get("end")]
        if 1 not in axes or not x.has_filler:
            return node.on(x.var(g))
        return g.ints(x.var(g).sizes(axes.start, 1), len(x.positions), x.var(g).sizes(2, axes.stop))

    def _conv(self, g: Builder, node: Node) -> Blocked | None:
        if not (weights := weights_of(node)):
            return None
        kernel, bias = weights
        groups, (outputs, inputs, *window) = node.attrs.get("group", 1), kernel.shape
        attrs = {name: value for name, value in node.attrs.items() if name in _WINDOW_ATTRIBUTES}
        if groups == 1 and inputs < block_size() and not self._twin(node[0]):
            extent = after_window(extent_of(node[0]), node, window)
            return self._opened(convolution.from_plain(g, node[0], kernel, bias, extent, **attrs))
        x = self._blocked(g, node[0], inputs * groups)
        extent = after_window(x.extent, node, window)
        if groups > 1:
            make = convolution.depthwise if (outputs, inputs) == (groups, 1) else convolution.grouped
            result = make(g, x, kernel, bias, extent, **attrs)
            return result and self._opened(result)
        steps = {*attrs.get("strides", [1]), *attrs.get("dilations", [1])}
        form = (*window, *steps, *set(attrs.get("pads", [0]))) if attrs.get("auto_pad", "NOTSET") == "NOTSET" else ()
        if form == (1, 1, 1, 0):
            is_sole_reader = len(users(node[0])) == 1
            return self._opened(pointwise.cheapest(g, Pointwise(x, kernel, bias), is_sole_reader, self._open))
        result = pyramid.by_parts(g, x, kernel, bias, extent) if form == (3, 3, 1, 1) else None
        return self._opened(result or convolution.full(g, x, kernel, bias, extent, **attrs))

    def _opened(self, x: Blocked) -> Blocked:
        self._open.add(x.value)
        return x

    def _activation(self, g: Builder, node: Node) -> Blocked | None:
        if not (x := self._twin(node[0])) or any(item is not None and item.const is None for item in node.inputs[1:]):
            return None
        parameters = ACTIVATIONS[node.op_type]
        conv = maker(x.var(g), f"{NCHWC}.Conv", shared=True) if x.value in self._open else None
        if conv and parameters and fuses(node.op_type, len(parameters(node))):
            return x.holding(conv.on(activation=node.op_type, activation_params=parameters(node) or None))
        return x.holding(node.on(x.var(g)))

    def _arithmetic(self, g: Builder, node: Node) -> Blocked | None:
        if affine := as_affine(node):
            return self._affine(g, node, affine)
        if node.op_type == "BatchNormalization":
            return None
        left, right = self._twin(node[0]), self._twin(node[1])
        is_all_real = left and not left.has_filler and right and isinstance(right.origin, EveryLane)
        if node.op_type == "Div" and not is_all_real:  # Filler may be zero.
            return None
        if (left is None) != (right is None) and (gate := self._plain_gate(g, node[1 if left else 0], left or right)):
            left, right = left or gate, right or gate
        if not left or not right:
            return None
        if (len(left.positions) == 1) != (len(right.positions) == 1):
            views = [planes.in_every_lane(g, x) if len(x.positions) == 1 else x.by_blocks(g) for x in (left, right)]
            wide = right if len(left.positions) == 1 else left
            return wide.from_blocks(node.on(*views), _broadcast_extent(node, left, right))
        if not left.lies_like(right):
            left = self._arranged_like(g, left, right)
            right = self._arranged_like(g, right, left)
        if not left.lies_like(right):
            return None
        if left.extent == right.extent:
            result = self._summed(g, node, left, right) or left.holding(node.on(left.var(g), right.var(g)))
        elif node.op_type == "Mul" and left.is_point != right.is_point:
            return self._gated(g, node, *((right, left) if left.is_point else (left, right)))
        else:
            extent = _broadcast_extent(node, left, right)
            result = left.from_blocks(node.on(left.by_blocks(g), right.by_blocks(g)), extent)
        is_total = node.op_type == "Add" and 1 not in (*left.extent[1:], *right.extent[1:])
        return replace(result, origin=Total([left, right])) if is_total and _same_batch(left, right) else result

    def _arranged_like(self, g: Builder, x: Blocked, other: Blocked) -> Blocked:
        """A 1x1 convolution can put its results in any positions."""
        source = x.origin
        if x.lies_like(other) or x.value not in self._open or not isinstance(source, Pointwise):
            return x
        result = convolution.full(g, source.x, other.spread(source.kernel), other.spread(source.bias), x.extent)
        return self._opened(replace(result, positions=other.positions))

    def _gated(self, g: Builder, node: Node, x: Blocked, gate: Blocked) -> Blocked:
        """Squeeze-and-excite's product."""
        extent = x.extent if _same_batch(x, gate) else (extent_of(node.out)[0], *x.extent[1:])

        def broadcast() -> list[Var]:
            # Repeated along a row, since ONNX Runtime's broadcasting pays a call for every contiguous run.
            product = x.by_blocks(g) * gate.by_blocks(g).expand(x.var(g).sizes(3), 1)
            return [x.from_blocks(product, extent).var(g)]

        def as_kernel() -> list[Var]:
            result = g.Conv(x.var(g), gate.var(g).reshape(x.width, 1, 1, 1), group=x.width, domain=NCHWC)
            return [x.holding(result).var(g)]

        if not _same_batch(x, gate):
            return x.holding(broadcast()[0], extent=extent)
        if x.extent[0] not in self._is_single:
            self._is_single[x.extent[0]] = g.Equal(x.var(g).size(0), 1).value
        (product,) = g.cond(Var(g, self._is_single[x.extent[0]]), as_kernel, broadcast)
        return x.holding(product, origin=Gated(x, gate))

    def _plain_gate(self, g: Builder, gate: Var, x: Blocked | None) -> Blocked | None:
        """A plain [N, C, 1, 1] tensor, arranged like `x`."""
        if x is None or not is_float32(gate) or gate.shape[1:] != (len(x.positions), 1, 1):
            return None
        sources = x.spread(np.arange(len(x.positions))).astype(np.int64)
        is_arranged = np.array_equal(sources, np.arange(x.width))
        return replace(
            x,
            value=(gate if is_arranged else g.Gather(gate, sources, axis=1)).value,
            extent=extent_of(gate),
            origin=None,
        )

    def _summed(self, g: Builder, node: Node, left: Blocked, right: Blocked) -> Blocked | None:
        """A convolution can add its result to another tensor as it goes."""
        for x, other in ((right, left), (left, right)) if node.op_type == "Add" else ():
            conv = maker(x.var(g), f"{NCHWC}.Conv", shared=True) if x.value in self._open else None
            if conv and conv.optional(3) is None:
                return self._opened(x.holding(conv.on(conv[0], conv[1], conv[2], other.var(g))))
        return None

    def _affine(self, g: Builder, node: Node, affine: Affine) -> Blocked | None:
        if not (x := self._twin(affine.x)):
            return None
        if affine.scale.size == affine.bias.size == 1 and node.op_type != "BatchNormalization":
            operands = [x.var(g) if item is not None and item.const is None else item for item in node.inputs]
            return x.holding(node.on(*operands), origin=x.origin if isinstance(x.origin, EveryLane) else None)
        scale, bias = affine.for_channels(len(x.positions))
        return self._opened(convolution.depthwise(g, x, scale.reshape(-1, 1, 1, 1), bias, x.extent))

    def _spatial(self, g: Builder, node: Node) -> Blocked | None:
        x, channels = self._twin(node[0]), node[0].shape[1] or 0
        if not x and node.attrs.get("mode") == "linear" and channels >= block_size():  # It repays both reorders.
            x = self._blocked(g, node[0], channels)
        return x and _SPATIAL[node.op_type](g, node, x)

    def _concat(self, g: Builder, node: Node) -> Blocked | None:
        parts = [twin for item in node.inputs if item is not None and (twin := self._twin(item))]
        if node.attrs["axis"] % 4 != 1 or len(parts) != len(node.inputs):
            return None
        return join(g, parts)

    def _channels(self, g: Builder, node: Node) -> list[Blocked] | None:
        """A selection, shuffle or split of channels."""
        if not (x := self._twin(node[0])) or any(item is not None and item.const is None for item in node.inputs[1:]):
            return None
        channels = np.arange(len(x.positions))
        axes = node.const(3) if node.op_type == "Slice" else node.attrs.get("axis", 0)
        if not is_channel_axis(axes):
            return None
        if node.op_type == "Split":
            picks = np.split(channels, np.cumsum([Var(g, out).shape[1] or 0 for out in node.raw.outputs])[:-1])
        else:
            operands = (node[1],) if node.op_type == "Gather" else (node[1], node[2], [0], node.optional(4))
            picks = [g.emit(node.op_type, channels, *operands).known("the channels")]
        if not all(0 < len(pick) == len(set(pick)) for pick in picks):  # Two channels cannot share a position.
            return None
        self._open.discard(x.value)
        return [x.picked(g, pick) for pick in picks]


def _broadcast_extent(node: Node, left: Blocked, right: Blocked) -> Extent:
    sizes = zip(left.extent, right.extent, extent_of(node.out))
    batch, height, width = (one if other in (one, 1) else other if one == 1 else new for one, other, new in sizes)
    return batch, height, width


def _same_batch(one: Blocked, other: Blocked) -> bool:
    return one.extent[0] == other.extent[0]


def _bound(node: Node, index: int, default: float) -> float:
    bound = node.const(index)
    return default if bound is None else float(bound.item())
