"""Recognises attention, and gives it to CUDA as one node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, is_float32, maker, rule, size_of
from converters.graph.sizes import Size, items_of
from converters.rewrites.affine import as_affine

_ADJUSTING = {"Add": (0, 1), "Sub": (0,), "Where": (1, 2), "Reshape": (0,)}  # The operands that may be scores.
_MAX_ADJUSTMENTS = 5


@dataclass
class _Heads:
    """(x @ weight + bias) * scale, reshaped by `split` and laid out as [batch, heads, length, size]."""

    product: Node
    weight: np.ndarray
    bias: np.ndarray
    scale: float
    heads: int
    split: Node
    rows: list[Size]  # The first two sizes of the reshape's target.

    @property
    def x(self) -> Var:
        return self.product[0]

    def as_split(self, g: Builder) -> Var:
        """`x` with the model's own idea of the batch and the length."""
        return self.x if self.rows == [0, 0] else self.split.on(self.x, g.ints(self.split[1][:2], len(self.weight)))


class _Attention(NamedTuple):
    """softmax(adjusted(q @ k' * scale)) @ v"""

    q: _Heads
    k: _Heads
    v: _Heads
    scale: float
    adjustments: list[tuple[Node, int]]  # Such as masks, in order, each with the position of its scores.

    @property
    def is_self_attention(self) -> bool:
        kinds = {(part.x.value, part.heads, part.weight.shape, *part.rows) for part in (self.q, self.k, self.v)}
        return len(kinds) == 1


def _as_linear(x: Var) -> tuple[Node, np.ndarray, np.ndarray] | None:
    """The product, the weight and the bias of the layer that makes `x`."""
    shift = as_affine(maker(x, "Add", shared=True), -1)
    product = maker(shift.x if shift else x, "MatMul", shared=True)
    if not product or (weight := product.const(1)) is None or weight.ndim != 2 or not is_float32(x):
        return None
    return product, weight, np.broadcast_to(shift.bias if shift else 0, weight.shape[1]).astype(np.float32)


def _without_scale(x: Var) -> tuple[Var, float]:
    scale = 1.0
    while (step := as_affine(maker(x, "Mul", "Div"))) and step.scale.size == 1:
        x, scale = step.x, scale * step.scale.item()
    return x, scale


def _picked(x: Var) -> tuple[Var, int, int] | None:
    """(source, axis, index), where x is one index of one axis."""
    if (node := maker(x, "Gather")) and (index := node.const(1)) is not None and not index.ndim:
        return node[0], node.attrs.get("axis", 0) % node[0].rank, int(index)
    squeeze = maker(x, "Squeeze")
    cut = squeeze and maker(squeeze[0], "Slice")
    bounds = [squeeze.const(1), *(cut.const(k) for k in (1, 3))] if squeeze and cut else [None]
    if not cut or any(bound is None or bound.size != 1 for bound in bounds):
        return None
    dropped, start, axis = (int(np.ravel(bound)[0]) for bound in bounds if bound is not None)
    is_one = cut.out.shape[axis] == 1 and dropped % cut[0].rank == axis % cut[0].rank
    return (cut[0], axis % cut[0].rank, start) if is_one else None


def _heads(x: Var, axes: list[int]) -> _Heads | None:
    """Traces back to a linear layer. `axes` says where x has the batch, heads, length and size."""
    scale, part = 1.0, None  # `part` is the index into a fused projection, whose axis is then the last of `axes`.
    while not (split := maker(x, "Reshape", shared=part is not None)):
        x, factor = _without_scale(x)
        scale *= factor
        if swap := maker(x, "Transpose", shared=part is not None):
            x, axes = swap[0], [swap.attrs["perm"][axis] for axis in axes]
        elif part is None and (pick := _picked(x)):
            x, dropped, part = pick
            axes = [axis + (axis >= dropped) for axis in axes] + [dropped]
        elif factor == 1:
            return None
    linear, target = _as_linear(split[0]), items_of(split[1].value)
    if not linear or not target or split[0].rank != 3 or axes != ([0, 2, 1, 3] if part is None else [0, 3, 1, 4, 2]):
        return None
    product, weight, bias = linear
    *parts, heads, size = split.out.shape[2:]
    count = parts[0] if parts else 1
    if not heads or not size or not count or count * heads * size != weight.shape[1]:
        return None
    columns = np.split(np.arange(weight.shape[1]), count)[part or 0]
    return _Heads(product, weight[:, columns], bias[columns], scale, heads, split, target[:2])


def _ways_back(scores: Var, later: list[tuple[Node, int]]) -> Iterator[tuple[Var, list[tuple[Node, int]]]]:
    """Each tensor that may be the raw scores, with what is then done to it."""
    yield scores, later
    if len(later) < _MAX_ADJUSTMENTS and (node := maker(scores, *_ADJUSTING)):
        for position in _ADJUSTING[node.op_type]:
            yield from _ways_back(node[position], [(node, position), *later])


def _attention_at(node: Node) -> _Attention | None:
    softmax = maker(node[0], "Softmax")
    if not softmax or not is_float32(node.out) or node.out.rank != 4 or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    for scaled, adjustments in _ways_back(softmax[0], []):
        scores, scale = _without_scale(scaled)
        product = maker(scores, "MatMul")
        if product and {x.rank for x in (product[0], product[1], node[1], softmax[0])} == {4}:
            q, v = (_heads(x, [0, 1, 2, 3]) for x in (product[0], node[1]))
            k = _heads(product[1], [0, 1, 3, 2])
            if q and k and v and v.scale == 1 and (scale := scale * q.scale * k.scale):
                # A decoding loop would project its keys and values again on every trip.
                is_local = all(part.product.raw.graph is node.raw.graph for part in (q, k, v))
                return _Attention(q, k, v, scale, adjustments) if is_local else None
    return None


@rule("MatMul")
def fuse_attention(g: Builder, node: Node) -> Var | None:
    """As one node, where q, k and v are all linear in one tensor."""
    if not (found := _attention_at(node)) or not found.is_self_attention:
        return None
    q, k, v, scale, adjustments = found
    if [step.op_type for step, _ in adjustments] not in ([], ["Add"]):
        return None
    x, mask = q.as_split(g), next((step[1 - position] for step, position in adjustments), None)
    if mask is not None:
        # Attention broadcasts the mask's batch and heads to the scores, and nothing the other way.
        mask = mask.unsqueeze(*range(4 - mask.rank))
        if q.heads == 1 and mask.shape[1] != 1:
            return None
        if size_of(mask, 0) not in (1, size_of(x, 0)) or size_of(mask, 2) not in (1, size_of(x, 1)):
            x = x.expand(mask.sizes(0, 1), mask.sizes(2, 3), 1).hint([None, None, len(q.weight)])
        length = x.sizes(1, 2)
        mask = mask.expand(1, 1, length, length)
    weight, bias = np.concatenate([q.weight, k.weight, v.weight], axis=1), np.concatenate([q.bias, k.bias, v.bias])
    result = g.Attention(x, weight, bias, None, None, mask, num_heads=q.heads, scale=scale, domain="com.microsoft")
    result.value.type = x.value.type
    result.hint([*x.shape[:2], v.weight.shape[1]])
    return g.Reshape(result, [0, 0, q.heads, v.weight.shape[1] // q.heads]).transpose(0, 2, 1, 3)
