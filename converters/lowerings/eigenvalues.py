"""Singular values and symmetric eigenvalues. The vectors are not unique, so they have no conversion."""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.products import transposed
from converters.lowerings.reductions import total
from converters.lowerings.registry import lowering
from converters.lowerings.searching import topk

_MOST_SWEEPS = 60  # About ten are usual.


def _rotate(g: Builder, one: Var, other: Var, noise: Var) -> tuple[Var, Var, Var]:
    """Makes each row of `one` orthogonal to its partner in `other`. Also tells whether any pair needed it."""
    first, second, overlap = (g.ReduceSum(a * b, [-1]) for a, b in ((one, one), (other, other), (one, other)))
    is_needed = g.Abs(overlap) > g.Sqrt(first * second) * 1e-14 + noise
    ratio = (second - first) / (2 * overlap)
    root = g.Sqrt(1 + ratio * ratio)
    tangent = g.Where(is_needed, 1 / (ratio + g.Where(ratio < 0, -root, root)), 0)
    cosine = 1 / g.Sqrt(1 + tangent * tangent)
    return (one - tangent * other) * cosine, (other + tangent * one) * cosine, total(g, is_needed) > 0


@lowering("svdvals")
def singular_values(g: Builder, x: Var) -> Var:
    """One-sided Jacobi in float64. Rows meet as in a round-robin tournament until all are orthogonal."""
    count = g.Min(x.size(-2), x.size(-1))
    x = x.astype(np.float64)
    (x,) = g.cond(x.size(-2) > x.size(-1), lambda: [transposed(x)], lambda: [x])
    half = (count + 1) / 2
    rows = g.Pad(x, g.ints(0, count % 2), None, [-2]).hint([None] * x.rank)
    noise = g.ReduceSumSquare(x, [-2, -1]) * 1e-32
    seats = g.arange(half * 2)
    next_seats = g.ints(seats[:1], seats[2:], seats[1:2])

    def play(_: Var, rows: Var, quiet_rounds: Var) -> list[Var]:
        one, other, has_moved = _rotate(g, rows[..., :half, :], rows[..., : half - 1 : -1, :], noise)
        rows = g.Gather(g.Concat(one, other[..., ::-1, :], axis=-2), next_seats, axis=-2)
        quiet_rounds = g.Where(has_moved, 0, quiet_rounds + 1)
        return [quiet_rounds < half * 2, rows, quiet_rounds]

    rows, _ = g.loop(play, [rows, g.const(0)], count=half * 2 * _MOST_SWEEPS, while_=count > 1)
    return topk(g, g.ReduceL2(rows, [-1], keepdims=0), count)[0]


@lowering("svd")
def svd(g: Builder, x: Var) -> tuple[None, Var]:
    return None, singular_values(g, x)


@lowering("eigvalsh")
def eigvalsh(g: Builder, x: Var, *, uplo: str) -> Var:
    """Once the diagonal is raised by the norm, no eigenvalue is negative, so they are the singular values."""
    half = g.Trilu((x if uplo == "U" else transposed(x)).astype(np.float64))
    x = half + transposed(g.Trilu(half, 1))
    norm, steps = g.ReduceL2(x, [-2, -1]), g.arange(x.size(-1))
    raised = x + norm * g.Equal(steps[:, None], steps).astype(np.float64)
    return singular_values(g, raised)[..., ::-1] - norm[..., 0]


@lowering("eigh")
def eigh(g: Builder, x: Var, *, UPLO: str) -> Var:
    return eigvalsh(g, x, uplo=UPLO)


@lowering("matrix_rank", "matrix_rank_tol")
def matrix_rank(
    g: Builder, x: Var, limit: Var | None = None, *, use_default_tol: bool, hermitian: bool, tol: float = 0.0
) -> Var:
    values = g.Abs(eigvalsh(g, x, uplo="L")) if hermitian else singular_values(g, x)
    if use_default_tol:
        precision = g.Max(x.size(-2), x.size(-1)).astype(np.float64) * float(np.finfo(x.dtype).eps)
        return total(g, values > g.ReduceMax(values, [-1]) * precision, [-1])
    return total(g, values > (tol if limit is None else limit.astype(np.float64)[..., None]), [-1])


@lowering("lstsq")
def lstsq(g: Builder, *_: Var) -> Var:
    raise Decline("its answer depends on the rank that LAPACK estimates")
