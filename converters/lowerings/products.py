"""Matrix, tensor and vector products."""

from __future__ import annotations

import functools
import operator
import string

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.diagonals import diagonal
from converters.lowerings.reductions import element_count, total
from converters.lowerings.registry import lowering
from converters.lowerings.unary import floating, is_integral


def transposed(x: Var) -> Var:
    """Swaps the last two axes. A vector stays as it is."""
    return x.moveaxis(-1, -2) if x.rank > 1 else x


def _scaled(x: Var, factor: float) -> Var:
    return x if factor == 1 else x * factor


@lowering("matmul", "bmm", "mv")
def matmul(g: Builder, x: Var, y: Var, *, transpose_x: bool = False, transpose_y: bool = False) -> Var:
    x, y = transposed(x) if transpose_x else x, transposed(y) if transpose_y else y
    if is_integral(x):  # Paddle multiplies integers in float32.
        x, y = floating(x), floating(y)
    if y.rank == 1 and x.rank > 1:  # ONNX Runtime fuses a Transpose into a product with a vector wrongly.
        return (x @ y.unsqueeze(1)).squeeze(-1)
    return x @ y


@lowering("legacy_matmul")
def legacy_matmul(g: Builder, x: Var, y: Var, *, transpose_x: bool, transpose_y: bool, alpha: float) -> Var:
    return _scaled(matmul(g, x, y, transpose_x=transpose_x, transpose_y=transpose_y), alpha)


@lowering("matmul_with_flatten")
def matmul_with_flatten(g: Builder, x: Var, y: Var, *, x_num_col_dims: int, y_num_col_dims: int) -> Var:
    """The legacy `mul`: contracts the last axes of `x` with the first axes of `y`."""
    rows, columns = x.sizes(0, x_num_col_dims), y.sizes(y_num_col_dims)
    if x.rank != x_num_col_dims + 1:
        x = x.reshape(rows, element_count(x, range(x_num_col_dims, x.rank)))
    if y.rank == 2 and y_num_col_dims == 1:
        return x @ y
    result = x @ g.Flatten(y, axis=y_num_col_dims)
    return result.reshape(rows, columns)


@lowering("addmm", "baddbmm")
def addmm(g: Builder, addend: Var, x: Var, y: Var, *, beta: float, alpha: float) -> Var:
    result = _scaled(x @ y, alpha)
    return result + _scaled(addend, beta) if beta else result  # As in BLAS, a factor of 0 hides NaN.


@lowering("dot")
def dot(g: Builder, x: Var, y: Var) -> Var:
    return total(g, x * y, [-1])


@lowering("multi_dot")
def multi_dot(g: Builder, factors: list[Var]) -> Var:
    """Brackets the chain for the fewest multiplications, guessing at sizes that are not known."""
    sizes = [factors[0].shape[0] if factors[0].rank > 1 else 1]
    sizes += [factor.shape[-1] for factor in factors[:-1]] + [factors[-1].shape[-1] if factors[-1].rank > 1 else 1]
    guesses = [size or 64 for size in sizes]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of factors[start:stop], and where to split them."""
        options = [
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + guesses[start] * guesses[cut] * guesses[stop], cut)
            for cut in range(start + 1, stop)
        ]
        return min(options, default=(0, start))

    def chain(start: int, stop: int) -> Var:
        cut = cheapest(start, stop)[1]
        if cut == start:
            return factors[start]
        return matmul(g, chain(start, cut), chain(cut, stop))

    return chain(0, len(factors))


@lowering("einsum")
def einsum(g: Builder, operands: list[Var], *, equation: str) -> Var:
    """Paddle has already made the output explicit. ONNX needs all ellipses equally long, so they become letters."""
    sources, target = equation.replace(" ", "").split("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = sources.split(",")
    widths = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms)]
    terms = [term.replace("...", spare[:width][::-1]) for term, width in zip(terms, widths)]
    target = target.replace("...", spare[: max(widths)][::-1])
    if len(set(target)) < len(target):
        raise Decline("its output repeats a subscript")

    def sums_of_nothing() -> list[Var]:
        letters = list(dict.fromkeys(target + "".join(terms)))
        shapes = ([x.size(term.index(c)) if c in term else 1 for c in letters] for x, term in zip(operands, terms))
        zeros = functools.reduce(operator.add, (g.full(shape, 0, np.float32) for shape in shapes))
        summed = g.ints(range(len(target), len(letters)))
        return [g.ReduceSum(zeros, summed, keepdims=0, noop_with_empty_axes=1).astype(operands[0].dtype)]

    # ONNX Runtime's Einsum dies when it transposes an empty operand.
    is_empty = functools.reduce(operator.or_, (element_count(x, range(x.rank)) < 1 for x in operands))
    (result,) = g.cond(
        is_empty, sums_of_nothing, lambda: [g.Einsum(*operands, equation=f"{','.join(terms)}->{target}")]
    )
    return result.hint([None] * len(target))


@lowering("kron")
def kron(g: Builder, x: Var, y: Var) -> Var:
    rank = max(x.rank, y.rank)
    x, y = (item.unsqueeze(*range(rank - item.rank)) for item in (x, y))
    blocks = x.unsqueeze(*range(1, 2 * rank, 2)) * y.unsqueeze(*range(0, 2 * rank, 2))
    return blocks.reshape([x.size(axis) * y.size(axis) for axis in range(rank)])


@lowering("cross")
def cross(g: Builder, x: Var, y: Var, *, axis: int) -> Var:
    def along(index: int) -> list[Var]:
        x1, x2, y1, y2 = (g.Gather(v, order, axis=index) for v in (x, y) for order in ([1, 2, 0], [2, 0, 1]))
        return [x1 * y2 - x2 * y1]

    def along_first_fitting(candidates: list[int]) -> list[Var]:
        first, *rest = candidates
        if not rest:
            return along(first)
        return g.cond(g.Equal(x.size(first), 3), lambda: along(first), lambda: along_first_fitting(rest))

    # An axis of 9 stands for the first one of size 3, which may be a batch of 3.
    fitting = [index for index, size in enumerate(x.shape) if size in (3, None)]
    return along_first_fitting(fitting if axis == 9 else [axis])[0]


@lowering("trace")
def trace(g: Builder, x: Var, *, offset: int, axis1: int, axis2: int) -> Var:
    return total(g, diagonal(g, x, offset=offset, axis1=axis1, axis2=axis2), [-1])
