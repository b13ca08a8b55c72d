"""Edits that make a program mean to its converters what it means to Paddle."""

from __future__ import annotations

from collections.abc import Callable, Collection

from converters.program import Program
from converters.repairs.attributes import narrow_float_attributes
from converters.repairs.dataflow import drop_dead_operators, remove_mutation
from converters.repairs.legacy_ranks import keep_sliced_axis

REPAIRS: tuple[Callable[[Program], None], ...] = (
    remove_mutation,  # First: until then, a write to an operand looks like dead code.
    drop_dead_operators,
    narrow_float_attributes,
    keep_sliced_axis,
)


def repair(program: Program, skip: Collection[str] = ()) -> None:
    for step in REPAIRS:
        if step.__name__ not in skip:
            step(program)
