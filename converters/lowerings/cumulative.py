"""Running sums, products and extremes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import flattened
from converters.lowerings.registry import lowering
from converters.lowerings.unary import floating, is_integral, log1p

Combine = Callable[[Sequence[Var], Sequence[Var]], Sequence[Var]]


def scan(g: Builder, items: Sequence[Var], combine: Combine) -> list[Var]:
    """Running results of an associative `combine(earlier, later)` along the last axis, in log2(length) passes."""
    shape = items[0].shape

    def widen(reach: Var | int, parts: Sequence[Var]) -> list[Var]:
        joined = combine([part[..., :-reach] for part in parts], [part[..., reach:] for part in parts])
        return [g.Concat(part[..., :reach], tail, axis=-1).hint(shape) for part, tail in zip(parts, joined)]

    if shape[-1] is not None:
        for power in range(max(shape[-1] - 1, 0).bit_length()):
            items = widen(2**power, items)
        return list(items)
    length = items[0].size(-1)

    def trip(_: Var, reach: Var, *parts: Var) -> list[Var]:
        return [reach * 2 < length, reach * 2, *widen(reach, parts)]

    return [part.hint(shape) for part in g.loop(trip, [g.const(1), *items], while_=length > 1)[1:]]


def after_identity(g: Builder, x: Var, identity: float) -> Var:
    """Puts one element in front of the last axis."""
    return g.Concat(g.full([x.sizes(0, -1), 1], identity, x.dtype).hint([*x.shape[:-1], 1]), x, axis=-1)


def _accumulate(
    g: Builder, x: Var, axis: int, join: Callable[[Var, Var], Var], identity: float, exclusive: bool, reverse: bool
) -> Var:
    if x.rank == 0:
        return g.const(identity, x.dtype) if exclusive else x
    rows = x.moveaxis(axis, -1)
    rows = rows[..., ::-1] if reverse else rows
    rows = after_identity(g, rows, identity)[..., :-1] if exclusive else rows
    (rows,) = scan(g, [rows], lambda earlier, later: [join(earlier[0], later[0])])
    return (rows[..., ::-1] if reverse else rows).moveaxis(-1, axis)


@lowering("cumsum")
def cumsum(g: Builder, x: Var, axis: Var, *, flatten: bool, exclusive: bool, reverse: bool) -> Var:
    if flatten or x.rank == 0:
        x, axis = flattened(g, x), g.const(0)
    sums = g.CumSum(x, axis.astype(np.int64).scalar(), exclusive=int(exclusive), reverse=int(reverse))
    return _unless_alone(g, x, sums) if exclusive else sums


def _unless_alone(g: Builder, x: Var, sums: Var) -> Var:
    """Paddle copies a tensor of one element, even for an exclusive sum."""
    return g.Where(g.Equal(g.Size(x), 1), x, sums) if set(x.shape) <= {1, None} else sums


@lowering("cumprod")
def cumprod(g: Builder, x: Var, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Var:
    return _accumulate(g, x, dim, g.Mul, 1, exclusive, reverse)


@lowering("logcumsumexp")
def logcumsumexp(g: Builder, x: Var, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Var:
    def add_in_log_space(one: Var, other: Var) -> Var:
        gap = g.Where(g.Equal(one, other), 0, g.Abs(one - other))  # Equal infinities would give NaN.
        return g.Max(one, other) + log1p(g, g.Exp(-gap))

    x = floating(flattened(g, x) if flatten else x)
    lowest = float(np.finfo(x.dtype).min)
    terms = g.Max(x, lowest)  # Paddle's sum starts from the lowest finite number.
    sums = _accumulate(g, terms, 0 if flatten else axis, add_in_log_space, lowest, exclusive, reverse)
    return _unless_alone(g, x, sums)


def _running_extreme(at_least: str, g: Builder, x: Var, *, axis: int) -> tuple[Var, Var]:
    """The latest of equal values wins, and NaN beats every number."""
    if x.rank == 0:
        return x, g.const(0)

    def better(earlier: Sequence[Var], later: Sequence[Var]) -> list[Var]:
        wins = g.emit(at_least, later[0], earlier[0])
        wins = wins if is_integral(x) else wins | g.IsNaN(later[0])
        return [g.Where(wins, new, old) for new, old in zip(later, earlier)]

    rows = x.moveaxis(axis, -1)
    positions = g.arange(rows.size(-1)).expand(rows.sizes()).hint(rows.shape)
    values, indices = scan(g, [rows, positions], better)
    return values.moveaxis(-1, axis), indices.moveaxis(-1, axis)


cummax = lowering("cummax")(functools.partial(_running_extreme, "GreaterOrEqual"))
cummin = lowering("cummin")(functools.partial(_running_extreme, "LessOrEqual"))
