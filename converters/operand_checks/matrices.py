"""Factorisations, and what they solve."""

from __future__ import annotations

from converters.graph.builder import Builder, Var
from converters.operand_checks.conditions import finite, has_size, in_range, not_empty, same_sizes
from converters.operand_checks.registry import Check, Checks, checks

_OF_SQUARE_MATRICES = ("inverse", "det", "slogdet", "slogdet_v2", "matrix_power", "cholesky", "eigh", "eigvalsh")


def _square(x: Var) -> Check:
    return has_size(x, -1, x.size(-2))


@checks(*_OF_SQUARE_MATRICES)
def square(g: Builder, x: Var) -> Checks:
    yield _square(x)


@checks(*_OF_SQUARE_MATRICES, "lu", "qr", "svd", "svdvals", "matrix_rank", "matrix_rank_tol")
def factorable(g: Builder, x: Var, *_: Var) -> Checks:
    """Given anything else, LAPACK raises or answers by the accident of its pivots."""
    yield finite(x)


@checks("solve", "triangular_solve")
def solvable(g: Builder, matrix: Var, y: Var) -> Checks:
    yield _square(matrix)
    yield has_size(y, -min(2, y.rank), matrix.size(-1))
    yield from map(finite, (matrix, y))


@checks("cholesky_solve")
def cholesky_solve(g: Builder, y: Var, factor: Var) -> Checks:
    yield from solvable(g, factor, y)


@checks("lu_unpack")
def lu_unpack(g: Builder, packed: Var, pivots: Var) -> Checks:
    yield in_range(pivots - 1, packed.size(-2), "a pivot")._replace(on=pivots)
    yield has_size(pivots, -1, g.Min(packed.size(-2), packed.size(-1)))


@checks("lu_solve")
def lu_solve(g: Builder, y: Var, packed: Var, pivots: Var) -> Checks:
    yield from solvable(g, packed, y)
    yield from lu_unpack(g, packed, pivots)
    yield not_empty(y)
    yield same_sizes(y, packed, pivots, axes=range(y.rank - 2))
