"""Repairs for programs saved before Paddle had 0-D tensors."""

from __future__ import annotations

from converters.program import Program, TensorType, tagged


def keep_sliced_axis(program: Program) -> None:
    """A slice that drops every axis was typed [1], and its users join it with other 1-D values."""
    for op in program.body.walk():
        if op.name != "slice" or op.operands[0] is None:
            continue
        source, result = op.operands[0].type, op.results[0].type
        if isinstance(source, TensorType) and isinstance(result, TensorType) and result.rank == 1:
            dropped = op.attrs["decrease_axis"]
            if len(dropped) == source.rank:
                op.tagged_attrs["decrease_axis"] = tagged("0.a_i64", dropped[1:])
