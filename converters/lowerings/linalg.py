"""Factorisations and what they solve. ONNX has only Det, so each is a Loop over the columns of a whole batch."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings.diagonals import diagonal
from converters.lowerings.operands import broadcast_sizes
from converters.lowerings.products import transposed
from converters.lowerings.registry import lowering


def _positions(g: Builder, x: Var) -> tuple[Var, Var]:
    """Row numbers as a column, and column numbers as a row."""
    return g.arange(x.size(-2))[:, None], g.arange(x.size(-1))


def _row(g: Builder, x: Var, index: Var) -> Var:
    return g.Gather(x, index.unsqueeze(0), axis=-2)


def _column(g: Builder, x: Var, index: Var) -> Var:
    return g.Gather(x, index.unsqueeze(0), axis=-1)


def _main_diagonal(g: Builder, x: Var) -> Var:
    return diagonal(g, x, offset=0, axis1=-2, axis2=-1)


def _identity(g: Builder, like: Var) -> Var:
    """One square matrix for each in `like`, with as many rows."""
    rows = g.arange(like.size(-2))
    return _batched(g.Equal(rows[:, None], rows).astype(like.dtype), like.sizes(0, -2), like.rank)


def _batched(x: Var, batch: Var, rank: int) -> Var:
    return x.expand(batch, 1, 1).hint([None] * (rank - 2) + list(x.shape[-2:]))


def _with_common_batch(g: Builder, x: Var, y: Var) -> tuple[Var, Var]:
    batch = broadcast_sizes(g, [x[..., :0, :0], y[..., :0, :0]])[:-2]
    return _batched(x, batch, max(x.rank, y.rank)), _batched(y, batch, max(x.rank, y.rank))


def _swap_rows(g: Builder, x: Var, one: Var, other: Var) -> Var:
    """`other` is shaped [..., 1, 1]: a row for each matrix."""
    rows, _ = _positions(g, x)
    order = g.Where(g.Equal(rows, one), other, g.Where(g.Equal(rows, other), one, rows))
    return g.GatherElements(x, order.expand(x.sizes()), axis=-2)


def _eliminate(g: Builder, x: Var) -> tuple[Var, Var]:
    """LU with partial pivoting, as LAPACK packs it, and the row swapped in at each step."""
    rows, columns = _positions(g, x)
    count = g.Min(x.size(-2), x.size(-1))
    steps = g.arange(count)

    def step(k: Var, matrix: Var, swaps: Var) -> list[Var]:
        best = g.ArgMax(g.Where(rows >= k, g.Abs(_column(g, matrix, k)), -1), axis=-2, keepdims=1)
        matrix = _swap_rows(g, matrix, k, best)
        row, column = _row(g, matrix, k), _column(g, matrix, k)
        pivot = _column(g, row, k)
        factors = g.Where(rows > k, column / g.Where(g.Equal(pivot, 0), 1, pivot), 0)
        reduced = matrix - factors * g.Where(columns > k, row, 0)
        packed = g.Where(g.Equal(columns, k), g.Where(rows > k, factors, column), reduced)
        return [packed, g.Where(g.Equal(steps, k), best[..., 0], swaps)]

    unswapped = steps.expand(x.sizes(0, -2), 1).hint([None] * (x.rank - 1))
    packed, swaps = g.loop(step, [x, unswapped], count=count)
    return packed.hint(x.shape), swaps


def _substitute(g: Builder, triangle: Var, y: Var, upper: bool, unit: bool = False) -> Var:
    """Solves triangle @ result = y, reading only the named half of `triangle`. The batches are equal."""
    rows, _ = _positions(g, triangle)
    size = triangle.size(-1)

    def step(trip: Var, rest: Var) -> list[Var]:
        k = size - 1 - trip if upper else trip
        column, solved = _column(g, triangle, k), _row(g, rest, k)
        solved = solved if unit else solved / _row(g, column, k)
        return [
            g.Where(rows < k if upper else rows > k, rest - column * solved, g.Where(g.Equal(rows, k), solved, rest))
        ]

    return g.loop(step, [y], count=size)[0].hint(y.shape)


@lowering("solve")
def solve(g: Builder, x: Var, y: Var) -> Var:
    is_vector = y.rank == 1
    x, y = _with_common_batch(g, x, y[:, None] if is_vector else y)
    size = x.size(-1)
    packed, _ = _eliminate(g, g.Concat(x, y, axis=-1))
    triangle = failing_if(g, g.Equal(_main_diagonal(g, packed), 0), packed[..., :size], "a matrix is singular")
    result = _substitute(g, triangle, packed[..., size:], upper=True)
    return result[..., 0] if is_vector else result


@lowering("inverse")
def inverse(g: Builder, x: Var) -> Var:
    return solve(g, x, _identity(g, x))


@lowering("triangular_solve")
def triangular_solve(g: Builder, x: Var, y: Var, *, upper: bool, transpose: bool, unitriangular: bool) -> Var:
    x, y = _with_common_batch(g, transposed(x) if transpose else x, y)
    return _substitute(g, x, y, upper != transpose, unitriangular)


@lowering("matrix_power")
def matrix_power(g: Builder, x: Var, *, n: int) -> Var:
    if n <= 0:
        return matrix_power(g, inverse(g, x), n=-n) if n else _identity(g, x)
    if n == 1:
        return x
    even = matrix_power(g, x @ x, n=n // 2)
    return even @ x if n % 2 else even


def _determinant_factors(g: Builder, x: Var) -> Var:
    """Numbers whose product along the last axis is the determinant."""
    packed, swaps = _eliminate(g, x)
    pivots = _main_diagonal(g, packed)
    return g.Where(g.Equal(swaps, g.arange(x.size(-1))), pivots, -pivots)


@lowering("det")
def det(g: Builder, x: Var) -> Var:
    return g.ReduceProd(_determinant_factors(g, x), [-1], keepdims=0) if x.dtype == np.float64 else g.Det(x)


@lowering("slogdet_v2")
def sign_and_log_det(g: Builder, x: Var) -> tuple[Var, Var]:
    factors = _determinant_factors(g, x)
    return g.ReduceProd(g.Sign(factors), [-1], keepdims=0), g.ReduceSum(g.Log(g.Abs(factors)), [-1], keepdims=0)


@lowering("slogdet")
def slogdet(g: Builder, x: Var) -> Var:
    """Paddle takes the logarithm last, so it overflows with the determinant."""
    value = det(g, x)[None]
    return g.Concat(g.Sign(value), g.Log(g.Abs(value)), axis=0)


@lowering("cholesky")
def cholesky(g: Builder, x: Var, *, upper: bool) -> Var:
    """Reads only the half that it returns."""
    x = transposed(x) if upper else x
    rows, columns = _positions(g, x)

    def step(k: Var, matrix: Var) -> list[Var]:
        column = _column(g, matrix, k)
        column = g.Where(rows >= k, column / g.Sqrt(_row(g, column, k)), 0)
        return [g.Where(g.Equal(columns, k), column, matrix - column * transposed(column))]

    lower = g.loop(step, [x], count=x.size(-1))[0].hint(x.shape)
    lower = failing_if(g, ~(_main_diagonal(g, lower) > 0), lower, "a matrix is not positive definite")
    return transposed(lower) if upper else lower


@lowering("cholesky_solve")
def cholesky_solve(g: Builder, y: Var, factor: Var, *, upper: bool) -> Var:
    lower, y = _with_common_batch(g, transposed(factor) if upper else factor, y)
    return _substitute(g, transposed(lower), _substitute(g, lower, y, upper=False), upper=True)


@lowering("lu")
def lu(g: Builder, x: Var) -> tuple[Var, Var, Var]:
    """Counting from 1, the pivots and the position of the first zero on the diagonal."""
    packed, swaps = _eliminate(g, x)
    zeros = g.Equal(_main_diagonal(g, packed), 0).astype(np.int32)
    first = (g.ArgMax(zeros, axis=-1, keepdims=0) + 1).astype(np.int32)
    return packed, swaps + 1, first * g.ReduceMax(zeros, [-1], keepdims=0)


def _permutation(g: Builder, packed: Var, pivots: Var) -> Var:
    """The matrix that applies the swaps of an LU factorisation."""
    swaps = pivots.astype(np.int64)[..., None] - 1

    def step(k: Var, matrix: Var) -> list[Var]:
        return [_swap_rows(g, matrix, k, _row(g, swaps, k))]

    return g.loop(step, [_identity(g, packed)], count=pivots.size(-1))[0]


@lowering("lu_unpack")
def lu_unpack(g: Builder, packed: Var, pivots: Var) -> tuple[Var, Var, Var]:
    count = g.Min(packed.size(-2), packed.size(-1))
    lower = g.Trilu(packed, -1, upper=0) + g.Equal(*_positions(g, packed)).astype(packed.dtype)
    return transposed(_permutation(g, packed, pivots)), lower[..., :count], g.Trilu(packed)[..., :count, :]


@lowering("lu_solve")
def lu_solve(g: Builder, y: Var, packed: Var, pivots: Var, *, trans: str) -> Var:
    permutation = _permutation(g, packed, pivots)
    if trans == "N":
        return _substitute(g, packed, _substitute(g, packed, permutation @ y, upper=False, unit=True), upper=True)
    flipped = transposed(packed)
    return transposed(permutation) @ _substitute(g, flipped, _substitute(g, flipped, y, False), upper=True, unit=True)


@lowering("qr")
def qr(g: Builder, x: Var, *, mode: str) -> tuple[Var | None, Var]:
    """Householder reflections with LAPACK's signs. Reflecting an identity beside `x` collects Q."""
    x = x.astype(np.float64)  # In which no square of a float32 overflows.
    rows, _ = _positions(g, x)
    width, count = x.size(-1), g.Min(x.size(-2), x.size(-1))

    def step(k: Var, matrix: Var) -> list[Var]:
        column = _column(g, matrix, k)
        head, tail = _row(g, column, k), g.Where(rows > k, column, 0)
        spill = g.ReduceSumSquare(tail, [-2])
        length = g.Sqrt(head * head + spill)
        length = g.Where(head < 0, -length, length)
        normal = g.Where(g.Equal(rows, k), head + length, tail)
        weight = g.Where(spill > 0, 1 / (length * (head + length)), 0)
        return [matrix - normal * weight * (transposed(normal) @ matrix)]

    (both,) = g.loop(step, [g.Concat(x, _identity(g, x), axis=-1)], count=count)
    both = both if mode == "complete" else both[..., :count, :]
    return None if mode == "r" else transposed(both[..., width:]), g.Trilu(both[..., :width])
