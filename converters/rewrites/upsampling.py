"""Moves work from after an upsampling to before it, where ordinary convolutions can do it."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.kinds import ARITHMETIC, UNARY
from converters.graph.matching import Node, is_float32, maker, rule, same
from converters.rewrites.affine import is_padded, weights_of


@rule("ConvTranspose")
def transposed_conv_by_phases(g: Builder, node: Node) -> Var | None:
    """Each place in a cell of stride x stride results is an ordinary convolution, and the cells are then spread out."""
    weights, attrs = weights_of(node), node.attrs
    if not weights or weights[0].ndim != 4 or attrs.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in attrs:
        return None
    (kernel, bias), groups, (stride, other) = weights, attrs.get("group", 1), attrs.get("strides", [1, 1])
    pads, extra = attrs.get("pads", [0] * 4), attrs.get("output_padding", [0, 0])
    if stride != other or set(attrs.get("dilations", [1])) != {1} or min(kernel.shape[2:]) < stride:
        return None
    # The result must be whole cells: as many as the input has pixels, plus these.
    spare = [size - stride - pads[axis] - pads[axis + 2] + extra[axis] for axis, size in enumerate(kernel.shape[2:])]
    if any(count % stride for count in spare):
        return None
    kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2).reshape(len(bias), -1, *kernel.shape[2:])
    phases = []
    for places in np.ndindex(stride, stride):
        firsts = [(place + pad) % stride for place, pad in zip(places, pads)]
        taps = kernel[:, :, firsts[0] :: stride, firsts[1] :: stride][:, :, ::-1, ::-1]
        before = [count - 1 - (place + pad) // stride for count, place, pad in zip(taps.shape[2:], places, pads)]
        after = [count - 1 - first + more // stride for count, first, more in zip(taps.shape[2:], before, spare)]
        phases.append((np.ascontiguousarray(taps), before + after))
    if min(min(padding) for _, padding in phases) < 0:
        return None
    if groups == 1 and len({(taps.shape, *padding) for taps, padding in phases}) == 1:
        phases, bias = [(np.concatenate([taps for taps, _ in phases]), phases[0][1])], np.tile(bias, len(phases))
    cells = [g.Conv(node[0], taps, bias.astype(np.float32), pads=padding, group=groups) for taps, padding in phases]
    return g.DepthToSpace(g.Concat(*cells, axis=1), blocksize=stride, mode="DCR") if stride > 1 else cells[0]


@rule(*UNARY, *ARITHMETIC)
def activate_before_spreading(g: Builder, node: Node) -> Var | None:
    """So that it fuses with the convolution before. Its other operands must be single numbers."""
    spread = maker(_only_tensor(node), "DepthToSpace")
    return spread.on(_applied_to(node, spread[0])) if spread else None


def _only_tensor(node: Node) -> Var | None:
    tensors = [x for x in node.inputs if x is not None and (x.const is None or x.const.size > 1 or x.rank > 4)]
    return tensors[0] if len(tensors) == 1 and is_float32(node.out) else None


def _applied_to(node: Node, x: Var) -> Var:
    return node.on(*(x if same(operand, _only_tensor(node)) else operand for operand in node.inputs))


@rule("DepthToSpace")
def spread_once(g: Builder, outer: Node) -> Var | None:
    """Spread, 1x1 convolution to a few channels, spread: one block-diagonal convolution and one spread do the same."""
    activations: list[Node] = []
    x: Var | None = outer[0]
    while step := maker(x, *UNARY, *ARITHMETIC):
        activations, x = [step, *activations], _only_tensor(step)
    conv = maker(x, "Conv")
    inner = conv and maker(conv[0], "DepthToSpace")
    weights = conv and weights_of(conv)
    if not conv or not inner or not weights or {node.attrs.get("mode", "DCR") for node in (inner, outer)} != {"DCR"}:
        return None
    kernel, bias = weights
    first, second = inner.attrs["blocksize"], outer.attrs["blocksize"]
    is_pointwise = kernel.shape[2:] == (1, 1) and set(conv.attrs.get("strides", [1])) == {1} and not is_padded(conv)
    # The zeros off the diagonal cost nothing while all the outputs fit the few vectors that one would fill anyway.
    if not is_pointwise or conv.attrs.get("group", 1) != 1 or len(kernel) * first * first > 32:
        return None
    eye, taps = np.eye(first, dtype=np.float32), kernel.reshape(second, second, -1, kernel.shape[1])
    merged = np.einsum("ac,bd,pqoi->apbqocdi", eye, eye, taps).reshape(len(kernel) * first * first, -1, 1, 1)
    biases = np.broadcast_to(bias.reshape(1, second, 1, second, -1), (first, second, first, second, taps.shape[2]))
    cells = g.Conv(inner[0], np.ascontiguousarray(merged), biases.astype(np.float32).ravel())
    for step in activations:
        cells = _applied_to(step, cells)
    return outer.on(cells, blocksize=first * second)


RULES = [transposed_conv_by_phases, activate_before_spreading, spread_once]
