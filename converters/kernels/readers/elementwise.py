"""Elementwise operators. Each starts as a layer of its own, and `fusing.py` joins them to their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import formulas
from converters.graph.formulas import Size
from converters.graph.size_rules import Operation
from converters.kernels.epilogue import Term
from converters.kernels.functions import CHOICES, FUNCTIONS
from converters.kernels.layers.layer import Read, Tensor
from converters.kernels.layers.pixels import Elementwise
from converters.kernels.readers.dense import pointwise_maker
from converters.kernels.readers.registry import inside, operand, reads
from converters.kernels.views import Network, Sides, View, channel_shape, with_ones

FEW_CHANNELS = 4  # With fewer, most of each vector is idle, and ONNX Runtime's planes are better for costly functions.
_CHEAP_INSTRUCTIONS = 8


def per_channel(values: np.ndarray | float, counts: Sequence[int]) -> Term:
    return Term(leaf=np.broadcast_to(np.asarray(values, np.float32), counts).ravel())


@reads("Where")
def choice(network: Network, node: Operation) -> View:
    test = operand(node).producer()
    if (
        test is None
        or test.domain
        or test.op_type not in CHOICES
        or operand(Operation(network.analysis, test)).dtype != ir.DataType.FLOAT
    ):
        raise Decline("it does not compare floats")
    return _function(network, node, f"Where {test.op_type}", [*test.inputs, *node.raw.inputs[1:]])


@reads(*FUNCTIONS)
def elementwise(network: Network, node: Operation) -> View:
    return _function(network, node, node.op_type, node.raw.inputs)


def _function(network: Network, node: Operation, name: str, operands: Sequence[ir.Value | None]) -> View:
    result = node.raw.outputs[0]
    known = [network.views[value] for value in operands if value in network.views]
    if not known or result.dtype != ir.DataType.FLOAT:
        raise Decline("its operands are outside")
    shape = network.shape(result)
    roles = _roles_of_result(known, shape)
    counts = channel_shape(roles, shape)
    if np.prod(counts) < FEW_CHANNELS and FUNCTIONS[name][1] > _CHEAP_INSTRUCTIONS:
        raise Decline("it has few channels")
    given = {index: _view_or_constant(network, value, roles) for index, value in enumerate(operands) if value}
    sides = _sides_of_result(network, [view for view in given.values() if isinstance(view, View)], roles, shape)
    terms = {
        index: _tensor_term(network, item, sides, roles, shape) if isinstance(item, View) else per_channel(item, counts)
        for index, item in given.items()
    }
    if node.op_type == "Add" and (biased := _with_bias(network, node, list(terms.values()))):
        return network.view_of(biased, roles, shape)
    if node.op_type == "Clip":
        terms = {1: per_channel(-np.inf, counts), 2: per_channel(np.inf, counts)} | terms
    term = Term(name, tuple(terms[index] for index in sorted(terms)), node.attrs)
    return _made(network, term, sides, roles, shape)


def _with_bias(network: Network, node: Operation, terms: list[Term]) -> Tensor | None:
    """A linear layer's bias is a node of its own in ONNX, and is free as the start of the layer's sums."""
    for own, other, value in zip(terms, terms[::-1], node.raw.inputs):
        layer = pointwise_maker(own.leaf) if isinstance(own.leaf, Read) and isinstance(other.leaf, np.ndarray) else None
        if layer and value and len(value.uses()) == 1 and len(other.leaf) == len(layer.bias):
            output = Tensor(*layer.output.sizes, layer.output.channels)
            biased = network.add(replace(layer, output=output, bias=layer.bias + other.leaf))
            biased.label = layer.label
            return output
    return None


@reads("BatchNormalization")
def batch_norm(network: Network, node: Operation) -> View:
    view = inside(network, node)
    if not view.fits("ncppp"[: len(view.roles)]) or node.attrs.get("training_mode"):
        raise Decline("it does not scale channels by constants")
    scale, shift, mean, variance = (np.array(node.numbers(index)) for index in range(1, 5))
    with np.errstate(all="ignore"):
        scale = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        factor, offset = (per_channel(values, [view.channels.size]) for values in (scale, shift - mean * scale))
    term = Term("Add", (Term("Mul", (Term(leaf=network.read(view)), factor)), offset))
    return _made(network, term, network.tensor_of(view).sizes[1:], view.roles, view.shape)


def _made(network: Network, term: Term, sides: Sides, roles: str, shape: Sequence[Size]) -> View:
    batch = formulas.product(size for role, size in zip(roles, shape) if role == "n")
    tensor = Tensor(batch, *sides, int(np.prod(channel_shape(roles, shape))))
    return network.view_of(network.add(Elementwise(tensor, [], epilogue=term)).output, roles, shape)


def _roles_of_result(views: list[View], shape: Sequence[Size]) -> str:
    """Where operands disagree, the one with the most axes has its way, and the others come in again."""
    roles = ["1"] * len(shape)
    for view in sorted(views, key=lambda view: -len(view.roles.replace("1", ""))):
        own = view.roles.rjust(len(shape), "1")
        if all(a == b or "1" in (a, b) for a, b in zip(roles, own)):
            roles = [b if a == "1" else a for a, b in zip(roles, own)]
    if any(role == "1" and size != 1 for role, size in zip(roles, shape)) or roles.count("n") > 1:
        raise Decline("an operand from outside adds an axis")
    return with_ones("".join(roles), shape)


def _view_or_constant(network: Network, value: ir.Value, roles: str) -> View | np.ndarray:
    shape = network.shape(value)
    own = with_ones(roles[len(roles) - len(shape) :], shape)
    if value.const_value is not None and set(own) <= {"c", "1"}:
        return value.const_value.numpy()
    return network.entered(value, own).reshaped([1] * (len(roles) - len(shape)) + list(shape))


def _pixel_sizes(roles: str, shape: Sequence[Size]) -> list[Size]:
    return [size for role, size in zip(roles, shape) if role == "p"]


def _sides_of_result(network: Network, views: list[View], roles: str, shape: Sequence[Size]) -> Sides:
    """Operands that surely have all the pixels stay as they lie. Others broadcast by rows and columns."""
    pixels, maps = _pixel_sizes(roles, shape), [view for view in views if "p" in view.roles]
    if maps and all(_pixel_sizes(roles, view.shape) == pixels for view in maps):
        tensors = sorted(map(network.tensor_of, maps), key=lambda tensor: tensor.layer is None)
        return tensors[0].height, tensors[0].width
    if len(pixels) > 2:
        raise Decline("it broadcasts over three axes of pixels")
    return _as_sides(pixels)


def _as_sides(pixels: Sequence[Size]) -> Sides:
    height, width, *_ = *pixels, 1, 1
    return height, width


def _tensor_term(network: Network, view: View, sides: Sides, roles: str, shape: Sequence[Size]) -> Term:
    own = _pixel_sizes(roles, view.shape)
    if view.channels.size > 1:
        view = view.with_channels(np.broadcast_to(view.channels, channel_shape(roles, shape)))
    return Term(leaf=network.read(view, sides=sides if own == _pixel_sizes(roles, shape) else _as_sides(own)))
