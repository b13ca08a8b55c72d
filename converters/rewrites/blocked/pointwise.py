"""Cheaper forms of 1x1 convolutions.

- One commutes with resizing, so it can read the smaller map. A segmentation head joins several levels, each resized to
  the largest, and then mixes them: taken part by part, nearly all of that happens at the levels' own sizes.
- It can read the parts of a concatenation where they lie.
- Two in a row are one.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.rewrites.blocked import convolution
from converters.rewrites.blocked.geometry import likely_pixels
from converters.rewrites.blocked.tensor import Blocked, Pointwise, Resized, dense, parts_of, round_up

# What is done to one element, as the multiplications that take as long.
_RESIZING, _JOINING, _ACCUMULATING = 50, 20, 10


@dataclass(frozen=True)
class _Term:
    """`conv`, and then perhaps a resizing. `work` is for each pixel of the result."""

    conv: Pointwise
    work: float
    then: Resized | None = None


def cheapest(g: Builder, conv: Pointwise, is_sole_reader: bool, unshared: Collection[ir.Value]) -> Blocked:
    """`unshared` holds results of convolutions that have one reader."""
    x, outputs = conv.x, len(conv.kernel)
    terms = [
        _term(Pointwise(part, kernel, np.zeros(outputs)), is_sole_reader, unshared)
        for part, kernel in parts_of(x, conv.kernel)
    ]
    work = sum(term.work for term in terms) + (len(terms) - 1) * _ACCUMULATING * round_up(outputs)
    spares_joining = is_sole_reader and len(terms) > 1 and not x.is_point
    if work >= x.width * (round_up(outputs) + spares_joining * _JOINING):
        return _plain(g, conv)
    if len(terms) == 1 and not terms[0].then:
        only = terms[0].conv
        return _plain(g, replace(only, bias=only.bias + conv.bias))
    terms[0] = replace(terms[0], conv=replace(terms[0].conv, bias=terms[0].conv.bias + conv.bias))
    resized = [term.then.again(g, _plain(g, term.conv)).var(g) for term in terms if term.then]
    total = functools.reduce(functools.partial(_added, g), resized) if resized else None
    for part in (term.conv for term in terms if not term.then):
        total = convolution.full(g, part.x, part.kernel, part.bias, x.extent, total).var(g)
    assert total is not None
    return dense(total, outputs, x.extent)


def _plain(g: Builder, conv: Pointwise) -> Blocked:
    return replace(convolution.full(g, conv.x, conv.kernel, conv.bias, conv.x.extent), origin=conv)


def _added(g: Builder, one: Var, other: Var) -> Var:
    """Sizes that differ must fail, as they did in the concatenation, rather than broadcast."""
    return g.Reshape(one + other, g.Min(g.Shape(one), g.Shape(other)), allowzero=1)


def _term(conv: Pointwise, is_sole_reader: bool, unshared: Collection[ir.Value]) -> _Term:
    direct = _merged(conv, unshared if is_sole_reader else ())
    if not isinstance(resized := conv.x.origin, Resized):
        return direct
    early = _merged(replace(conv, x=resized.x), unshared if is_sole_reader else ())
    share = likely_pixels(resized.x.extent) / likely_pixels(conv.x.extent)
    work = early.work * share + _RESIZING * (round_up(len(conv.kernel)) - is_sole_reader * conv.x.width)
    return _Term(early.conv, work, resized) if share < 1 and work < direct.work else direct


def _merged(conv: Pointwise, unshared: Collection[ir.Value]) -> _Term:
    outputs = round_up(len(conv.kernel))
    alone = _Term(conv, conv.x.width * outputs)
    if not isinstance(first := conv.x.origin, Pointwise):
        return alone
    work = first.x.width * (outputs - (conv.x.value in unshared) * conv.x.width)
    if work >= alone.work:
        return alone
    second = conv.kernel[:, :, 0, 0].astype(np.float64)
    kernel = (second @ first.kernel[:, :, 0, 0])[:, :, None, None]
    return _Term(Pointwise(first.x, kernel, second @ first.bias + conv.bias), work)
