"""Upsampling by whole factors, and bilinear resizing."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import formulas, nodes
from converters.graph.builder import Builder, Var
from converters.graph.size_rules import Operation
from converters.kernels.epilogue import Term
from converters.kernels.layers.layer import Read, Slide, Tensor
from converters.kernels.layers.pixels import Blend, Elementwise
from converters.kernels.readers.elementwise import FEW_CHANNELS
from converters.kernels.readers.registry import inside, operand, reads
from converters.kernels.views import Network, View

_ROLES = "ncpp"
# With a whole factor, each of these repeats every pixel that often.
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("pytorch_half_pixel", "round_prefer_floor"),
}


def _feature_map(network: Network, node: Operation) -> View:
    view = inside(network, node)
    if not view.fits(_ROLES) or "axes" in node.attrs or node.attrs.get("antialias"):
        raise Decline("it does not resize a feature map plainly")
    return view


def _spread(network: Network, node: Operation, view: View, factor: int) -> View:
    shape = network.shape(node.raw.outputs[0])
    read = network.read(view, Slide(spread=factor), (view.shape[2], view.shape[3]))
    output = Tensor(
        shape[0], shape[2], shape[3], view.channels.size // (factor**2 if node.op_type == "DepthToSpace" else 1)
    )
    return network.view_of(network.add(Elementwise(output, [], epilogue=Term(leaf=read))).output, _ROLES, shape)


@reads("DepthToSpace")
def depth_to_space(network: Network, node: Operation) -> View:
    view, factor = _feature_map(network, node), node.attrs["blocksize"]
    if node.attrs.get("mode", "DCR") != "DCR":
        view = view.with_channels(view.channels.reshape(-1, factor**2).T.reshape(view.channels.shape))
    return _spread(network, node, view, factor)


@reads("Resize")
def repeat_pixels(network: Network, node: Operation) -> View:
    view, shape = _feature_map(network, node), network.shape(node.raw.outputs[0])
    sampling = (
        node.attrs.get("coordinate_transformation_mode", "half_pixel"),
        node.attrs.get("nearest_mode", "round_prefer_floor"),
    )
    factors = {formulas.exact_quotient(new, old) for new, old in zip(shape[2:], view.shape[2:])}
    if node.attrs.get("mode", "nearest") != "nearest" or sampling not in _REPEATING or shape[:2] != view.shape[:2]:
        raise Decline("it does not repeat pixels")
    if len(factors) > 1 or not isinstance(factor := factors.pop(), int) or factor.bit_count() != 1:
        raise Decline("its factor is not one power of two")
    return _spread(network, node, view, factor)


@reads("Resize")
def bilinear(network: Network, node: Operation) -> View:
    view, g = _bilinear_source(network, node), Builder()
    x, shape = Var(g, operand(node)), network.shape(node.raw.outputs[0])
    mode, positions = node.attrs.get("coordinate_transformation_mode", "half_pixel"), []
    for axis in (2, 3):  # In ONNX Runtime's order of roundings.
        size = x.size(axis).astype(np.float32)
        if 3 in node.given:
            count = Var(g, operand(node, 3))[axis].astype(np.float32)
            scale = count / size
        else:
            scale = g.const(node.numbers(2)[axis], np.float32)
            count = g.Floor(size * scale)
        steps = g.Range(np.float32(0), count, 1)
        if mode == "align_corners":
            positions.append(steps * (size - 1) / g.Max(count - 1, 1))
        elif mode == "asymmetric":
            positions.append(steps / scale)
        elif mode in ("half_pixel", "pytorch_half_pixel"):
            centres = (steps + 0.5) / scale - 0.5
            positions.append(centres if mode == "half_pixel" else centres * (count > 1).astype(np.float32))
        else:
            raise Decline("it samples in another way")
    return _blended(network, node.raw, view, [position.value for position in positions], g.nodes, shape)


@reads("If")
def precise_bilinear(network: Network, node: Operation) -> View:
    """Our lowering resizes by one node where that is accurate, and else blends at positions that it works out."""
    quick, precise = (node.attrs[name] for name in ("then_branch", "else_branch"))
    resizes = [raw for raw in quick if raw.op_type == "Resize"]
    floors = [raw for raw in precise if raw.op_type == "Floor"]
    if len(resizes) != 1 or len(floors) != 2 or len(quick.outputs) != 1:
        raise Decline("it is another branch")
    last = quick.outputs[0].producer()
    if last is None or resizes[0].outputs[0] not in (quick.outputs[0], *last.inputs[: last.op_type == "Identity"]):
        raise Decline("it is another branch")
    view, shape = (
        _bilinear_source(network, Operation(network.analysis, resizes[0])),
        network.shape(resizes[0].outputs[0]),
    )
    if any(
        symbol.name == (resizes[0].outputs[0], axis)
        for axis, size in enumerate(shape)
        for symbol in formulas.unknowns_in(size)
    ):
        raise Decline("its size is not known before it runs")
    copies: dict[ir.Value | None, ir.Value | None] = {}
    added: list[ir.Node] = []

    def outside(value: ir.Value | None) -> ir.Value | None:
        raw = value.producer() if value else None
        if raw is not None and raw.graph is precise and value not in copies:
            inputs = list(map(outside, raw.inputs))
            made, results = nodes.make(
                raw.op_type, raw.domain, inputs, Operation(network.analysis, raw).attrs, len(raw.outputs)
            )
            added.extend(made)
            copies.update(zip(raw.outputs, results))
        return copies.get(value, value)

    columns, rows = (outside(raw.inputs[0]) for raw in floors)
    assert rows is not None and columns is not None
    network.analysis.assume(node.raw.outputs[0], shape)
    return _blended(network, node.raw, view, [rows, columns], added, shape)


def _bilinear_source(network: Network, node: Operation) -> View:
    view = _feature_map(network, node)
    if node.attrs.get("mode") != "linear" or network.shape(node.raw.outputs[0])[:2] != view.shape[:2]:
        raise Decline("it is not bilinear")
    if view.channels.size < FEW_CHANNELS:
        raise Decline("it has few channels")
    return view


def _blended(
    network: Network,
    raw: ir.Node,
    view: View,
    positions: list[ir.Value],
    added: list[ir.Node],
    shape: tuple[formulas.Size, ...],
) -> View:
    assert raw.graph is not None
    raw.graph.insert_before(raw, added)
    lists = [Read(Tensor(1, 1, count, 1, value=value), 0, 1, None) for value, count in zip(positions, shape[2:])]
    for value, count in zip(positions, shape[2:]):
        network.analysis.assume(value, [count])
    source, output = (
        network.read(view, None, (view.shape[2], view.shape[3])),
        Tensor(shape[0], shape[2], shape[3], view.channels.size),
    )
    return network.view_of(network.add(Blend(output, [source, *lists])).output, _ROLES, shape)
