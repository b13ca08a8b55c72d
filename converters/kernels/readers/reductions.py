"""Means, norms and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import size_rules
from converters.graph.size_rules import Operation
from converters.kernels.epilogue import RESULT, Term
from converters.kernels.layers.layer import Read, Tensor
from converters.kernels.layers.reductions import BestChannel, ChannelReduction, LayerNorm, PixelReduction, Softmax
from converters.kernels.readers.dense import pointwise_maker
from converters.kernels.readers.elementwise import per_channel
from converters.kernels.readers.registry import inside, operand, reads
from converters.kernels.views import Network, View

_KINDS = {"ReduceMean": "mean", "ReduceSum": "sum", "GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
_MIN_SOFTMAX_CHANNELS = 8


def _covers(view: View, axes: Sequence[int], role: str) -> bool:
    """Whether those axes are just the ones with this role."""
    return all(own == "1" or (own == role) == (axis in axes) for axis, own in enumerate(view.roles))


@reads(*_KINDS, "ReduceMax")
def reduction(network: Network, node: Operation) -> View:
    view, kind = inside(network, node), _KINDS.get(node.op_type, "max")
    axes = range(2, len(view.roles)) if "Pool" in node.op_type else size_rules.reduced_axes(node)
    read, kept = network.read(view), [1 if axis in axes else size for axis, size in enumerate(view.shape)]
    source = read.tensor
    if _covers(view, axes, "c"):
        result = network.add(ChannelReduction(Tensor(*source.sizes, 1), [read], kind)).output
    elif _covers(view, axes, "p"):
        result = _over_pixels(network, read, kind)
    else:
        raise Decline("it reduces neither all the channels nor all the pixels")
    return network.view_of(result, view.roles, kept).reshaped(network.shape(node.raw.outputs[0]))


@reads("Cast")
def best_channel(network: Network, node: Operation) -> View:
    """Regions make only floats, so a rewrite gives each ArgMax a way through them."""
    raw = operand(node).producer()
    if raw is None or raw.op_type != "ArgMax" or node.raw.outputs[0].dtype != ir.DataType.FLOAT:
        raise Decline("it is another cast")
    search = Operation(network.analysis, raw)
    view, axes = inside(network, search), search.axes(default=0)
    if not _covers(view, axes, "c") or search.attrs.get("select_last_index"):
        raise Decline("it does not find a pixel's first best channel")
    read, kept = network.read(view), [1 if axis in axes else size for axis, size in enumerate(view.shape)]
    result = network.add(BestChannel(Tensor(*read.tensor.sizes, 1), [read])).output
    return network.view_of(result, view.roles, kept).reshaped(network.shape(node.raw.outputs[0]))


def _over_pixels(network: Network, read: Read, kind: str) -> Tensor:
    source, widening = read.tensor, pointwise_maker(read)
    if kind == "mean" and widening and len(widening.sources) == 1 and widening.sources[0].count < read.count:
        # The wide tensor then need not exist until what the mean decides is known.
        narrow = _over_pixels(network, widening.sources[0], kind)
        output = Tensor(*narrow.sizes, read.count)
        return network.add(replace(widening, output=output, sources=[Read(narrow, 0, narrow.channels)])).output
    if 1 not in (source.height, source.width):
        source = network.add(PixelReduction(Tensor(source.batch, source.height, 1, read.count), [read], kind)).output
        read = Read(source, 0, read.count)
    return network.add(PixelReduction(Tensor(source.batch, 1, 1, read.count), [replace(read, rows=None)], kind)).output


@reads("LayerNormalization")
def layer_norm(network: Network, node: Operation) -> View:
    view = inside(network, node)
    if not _covers(view, range(node.axes(default=-1)[0], len(view.roles)), "c") or node.raw.outputs[1:]:
        raise Decline("it does not normalise each pixel")
    read, term = network.read(view), RESULT
    for op_type, index in zip(("Mul", "Add"), node.given[1:]):
        term = Term(op_type, (term, per_channel(np.array(node.numbers(index)), [read.count])))
    layer = LayerNorm(Tensor(*read.tensor.sizes, read.count), [read], node.attrs.get("epsilon", 1e-5), epilogue=term)
    return network.view_of(network.add(layer).output, view.roles, view.shape)


@reads("Softmax")
def softmax(network: Network, node: Operation) -> View:
    view = inside(network, node)
    if not _covers(view, node.axes(default=-1), "c") or view.channels.size < _MIN_SOFTMAX_CHANNELS:
        raise Decline("it is not over a pixel's many channels")
    read = network.read(view)
    return network.view_of(
        network.add(Softmax(Tensor(*read.tensor.sizes, read.count), [read])).output, view.roles, view.shape
    )
