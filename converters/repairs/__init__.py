"""Edits that make a program mean to its converters what it means to Paddle."""

from __future__ import annotations

from collections.abc import Callable

from converters.paddle_model.program import Program
from converters.repairs.attributes import narrow_float_attributes
from converters.repairs.dataflow import drop_dead_operators, inline_py_layers, pass_offsets, remove_mutation
from converters.repairs.declarations import replace_placeholder_ranks, widen_int16_inputs
from converters.repairs.result_types import correct_result_types

REPAIRS: tuple[Callable[[Program], None], ...] = (
    inline_py_layers,
    remove_mutation,  # Early: until then, a write to an operand looks like dead code.
    pass_offsets,
    drop_dead_operators,
    narrow_float_attributes,
    correct_result_types,
    replace_placeholder_ranks,
    widen_int16_inputs,
)


def repair(program: Program) -> None:
    for step in REPAIRS:
        step(program)
