"""Operators that broadcast less freely than ONNX's, or that fail on an empty tensor."""

from __future__ import annotations

import itertools
from typing import Any

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import IntArray, declared, entries, known_int, product, result_count, sizes_of
from converters.lowerings.shaping import may_copy_sizes
from converters.operand_checks.conditions import (
    all_of,
    any_of,
    cannot_stretch,
    differ,
    empty_axes,
    movable_axes,
    not_empty,
    same_sizes,
)
from converters.operand_checks.registry import EVERY_OPERATOR, Check, Checks, checks
from converters.paddle_model.program import Op, TensorType

_CANNOT_BROADCAST = "its operands do not broadcast"


def _tensors(operands: tuple[Any, ...]) -> list[Var]:
    return operands[0] if isinstance(operands[0], list) else list(operands)


@checks("where", "add_n", "cross", "gather_tree", "dot", "partial_sum")
def all_alike(g: Builder, *operands: Any) -> Checks:
    yield same_sizes(*_tensors(operands))


@checks("isclose", "allclose")
def two_alike(g: Builder, x: Var, y: Var, *_: Var) -> Checks:
    yield same_sizes(x, y)


@checks("bmm", "bilinear")
def one_batch(g: Builder, x: Var, y: Var, *_: Var | None) -> Checks:
    yield same_sizes(x, y, axes=[0])


@checks("broadcast_tensors", "complex")
def broadcasting(g: Builder, *operands: Any) -> Checks:
    """Each result is stretched on its own, so no one node sees every operand."""
    tensors = _tensors(operands)
    clashes = (
        all_of(g, [cannot_stretch(g, x.size(axis), y.size(axis)), differ(g, y.size(axis), 1)])
        for x, y in itertools.combinations(tensors, 2)
        for axis in range(-min(x.rank, y.rank), 0)
    )
    yield Check(any_of(g, clashes), tensors, _CANNOT_BROADCAST)


def _stretches_to(x: Var, target: list[Any], on: Var) -> Check:
    faults = (cannot_stretch(x.g, x.size(axis), target[axis]) for axis in range(-min(x.rank, len(target)), 0))
    return Check(any_of(x.g, faults), on, _CANNOT_BROADCAST)


@checks("expand")
def expand(g: Builder, x: Var, sizes: IntArray, *, op: Op) -> Checks:
    """A size of -1 keeps the operand's."""
    target = [g.ints(size).scalar() for size in entries(g, sizes, declared(op.results[0]).rank)]
    new = len(target) - x.rank
    clashes = (all_of(g, [cannot_stretch(g, x.size(at), size), size >= 0]) for at, size in enumerate(target[new:]))
    yield Check(any_of(g, clashes), x, _CANNOT_BROADCAST)
    negatives = (size < (0 if at < new else -1) for at, size in enumerate(target) if size.const is None)
    yield Check(any_of(g, negatives), x, "a size is negative")


@checks("expand_as")
def expand_as(g: Builder, x: Var, like: Var | None, *, is_legacy: bool) -> Checks:
    if like is not None:
        yield _stretches_to(x, sizes_of(like), x)
        if None in like.shape and not is_legacy:  # Paddle leaves a -1 in the shape of an empty result.
            yield not_empty(like)


@checks("set_value_with_tensor")
def assignment(g: Builder, x: Var, value: Var, *_: IntArray) -> Checks:
    yield Check(all_of(g, [any_of(g, empty_axes(value)), ~any_of(g, empty_axes(x))]), value, "the value is empty")


@checks("reduce_as")
def reduce_as(g: Builder, x: Var, target: Var) -> Checks:
    yield _stretches_to(target, sizes_of(x), x)
    yield not_empty(x)


@checks("addmm", "baddbmm")
def addmm(g: Builder, addend: Var, x: Var, y: Var, *, op: Op) -> Checks:
    yield _stretches_to(addend, [*sizes_of(x)[:-1], y.size(-1)], x)
    if op.name == "baddbmm":
        yield same_sizes(x, y, axes=[0])
        yield not_empty(x)
        yield not_empty(y)


@checks("matmul", "legacy_matmul")
def matmul(g: Builder, x: Var, y: Var) -> Checks:
    """With an empty operand, Paddle takes the batch from the operand of higher rank, and does not broadcast it."""
    if x.rank != y.rank and min(x.rank, y.rank) > 2:
        low, high = sorted([x, y], key=lambda item: item.rank)
        stretched = any_of(g, (cannot_stretch(g, low.size(axis), high.size(axis)) for axis in range(-low.rank, -2)))
        yield Check(all_of(g, [stretched, any_of(g, empty_axes(x) + empty_axes(y))]), x, "an operand is empty")


@checks("einsum")
def einsum(g: Builder, operands: list[Var], *, equation: str) -> Checks:
    """A letter that an operand repeats names a diagonal."""
    for x, term in zip(operands, equation.replace(" ", "").partition("->")[0].split(",")):
        letters = term.replace("...", "." * (x.rank + 3 - len(term)))
        pairs = ((axis, letters.index(letter)) for axis, letter in enumerate(letters) if letter != ".")
        faults = any_of(g, (differ(g, x.size(axis), x.size(first)) for axis, first in pairs if axis != first))
        yield Check(faults, x, "a diagonal's axes differ in size")


@checks("cross")
def cross(g: Builder, x: Var, y: Var, *, axis: int) -> Checks:
    axes = range(x.rank) if axis == 9 else [axis]  # 9 stands for the first axis of size 3.
    yield Check(all_of(g, [differ(g, x.size(at), 3) for at in axes]), x, "its vectors do not have 3 elements")


@checks("fused_softmax_mask")
def masked_softmax(g: Builder, x: Var, mask: Var) -> Checks:
    yield same_sizes(mask, x, axes=[0, 2, 3])
    yield Check(differ(g, mask.size(1), 1), mask, "the mask has more than one head")


@checks("reshape", "legacy_reshape")
def reshape(g: Builder, x: Var, sizes: IntArray, *, is_legacy: bool, op: Op) -> Checks:
    """For an empty tensor Paddle reads a 0 as a size, not as a copy of one. Beside -1, a legacy program raises."""
    target = g.ints(sizes)
    if 0 in x.shape or not may_copy_sizes(target):
        return
    wanted = [g.ints(size).scalar() for size in entries(g, target, declared(op.results[0]).rank)]
    is_ambiguous = is_legacy and any(size.const == -1 for size in wanted)
    # A check that stayed here would keep attention from fusing.
    movable = movable_axes(x, op)
    for axis, size in enumerate(wanted[: x.rank]):
        if size.const == 0 or (size.const is None and target.value.producer() is None):
            empties = empty_axes(x, (other for other in movable if other != axis or is_ambiguous))
            yield Check([all_of(g, [g.Equal(size, 0), empty]) for empty in empties], x, "the tensor is empty")


@checks("split")
def split(g: Builder, x: Var, sections: IntArray, axis: Var, *, op: Op) -> Checks:
    """A section of -1 takes the rest, which must not be empty."""
    sizes = [g.ints(size).scalar() for size in entries(g, sections, result_count(op))]
    is_too_short = x.size(known_int(axis, "the axis")) < sum(sizes[1:], sizes[0]) + 2
    yield Check(all_of(g, [any_of(g, (size < 0 for size in sizes)), is_too_short]), x, "the axis is too short")


@checks("max", "min", "amax", "amin")
def extremes(g: Builder, x: Var, axis_operand: IntArray | None = None, *, axis: Any = ()) -> Checks:
    named = g.ints(axis if axis_operand is None else axis_operand).const
    yield not_empty(x, named.tolist() if named is not None and named.size and x.rank else None)


@checks("sum")
def total(g: Builder, x: Var, *_: IntArray, dtype: Any = None) -> Checks:
    if x.dtype.kind == "f" and dtype is not None and dtype != x.dtype:  # Paddle ignores it for an empty tensor.
        yield not_empty(x)


@checks(EVERY_OPERATOR)
def branch_results(g: Builder, *operands: Any, is_legacy: bool, op: Op) -> Checks:
    """Paddle leaves the result of a branch unset if it is empty, and what reads it fails or gets a wrong shape."""
    for x, value in zip(operands, op.operands) if not is_legacy else ():
        if value and value.producer and value.producer.name == "if" and isinstance(value.type, TensorType):
            yield not_empty(x)


@checks("full_batch_size_like")
def full_batch_size_like(g: Builder, x: Var) -> Checks:
    yield not_empty(x)  # Paddle would give the result the shape of `x`.


@checks("spectral_norm")
def spectral_norm(g: Builder, weight: Var, u: Var, v: Var, *, dim: int) -> Checks:
    others = product([size for axis, size in enumerate(sizes_of(weight)) if axis != dim])
    faults = any_of(g, [differ(g, u.size(0), weight.size(dim)), differ(g, v.size(0), others)])
    yield Check(faults, weight, "its vectors do not fit the weight")
