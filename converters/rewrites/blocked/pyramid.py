"""Cheaper forms of the 3x3 convolutions in feature pyramids and decoders.

A convolution is linear, so over a sum or a concatenation it can take each part in that part's cheapest form:
- Over a nearest upsampling by 2, each output sees only 2x2 distinct pixels. Four 2x2 convolutions at the low
  resolution, one for each position in a 2x2 cell, do 4/9 of the work.
- Over a 1x1 convolution that widens its input, even with a gate after it, the two kernels multiply into one that reads
  the narrow input.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked import convolution
from converters.rewrites.blocked.geometry import Extent
from converters.rewrites.blocked.tensor import (
    Blocked,
    Gated,
    Pointwise,
    Resized,
    Total,
    dense,
    interleave,
    join,
    parts_of,
    upsample,
)

_WORTHWHILE = 0.8  # Of the plain convolution's work: the parts cost extra passes over memory.
# For the even and the odd output row: which of the three taps fall on the first and on the second source row.
_TAPS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)


@dataclass(frozen=True)
class _Term:
    x: Blocked
    kernel: np.ndarray

    @property
    def is_upsampled(self) -> bool:
        return isinstance(origin := self.x.origin, Resized) and origin.repeats > 0 and origin.repeats % 2 == 0

    @property
    def narrow(self) -> tuple[Pointwise, Blocked] | None:
        """The widening convolution and the gate that made it. A bias would not reach the padding."""
        if not isinstance(gated := self.x.origin, Gated) or not isinstance(source := gated.x.origin, Pointwise):
            return None
        return (source, gated.gate) if source.x.width < self.x.width and not source.bias.any() else None

    @property
    def work(self) -> int:
        return 4 * self.x.width if self.is_upsampled else 9 * (self.narrow[0].x if self.narrow else self.x).width


def by_parts(g: Builder, x: Blocked, kernel: np.ndarray, bias: np.ndarray, extent: Extent) -> Blocked | None:
    """For a 3x3 kernel with stride and padding 1. None unless it saves work."""
    terms = _terms(x, kernel)
    if sum(term.work for term in terms) > _WORTHWHILE * 9 * x.width:
        return None
    total: Var | None = None
    if upsampled := [term for term in terms if term.is_upsampled]:
        total, bias = _at_half_size(g, upsampled, bias, extent), np.zeros_like(bias)
    sides = None
    if isinstance(x.origin, Total) and len({term.x.extent for term in terms}) > 1:
        # A side that is 1 at run time is broadcast. An upsampled side never is.
        maps = [total, *(term.narrow[0].x.var(g) for term in terms if term.narrow)]
        sides = g.Max(*(item.sizes(2) for item in maps if item is not None))
    for term in sorted((term for term in terms if not term.is_upsampled), key=lambda term: not term.narrow):
        if term.narrow:
            total = _through_gate(g, *term.narrow, term.kernel, bias, total, sides)
        else:
            total = convolution.full(g, term.x, term.kernel, bias, extent, total, pads=[1] * 4).var(g)
        bias = np.zeros_like(bias)
    assert total is not None
    return dense(total, len(kernel), extent)


def _terms(x: Blocked, kernel: np.ndarray) -> list[_Term]:
    if isinstance(x.origin, Total):
        return [_Term(part, kernel) for part in x.origin.parts]
    return [_Term(*part) for part in parts_of(x, kernel)]


def _at_half_size(g: Builder, terms: list[_Term], bias: np.ndarray, extent: Extent) -> Var:
    origins = [term.x.origin for term in terms if isinstance(term.x.origin, Resized)]
    x = join(g, [upsample(g, origin.x, (origin.repeats // 2,) * 2) for origin in origins])
    kernel = np.concatenate([term.kernel for term in terms], axis=1)

    def phase(row: int, column: int) -> Var:
        taps = np.einsum("ay,bx,oiyx->oiab", _TAPS[row], _TAPS[column], kernel)
        return convolution.full(g, x, taps, bias, x.extent, pads=[1 - row, 1 - column, row, column]).by_blocks(g)

    cells = [phase(row, column) for row in (0, 1) for column in (0, 1)]
    return dense(interleave(g, cells, x.var(g), len(kernel)), len(kernel), extent).var(g)


def _through_gate(
    g: Builder,
    widening: Pointwise,
    gate: Blocked,
    kernel: np.ndarray,
    bias: np.ndarray,
    plus: Var | None,
    sides: Var | None,
) -> Var:
    """The combined kernel is linear in the gate, and so differs for each image of a batch.

    `sides` is a height and width that the input must first be broadcast to.
    """
    x = widening.x
    shares = [kernel[:, [channel]] * row[None] for channel, row in enumerate(widening.kernel)]
    packed = np.stack([convolution.packed_for(x, share) for share in shares])
    kernels = gate.var(g).reshape(-1, gate.width) @ gate.spread(packed.reshape(len(packed), -1))

    def convolve(image: Var, weights: Var, addend: Var | None) -> list[Var]:
        weights = weights.reshape(packed.shape[1:])
        result = g.Conv(image, weights, convolution.padded(bias), addend, pads=[1] * 4, domain=NCHWC)
        return [dense(result, len(kernel), x.extent).var(g)]

    def one_by_one() -> list[Var]:
        images = x if sides is None else x.from_blocks(x.by_blocks(g).expand(sides, 1), x.extent)

        def image(i: Var) -> list[Var]:
            return convolve(images.var(g)[i : i + 1], kernels[i], None if plus is None else plus[i : i + 1])

        return g.loop(image, [], count=x.var(g).size(0))

    is_direct = g.Equal(x.var(g).size(0), 1)
    if sides is not None:
        fits = g.Equal(x.var(g).sizes(2), sides)
        is_direct = is_direct & fits[0] & fits[1]
    (result,) = g.cond(is_direct, lambda: convolve(x.var(g), kernels, plus), one_by_one)
    return result.reshape(x.var(g).sizes(0, 1), packed.shape[1], x.var(g).sizes(2) if sides is None else sides)
