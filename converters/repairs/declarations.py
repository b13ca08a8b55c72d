"""Repairs to what legacy programs declare about their variables."""

from __future__ import annotations

import numpy as np

from converters.paddle_model.program import Block, Op, Program, TensorType, Value, tagged
from converters.repairs.result_types import retype


def replace_placeholder_ranks(program: Program) -> None:
    """A legacy exporter declares [1] for a variable that is not set yet, and keeps that for the copies made of it."""

    def visit(block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
            for index, result in enumerate(op.results):
                for source in _copied_from(op, index):
                    old, new = result.type, source and source.type
                    if isinstance(old, TensorType) and isinstance(new, TensorType) and old.rank == 1 < new.rank:
                        result.type = TensorType(new.dtype, (None,) * new.rank)

    if program.legacy:
        visit(program.body)


def _copied_from(op: Op, result: int) -> list[Value | None]:
    if op.name == "if":
        return [block.ops[-1].operands[result] for block in op.blocks]
    if op.name == "select_input":
        return op.operands[1:]
    return op.operands[:1] if op.name in ("assign", "scale", "fetch") else []


def widen_int16_inputs(program: Program) -> None:
    """Paddle's predictor stores an int16 array as int32, and a legacy program's kernels follow what they get."""
    for feed in program.inputs if program.legacy else []:
        (wide,) = feed.results
        if isinstance(wide.type, TensorType) and wide.type.dtype == np.int16:
            feed.results = [Value(wide.type, producer=feed)]
            cast = Op("cast", "1.cast", [*feed.results], [wide], {"dtype": tagged("1.a_dtype", "int32")})
            program.body.ops.insert(program.body.ops.index(feed) + 1, cast)
            saved, wide.type = wide.type, TensorType(np.dtype(np.int32), wide.type.shape)
            retype(program, {wide: saved})
