"""ONNX Runtime's Concat ignores the sizes of an empty operand, and leaves that part of its result unwritten."""

from __future__ import annotations

from converters.graph import formulas, sizes
from converters.graph.builder import Builder, Var
from converters.lowerings.operands import known_int
from converters.operand_checks.conditions import not_empty, same_sizes
from converters.operand_checks.registry import Checks, checks


@checks("concat")
def concat(g: Builder, items: list[Var], axis: Var) -> Checks:
    rank = max(1, *(x.rank for x in items))
    yield from _agreeing([x for x in items if x.rank == rank], set(range(rank)) - {known_int(axis, "the axis") % rank})


@checks("stack")
def stack(g: Builder, items: list[Var]) -> Checks:
    yield from _agreeing(items, set(range(min(x.rank for x in items))))


def _agreeing(items: list[Var], axes: set[int]) -> Checks:
    for axis in sorted(axes):
        found = {shape[axis] for x in items if (shape := sizes.shape_of(x.value))}
        if len(found) < 2:
            continue
        if all(map(formulas.grows, found)) and len(set(map(formulas.unknowns_in, found))) == 1:
            # Levels of one image. Concat compares them unless one is empty, and that check can move to the input.
            yield from (not_empty(x, [axis]) for x in items)
        else:
            yield same_sizes(*items, axes=[axis])
