"""Attention, read from its last product backwards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import formulas, sizes
from converters.graph.builder import Builder, Var
from converters.graph.formulas import Size
from converters.graph.size_rules import Operation
from converters.kernels.layers.attention import Heads, Mask
from converters.kernels.layers.integer_attention import Attention
from converters.kernels.layers.layer import Read, Tensor
from converters.kernels.readers.registry import operand, reads
from converters.kernels.views import Network, View, natural_sides

_MAX_STEPS = 8
_MAX_HEAD_SIZE = 1024
_MAX_HEAD_SIZE_ON_GPU = 128


@dataclass(frozen=True)
class _Masking:
    value: ir.Value
    scores_shape: tuple[Size, ...]  # Where it applies.
    filler: float | None = None
    is_inverted: bool = False


def _number(value: ir.Value | None) -> float | None:
    tensor = None if value is None else value.const_value
    return None if tensor is None or tensor.size != 1 else float(tensor.numpy().item())


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    scale = 1.0
    while (raw := value.producer()) is not None and raw.op_type in ("Mul", "Div"):
        position = 0 if raw.op_type == "Div" or _number(raw.inputs[1]) is not None else 1
        source, factor = raw.inputs[position], _number(raw.inputs[1 - position])
        if source is None or source.shape is None or value.shape is None or len(source.shape) != len(value.shape):
            break
        if not factor or not np.isfinite(factor):
            break
        value, scale = source, scale * factor if raw.op_type == "Mul" else scale / factor
    return value, scale


def _ways_back(
    network: Network, scores: ir.Value, later: list[_Masking], steps: int = 0
) -> Iterator[tuple[ir.Value, list[_Masking]]]:
    """Each tensor that may be the raw scores, with the masks that it then meets."""
    yield scores, later
    raw = scores.producer()
    if (
        raw is None
        or steps == _MAX_STEPS
        or len(scores.uses()) > 1 + sum(use.node.op_type == "Shape" for use in scores.uses())
    ):
        return
    operands, shape = [value for value in raw.inputs if value is not None], network.shape(scores)
    if raw.op_type == "Reshape" and sizes.checked_by(raw) is None and network.shape(operands[0])[-3:] == shape[-3:]:
        yield from _ways_back(network, operands[0], later, steps + 1)
    for position in (0, 1) if raw.op_type == "Add" else ():
        yield from _ways_back(network, operands[position], [_Masking(operands[1 - position], shape), *later], steps + 1)
    for position in (1, 2) if raw.op_type == "Where" else ():
        if (filler := _number(operands[3 - position])) is not None:
            masking = _Masking(operands[0], shape, filler, is_inverted=position == 1)
            yield from _ways_back(network, operands[position], [masking, *later], steps + 1)


@reads("MatMul")
def attention(network: Network, node: Operation) -> View:
    softmax, shape = operand(node).producer(), network.shape(node.raw.outputs[0])
    if softmax is None or softmax.op_type != "Softmax" or softmax.inputs[0] is None or len(shape) not in (3, 4):
        raise Decline("it is not attention")
    if Operation(network.analysis, softmax).axes(default=-1) != [len(shape) - 1] or len(softmax.outputs[0].uses()) > 1:
        raise Decline("it is not attention, or its weights are needed too")
    for scaled, maskings in _ways_back(network, softmax.inputs[0], []):
        scores, scale = _unscaled(scaled)
        if (product := scores.producer()) is not None and product.op_type == "MatMul":
            (q, q_scale), (k, k_scale) = (
                _unscaled(operand(Operation(network.analysis, product), index)) for index in (0, 1)
            )
            return _layer(network, node, [q, k, operand(node, 1)], scale * q_scale * k_scale, maskings)
    raise Decline("it is not attention")


def _layer(network: Network, node: Operation, values: list[ir.Value], scale: float, maskings: list[_Masking]) -> View:
    shape, g = network.shape(node.raw.outputs[0]), Builder()
    heads = shape[1] if len(shape) == 4 else 1
    if not isinstance(heads, int) or any(len(network.shape(value)) != len(shape) for value in values):
        raise Decline("its heads are not known")
    keys, k_scale = _unturned(network, g, values[1])
    q, k, v = (_heads(network, value, heads) for value in (values[0], keys, values[2]))
    masks = [_mask(network, g, masking) for masking in maskings]
    if q.size != k.size or (q.tokens == 1 and shape[-2] != 1):
        raise Decline("its queries do not fit")
    assert node.raw.graph is not None
    node.raw.graph.insert_before(node.raw, g.nodes)
    sides = natural_sides([shape[-2]]) if q.are_rows or q.tokens != shape[-2] else q.read.tensor.sizes[1:]
    reads = [q.read, k.read, v.read, *(mask.read for mask in masks)]
    layer = Attention(Tensor(shape[0], *sides, heads * v.size), reads, q, k, v, scale * k_scale, masks)
    return network.view_of(network.add(layer).output, "ncpc" if len(shape) == 4 else "npc", shape)


def _unturned(network: Network, g: Builder, turned: ir.Value) -> tuple[ir.Value | View, float]:
    """The keys as [..., tokens, size]."""
    rank, raw = len(network.shape(turned)), turned.producer()
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if raw and raw.op_type == "Transpose" and (node := Operation(network.analysis, raw)).permutation() == swap:
        return _unscaled(operand(node))
    if (view := network.views.get(turned)) is not None and view.transposed(swap).fits("ncpc" if rank == 4 else "npc"):
        return view.transposed(swap), 1.0
    return Var(g, turned).transpose(*swap).value, 1.0


def _heads(network: Network, given: ir.Value | View, heads: int) -> Heads:
    shape = given.shape if isinstance(given, View) else network.shape(given)
    size, roles = shape[-1], "ncpc" if len(shape) == 4 else "npc"
    if not isinstance(size, int) or not 0 < size <= _MAX_HEAD_SIZE or (len(shape) == 4 and shape[1] != heads):
        raise Decline("its heads are not known, or are shared")
    if network.is_for_gpu and size > _MAX_HEAD_SIZE_ON_GPU:
        raise Decline("its heads do not fit a block's shared memory")
    view = given if isinstance(given, View) else network.views.get(given)
    if view is not None and view.fits(roles):
        return Heads(network.read(view, None), size)
    assert not isinstance(given, View)
    if given.dtype != ir.DataType.FLOAT:
        raise Decline("it is not of float32")
    return Heads(Read(Tensor(shape[0], heads, shape[-2], size, value=given), 0, size, None), size, are_rows=True)


def _mask(network: Network, g: Builder, masking: _Masking) -> Mask:
    """Scores that are split into [images, windows, ...] meet a mask for each window again and again."""
    rank, given = len(masking.scores_shape), Var(g, masking.value)
    shape: Sequence[Size] = (1,) * (rank - given.rank) + network.shape(masking.value)
    *batch, own_heads, queries, keys = (shape[0], 1, *shape[1:]) if rank == 3 else shape
    if rank > 4 and list(batch) not in ([1] * len(batch), [1, masking.scores_shape[1]]):
        raise Decline("its mask does not repeat")
    if masking.filler is not None:
        given = (~given if masking.is_inverted else given).astype(np.float32)
        network.analysis.assume(given.value, network.shape(masking.value))
    tensor = Tensor(formulas.product(batch), own_heads, queries * keys, 1, value=given.value, repeats=rank > 4)
    return Mask(Read(tensor, 0, 1, None), queries, keys, masking.filler)
