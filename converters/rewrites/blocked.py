"""Keeps feature maps in ONNX Runtime's blocked layout from one convolution to the next.

ONNX Runtime's own pass goes back to the plain layout for biases, gates, odd channel counts and shuffles, and those
round trips can cost as much as the convolutions. Here each node whose input is blocked is replaced by its blocked form
plus a way back; the ways back that nobody reads are dropped at the end.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters import graphs
from converters.builder import Builder, Var
from converters.rewrites.affine import AFFINE_OPS, Affine, as_affine, weights_of
from converters.rewrites.blocked_tensor import Blocked, dense, round_up, to_blocked
from converters.rewrites.engine import Node, is_float32, maker, try_rule
from converters.rewrites.geometry import after_upsampling, after_window, extent_of
from converters.rewrites.machine import NCHWC, block_size, fuses

# Each maps finite filler to finite filler. The values are the parameters that a convolution fuses them with.
_ACTIVATIONS: dict[str, Callable[[Node], list[float]] | None] = {
    "Relu": lambda node: [],
    "Sigmoid": lambda node: [],
    "Tanh": lambda node: [],
    "HardSwish": lambda node: [1 / 6, 0.5],
    "LeakyRelu": lambda node: [node.attrs.get("alpha", 0.01)],
    "HardSigmoid": lambda node: [node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)],
    "Clip": lambda node: [_bound(node, 1, -np.inf), _bound(node, 2, np.inf)],
    **dict.fromkeys(("Gelu", "Elu", "Selu", "Softplus", "Softsign", "Mish", "Erf", "Abs", "Neg")),
}
_WINDOW_ATTRIBUTES = ("strides", "pads", "dilations", "auto_pad")


def keep_blocked(graph: ir.Graph, counts: collections.Counter[str]) -> None:
    if block_size():
        layout = _Layout()
        for raw in list(graph):
            if raw.graph is not None and try_rule(layout.replace, raw):
                counts["keep_blocked"] += 1
        graphs.prune(graph)


class _Layout:
    def __init__(self) -> None:
        self._twins: dict[ir.Value, Blocked] = {}  # The blocked form of a plain value.
        self._entered: dict[ir.Value, Blocked] = {}  # Likewise, where it was made from the plain one.
        self._open: set[ir.Value] = set()  # Results of blocked convolutions that have one reader and no activation.
        self._handlers: dict[str, Callable[[Builder, Node], Blocked | list[Blocked] | None]] = {
            "Conv": self._conv,
            **dict.fromkeys(_ACTIVATIONS, self._activation),
            **dict.fromkeys(AFFINE_OPS, self._arithmetic),
            **dict.fromkeys(("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"), self._pool),
            "Resize": self._resize,
            "Concat": self._concat,
        }

    def replace(self, g: Builder, node: Node) -> Var | list[Var] | None:
        if node.op_type == "Shape":
            return self._shape(g, node)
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
        if known is None or ((made_by := known.value.producer()) and made_by.graph is None and made_by not in g.nodes):
            known = self._entered[x.value] = to_blocked(g, x, channels)
        return known

    def _shape(self, g: Builder, node: Node) -> Var | None:
        if not (x := self._twin(node[0])) or x.value is node[0].value:
            return None
        sizes = g.Shape(x.var(g)) + [0, len(x.positions) - x.width, 0, 0]  # noqa: RUF005
        return sizes[node.attrs.get("start") : node.attrs.get("end")]

    def _conv(self, g: Builder, node: Node) -> Blocked | None:
        if not (weights := weights_of(node)):
            return None
        kernel, bias = weights
        size, groups = block_size(), node.attrs.get("group", 1)
        outputs, inputs = kernel.shape[:2]
        attrs = {name: value for name, value in node.attrs.items() if name in _WINDOW_ATTRIBUTES}
        if groups == 1 and inputs < size and not self._twin(node[0]):  # There is a kernel that reads plain input.
            extent = after_window(extent_of(node[0]), node, kernel.shape[2:])
            packed = _pack_outputs(_pad(kernel))
            return self._opened(dense(g.Conv(node[0], packed, _pad(bias), domain=NCHWC, **attrs), outputs, extent))
        if 1 < groups != outputs and (inputs % size or (outputs // groups) % size):
            return None
        if groups == outputs > 1 and inputs != 1:
            return None
        x = self._blocked(g, node[0], inputs * groups)
        extent = after_window(x.extent, node, kernel.shape[2:])
        if groups == outputs > 1:
            return self._depthwise(g, replace(x, extent=extent), kernel, bias, **attrs)
        if groups > 1 and not (x.is_dense and x.width == len(x.positions)):
            return None
        packed = _pack_both(kernel if groups > 1 else x.spread(_pad(kernel), axis=1))
        result = g.Conv(x.var(g), packed, _pad(bias), group=groups, domain=NCHWC, **attrs)
        return self._opened(dense(result, outputs, extent))

    def _depthwise(self, g: Builder, x: Blocked, kernel: np.ndarray, bias: np.ndarray, **attrs: object) -> Blocked:
        packed = _pack_outputs(x.spread(kernel))
        return self._opened(x.holding(g.Conv(x.var(g), packed, x.spread(bias), group=x.width, domain=NCHWC, **attrs)))

    def _opened(self, x: Blocked) -> Blocked:
        self._open.add(x.value)
        return x

    def _activation(self, g: Builder, node: Node) -> Blocked | None:
        if not (x := self._twin(node[0])) or any(item is not None and item.const is None for item in node.inputs[1:]):
            return None
        parameters = _ACTIVATIONS[node.op_type]
        conv = maker(x.var(g), f"{NCHWC}.Conv", shared=True) if x.value in self._open else None
        if conv and parameters and fuses(node.op_type):
            return x.holding(conv.on(activation=node.op_type, activation_params=parameters(node) or None))
        return x.holding(node.on(x.var(g)))

    def _arithmetic(self, g: Builder, node: Node) -> Blocked | None:
        if affine := as_affine(node):
            return self._affine(g, node, affine)
        if node.op_type in ("BatchNormalization", "Div"):  # Filler may be zero.
            return None
        left, right = self._twin(node[0]), self._twin(node[1])
        if (left is None) != (right is None) and (gate := self._plain_gate(g, node[1 if left else 0], left or right)):
            left, right = left or gate, right or gate
        if not left or not right or len(left.positions) != len(right.positions):
            return None
        if not left.lies_like(right):
            return None
        if left.extent == right.extent:
            return self._summed(g, node, left, right) or left.holding(node.on(left.var(g), right.var(g)))
        large = right if left.is_point else left
        both_full = not left.is_point and not right.is_point
        shared = [a if a == b or not both_full else None for a, b in zip(large.extent, right.extent)]
        fresh = extent_of(node.out)
        batch = left.extent[0] if left.extent[0] == right.extent[0] else fresh[0]
        extent = (batch, shared[1] or fresh[1], shared[2] or fresh[2])
        operands = [self._broadcastable(g, x, large) for x in (left, right)]
        return large.from_blocks(node.on(*operands), extent)

    def _broadcastable(self, g: Builder, x: Blocked, large: Blocked) -> Var:
        if not x.is_point or large.is_point:
            return x.by_blocks(g)
        # Repeated along a row, since ONNX Runtime's broadcasting pays a call for every contiguous run.
        return x.by_blocks(g).expand(large.var(g).sizes(3), 1)

    def _plain_gate(self, g: Builder, gate: Var, x: Blocked | None) -> Blocked | None:
        """A plain [N, C, 1, 1] tensor, arranged like `x`."""
        if x is None or not is_float32(gate) or gate.shape[1:] != (len(x.positions), 1, 1):
            return None
        sources = x.spread(np.arange(len(x.positions))).astype(np.int64)
        is_arranged = np.array_equal(sources, np.arange(x.width))
        return replace(
            x, value=(gate if is_arranged else g.Gather(gate, sources, axis=1)).value, extent=extent_of(gate)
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
            return x.holding(node.on(*operands))
        scale, bias = affine.for_channels(len(x.positions))
        return self._depthwise(g, x, scale.reshape(-1, 1, 1, 1), bias)

    def _pool(self, g: Builder, node: Node) -> Blocked | None:
        x = self._twin(node[0])
        if not x or len(node.raw.outputs) > 1 or set(node.attrs.get("dilations", [1])) != {1}:
            return None
        if node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad"):  # It counts the overhang too.
            return None
        attrs = {name: value for name, value in node.attrs.items() if name not in ("storage_order", "dilations")}
        kernel = attrs.get("kernel_shape")
        extent = after_window(x.extent, node, kernel) if kernel else (x.extent[0], 1, 1)
        return x.holding(g.emit(node.op_type, x.var(g), domain=NCHWC, **attrs), extent=extent)

    def _resize(self, g: Builder, node: Node) -> Blocked | None:
        x, scales, attrs = self._twin(node[0]), node.const(2), node.attrs
        if not x or scales is None or scales.shape != (4,) or attrs.get("antialias"):
            return None
        factors = [int(scale) for scale in scales]
        mode, mapping = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
        nearest = mode == "nearest" and mapping == "asymmetric" and attrs.get("nearest_mode") == "floor"
        linear = mode == "linear" and mapping in ("asymmetric", "half_pixel", "align_corners")
        if factors != list(scales) or factors[:2] != [1, 1] or not (nearest or linear):
            return None
        result = g.Upsample(x.var(g), scales=factors, mode=mode, coordinate_transformation_mode=mapping, domain=NCHWC)
        return x.holding(result, extent=after_upsampling(x.extent, node, factors[2:]))

    def _concat(self, g: Builder, node: Node) -> Blocked | None:
        parts = [twin for item in node.inputs if item is not None and (twin := self._twin(item))]
        if node.attrs["axis"] % 4 != 1 or len(parts) != len(node.inputs):
            return None
        starts = np.cumsum([0, *(part.width for part in parts)])
        positions = np.concatenate([part.positions + start for part, start in zip(parts, starts)])
        joined = g.Concat(*(part.var(g) for part in parts), axis=1)
        return parts[0].holding(joined, positions=positions, width=int(starts[-1]))


def _bound(node: Node, index: int, default: float) -> float:
    bound = node.const(index)
    return default if bound is None else float(bound.item())


def _pad(values: np.ndarray) -> np.ndarray:
    """Zeros up to a whole number of blocks, along the first axis."""
    padding = [(0, round_up(len(values)) - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values.astype(np.float32, copy=False), padding)


def _pack_outputs(kernel: np.ndarray) -> np.ndarray:
    """[O, I, H, W] laid out as [O / block, I, H, W, block]."""
    return np.moveaxis(kernel.reshape(-1, block_size(), *kernel.shape[1:]), 1, -1).reshape(kernel.shape)


def _pack_both(kernel: np.ndarray) -> np.ndarray:
    """[O, I, H, W] laid out as [O / block, I / block, H, W, block of I, block of O]."""
    size = block_size()
    split = kernel.reshape(len(kernel) // size, size, -1, size, *kernel.shape[2:])
    return split.transpose(0, 2, 4, 5, 3, 1).reshape(kernel.shape)
