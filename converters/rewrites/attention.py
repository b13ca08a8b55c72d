"""Transformers: self-attention as one node, and linear layers with their bias inside the product."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from converters.builder import Builder, Var
from converters.rewrites.affine import as_affine
from converters.rewrites.engine import Node, is_float32, maker, rule, same
from converters.rewrites.sizes import Size, Sizes


@dataclass
class _Heads:
    """(x @ weight + bias) * scale, reshaped by `split` and laid out as [batch, heads, length, size]."""

    x: Var
    weight: np.ndarray
    bias: np.ndarray
    scale: float
    heads: int
    split: Node
    rows: list[Size]  # The first two sizes of the reshape's target.


def _without_scale(x: Var) -> tuple[Var, float]:
    scale = 1.0
    while (step := as_affine(maker(x, "Mul", "Div"))) and step.scale.size == 1:
        x, scale = step.x, scale * step.scale.item()
    return x, scale


def _linear(x: Var) -> tuple[Var, np.ndarray, np.ndarray] | None:
    shift = as_affine(maker(x, "Add", shared=True), -1)
    product = maker(shift.x if shift else x, "MatMul", shared=True)
    if not product or (weight := product.const(1)) is None or weight.ndim != 2 or not is_float32(x):
        return None
    return product[0], weight, np.broadcast_to(shift.bias if shift else 0, weight.shape[1]).astype(np.float32)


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


def _heads(x: Var, axes: list[int], sizes: Sizes) -> _Heads | None:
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
    linear, target = _linear(split[0]), sizes.held_in(split[1])
    if not linear or not target or split[0].rank != 3 or axes != ([0, 2, 1, 3] if part is None else [0, 3, 1, 4, 2]):
        return None
    source, weight, bias = linear
    *parts, heads, size = split.out.shape[2:]
    count = parts[0] if parts else 1
    if not heads or not size or not count or count * heads * size != weight.shape[1]:
        return None
    columns = np.split(np.arange(weight.shape[1]), count)[part or 0]
    return _Heads(source, weight[:, columns], bias[columns], scale, heads, split, target[:2])


@rule("MatMul")
def fuse_attention(g: Builder, node: Node) -> Var | None:
    """softmax(q @ k' * scale + mask) @ v, with q, k and v all linear in one tensor."""
    softmax = maker(node[0], "Softmax")
    if not softmax or not is_float32(node.out) or node.out.rank != 4 or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    masked = maker(softmax[0], "Add")
    for scores, mask in masked.either_way() if masked else [(softmax[0], None)]:
        scores, scale = _without_scale(scores)
        if (product := maker(scores, "MatMul")) and scores.rank == product[0].rank == product[1].rank == node[
            1
        ].rank == 4:
            sizes = Sizes()
            q, v = (_heads(x, [0, 1, 2, 3], sizes) for x in (product[0], node[1]))
            k = _heads(product[1], [0, 1, 3, 2], sizes)
            if q and k and v and all(same(q.x, o.x) and (q.heads, q.rows) == (o.heads, o.rows) for o in (k, v)):
                return _attention(g, q, k, v, scale, mask)
    return None


def _attention(g: Builder, q: _Heads, k: _Heads, v: _Heads, scale: float, mask: Var | None) -> Var | None:
    scale *= q.scale * k.scale
    if not scale or v.scale != 1 or not q.weight.shape == k.weight.shape == v.weight.shape:
        return None
    x = q.x
    if q.rows != [0, 0]:  # The model's own idea of the batch and the length.
        x = q.split.on(x, g.ints(q.split[1][:2], len(q.weight)))
    if mask is not None:
        length = x.sizes(1, 2)
        mask = mask.expand(1, 1, length, length)
    weight, bias = np.concatenate([q.weight, k.weight, v.weight], axis=1), np.concatenate([q.bias, k.bias, v.bias])
    result = g.Attention(x, weight, bias, None, None, mask, num_heads=q.heads, scale=scale, domain="com.microsoft")
    result.value.type = x.value.type
    result.hint([*x.shape[:2], v.weight.shape[1]])
    return g.Reshape(result, [0, 0, q.heads, v.weight.shape[1] // q.heads]).transpose(0, 2, 1, 3)


@rule("Add")
def linear_as_gemm(g: Builder, node: Node) -> Var | None:
    """Gemm adds the bias as it goes, but takes only matrices."""
    shift = as_affine(node, -1)
    product = shift and maker(shift.x, "MatMul")
    if not product or node.out.rank < 3 or not (linear := _linear(node.out)):
        return None
    x, weight, bias = linear
    return g.Gemm(x.reshape(-1, len(weight)), product[1], bias).reshape(x.sizes(0, -1), weight.shape[1])
