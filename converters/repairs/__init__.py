"""Edits that make a program mean to its converters what it means to Paddle."""

from __future__ import annotations

from collections.abc import Callable, Collection

from converters.program import Program
from converters.repairs.attributes import narrow_float_attributes
from converters.repairs.dataflow import drop_dead_operators, remove_mutation
from converters.repairs.declarations import (
    forget_guessed_sizes,
    replace_placeholder_ranks,
    retype_equal_all,
    widen_int16_inputs,
)

REPAIRS: tuple[Callable[[Program], None], ...] = (
    remove_mutation,  # First: until then, a write to an operand looks like dead code.
    drop_dead_operators,
    narrow_float_attributes,
    replace_placeholder_ranks,
    forget_guessed_sizes,
    retype_equal_all,
    widen_int16_inputs,
)


def repair(program: Program, skip: Collection[str] = ()) -> None:
    for step in REPAIRS:
        if step.__name__ not in skip:
            step(program)
