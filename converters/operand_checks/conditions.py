"""Conditions that many checks share. What is known at conversion folds away, so a static model pays nothing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.formulas import unknowns_in
from converters.graph.matching import maker, near
from converters.graph.sizes import shape_of
from converters.lowerings.operands import Int
from converters.operand_checks.registry import Check
from converters.paddle_model.program import Op


def any_of(g: Builder, conditions: Iterable[Var]) -> Var:
    possible = [item for item in conditions if item.const is None or item.const.any()]
    return functools.reduce(operator.or_, possible) if possible else g.const(False)


def all_of(g: Builder, conditions: Sequence[Var]) -> Var:
    if any(item.const is not None and not item.const.any() for item in conditions):
        return g.const(False)
    open_ones = [item for item in conditions if item.const is None or not item.const.all()]
    return functools.reduce(operator.and_, open_ones) if open_ones else g.const(True)


def differ(g: Builder, one: Int, other: Int) -> Var:
    return ~g.Equal(one, other)


def empty_axes(x: Var, axes: Iterable[int] | None = None) -> list[Var]:
    return [x.size(axis) < 1 for axis in (range(x.rank) if axes is None else axes)]


def movable_axes(x: Var, op: Op) -> list[int]:
    """The axes whose least size can be checked at the graph's input, where the check hinders no rewrite."""
    is_nested = "/" in op.position
    return [axis for axis, size in enumerate(shape_of(x.value) or ()) if len(unknowns_in(size)) == 1 and not is_nested]


def not_empty(x: Var, axes: Iterable[int] | None = None) -> Check:
    return Check(empty_axes(x, axes), x, "an operand is empty")


def in_range(index: Var, size: Int, what: str = "an index", from_end: bool = False) -> Check:
    """From 0 up to `size`; with `from_end`, from -size."""
    g, reason = index.g, f"{what} is out of range"
    size = size if isinstance(size, Var) else g.const(size)
    if index.const is not None and index.const.size and size.rank == 0 and (from_end or index.const.min() >= 0):
        return Check(size < max(int(index.const.max()) + 1, -int(index.const.min())), index, reason)
    if size.rank == 0 and (count := _counted_up_to(index)) is not None:  # As positions are, so sizes alone decide.
        return Check((count > size) & ~any_of(g, empty_axes(index)), index, reason)
    wide = index.astype(np.int64)
    return Check((wide < (-size if from_end else 0)) | (wide >= size), index, reason)


def _counted_up_to(index: Var) -> Var | None:
    """n, if it holds 0 to n - 1 in any shape and any number of times."""
    while node := maker(index, "Unsqueeze", "Reshape", "Expand", "Identity", shared=True):
        index = node[0]
    node = maker(index, "Range", shared=True)
    return node[1] if node and index.dtype == np.int64 and near(node[0], 0) and near(node[2], 1) else None


def same_sizes(*tensors: Var, axes: Iterable[int] | None = None) -> Check:
    """For operators that do not broadcast, where ONNX's do. Old programs mix 0-D and one-element tensors."""
    g, first = tensors[0].g, tensors[0]
    others = [x for x in tensors[1:] if axes is not None or x.rank == first.rank]
    axes = range(first.rank) if axes is None else list(axes)
    faults = any_of(g, (differ(g, first.size(axis), x.size(axis)) for x in others for axis in axes))
    return Check(faults, first, "the sizes of its operands differ")


def has_size(x: Var, axis: int, size: Int) -> Check:
    return Check(differ(x.g, x.size(axis), size), x, "an operand has the wrong size")


def cannot_stretch(g: Builder, size: Var, target: Int) -> Var:
    """Broadcasting one way only: ONNX would also stretch the target."""
    return all_of(g, [differ(g, size, 1), differ(g, size, target)])


def not_nan(x: Var) -> Check:
    """For kernels that keep or drop a NaN by the accident of how they compare."""
    return Check(x.g.IsNaN(x) if x.dtype.kind == "f" and x.const is None else x.g.const(False), x, "a value is NaN")


def finite(x: Var) -> Check:
    return Check(
        x.g.IsNaN(x - x) if x.dtype.kind == "f" and x.const is None else x.g.const(False), x, "a value is not finite"
    )
