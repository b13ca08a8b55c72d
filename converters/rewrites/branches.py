"""Merges parallel branches of one input, as RepVGG and MobileOne have when exported in their training form."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.kinds import AFFINE
from converters.graph.matching import Node, maker, rule, same
from converters.rewrites.affine import Affine, as_affine, weights_of

Weights = tuple[np.ndarray, np.ndarray]


@rule("Add")
def merge_parallel_convs(g: Builder, node: Node) -> Var | None:
    """conv(x, w) + conv(x, v) = conv(x, w + v), with the smaller kernel in the middle. x itself is a 1x1 one."""
    for first, second in node.either_way():
        conv = maker(first, "Conv")
        if not conv or same(first, second) or not (weights := _centred(conv)):
            continue
        kernel, bias = weights
        other = _alike(conv, second) or _as_kernel(conv, second, kernel.shape)
        if not other or other[0].shape[:2] != kernel.shape[:2]:
            continue
        margins = (np.array(kernel.shape) - other[0].shape) // 2
        if margins.min() >= 0:
            merged = kernel + np.pad(other[0], np.stack([margins, margins], axis=1))
            return conv.on(conv[0], merged.astype(np.float32), (bias + other[1]).astype(np.float32))
    return None


def _centred(conv: Node) -> Weights | None:
    """Its weights, if each window lies around one pixel of the input."""
    weights, attrs = weights_of(conv), conv.attrs
    if not weights or attrs.get("auto_pad", "NOTSET") != "NOTSET" or set(attrs.get("dilations", [1])) != {1}:
        return None
    window = weights[0].shape[2:]
    pads = attrs.get("pads", [0] * 2 * len(window))
    return weights if [2 * pad + 1 for pad in pads] == [*window, *window] else None


def _strides(conv: Node) -> list[int]:
    return list(conv.attrs.get("strides", [1] * (conv.out.rank - 2)))


def _alike(conv: Node, branch: Var) -> Weights | None:
    other = maker(branch, "Conv")
    return _centred(other) if other and same(other[0], conv[0]) and _strides(other) == _strides(conv) else None


def _as_kernel(conv: Node, branch: Var, shape: tuple[int, ...]) -> Weights | None:
    """For a branch that only scales and shifts the input."""
    (outputs, inputs, *window), x = shape, conv[0]
    affine = Affine(x, np.ones(1), np.zeros(1)) if same(branch, x) else as_affine(maker(branch, *AFFINE))
    if not affine or not same(affine.x, x) or x.shape[1] != outputs or set(_strides(conv)) != {1}:
        return None
    scale, bias = affine.for_channels(outputs)
    diagonal = np.tile(np.eye(inputs), (outputs // inputs, 1)) * scale[:, None]
    return diagonal.reshape(outputs, inputs, *[1] * len(window)), bias
