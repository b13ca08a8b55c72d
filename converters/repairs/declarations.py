"""Repairs to declared types that differ from what Paddle's kernels produce."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from converters.program import Block, Op, Program, TensorType, Type, Value, VectorType, tagged

# Paddle's shape inference for these does arithmetic on the -1 of an unknown size, and can arrive at a plausible one.
_MISCOUNTING = (
    "diag", "diag_embed", "diagonal", "fold", "unfold", "frame", "overlap_add", "pixel_shuffle", "pixel_unshuffle",
    "repeat_interleave", "kron", "unpool", "unpool3d",
)  # fmt: skip
# The dtype of what these return need not follow that of an operand.
_RETYPING = ("cast", "full_like", "full_with_tensor", "where", "masked_fill", "masked_select", "if", "while")


def forget_guessed_sizes(program: Program) -> None:
    """`diag` of a vector of unknown length is declared [0, 0] or [1, 1], and what follows inherits the mistake."""

    def is_guess(op: Op) -> bool:
        return op.name in _MISCOUNTING and _unknown_sizes(op.results[0]) < max(map(_unknown_sizes, op.operands))

    guesses = [result for op in program.body.walk() if is_guess(op) for result in op.results]
    _spread(program, guesses, lambda kind: TensorType(kind.dtype, (None,) * kind.rank), _inherits_sizes)


def _unknown_sizes(value: Value | None) -> int:
    return value.type.shape.count(None) if value and isinstance(value.type, TensorType) else 0


def _inherits_sizes(op: Op) -> bool:
    return op.name not in ("shape", "shape64")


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


def correct_result_dtypes(program: Program) -> None:
    """`equal_all`, and `linspace` in legacy programs, are declared to return the dtype of their first operand."""
    for op in program.body.walk():
        if op.name in ("equal_all", "linspace", "logspace") and isinstance(kind := op.results[0].type, TensorType):
            actual = op.attrs.get("dtype", np.dtype(bool))
            if actual is not None and actual != kind.dtype:
                _change_dtype(program, op.results[0], kind.dtype, actual)


def widen_int16_inputs(program: Program) -> None:
    """Paddle's predictor stores an int16 array as int32, and a legacy program's kernels follow what they get."""
    for feed in program.inputs if program.legacy else []:
        (wide,) = feed.results
        if isinstance(wide.type, TensorType) and wide.type.dtype == np.int16:
            feed.results = [Value(wide.type, producer=feed)]
            cast = Op("cast", "1.cast", [*feed.results], [wide], {"dtype": tagged("1.a_dtype", "int32")})
            program.body.ops.insert(program.body.ops.index(feed) + 1, cast)
            _change_dtype(program, wide, np.dtype(np.int16), np.dtype(np.int32))


def _change_dtype(program: Program, value: Value, old: np.dtype, new: np.dtype) -> None:
    def retyped(kind: TensorType) -> TensorType:
        return TensorType(new, kind.shape) if kind.dtype == old else kind

    _spread(program, [value], retyped, lambda op: op.name not in _RETYPING)


def _spread(
    program: Program, start: Iterable[Value], change: Callable[[TensorType], TensorType], inherits: Callable[[Op], bool]
) -> None:
    """Changes the types of `start`, and of the values computed from them by operators that inherit."""

    def changed(kind: Type) -> Type:
        if isinstance(kind, VectorType):
            return VectorType(tuple(map(changed, kind.items)))
        return change(kind) if isinstance(kind, TensorType) else kind

    reached = set(start)
    for op in program.body.walk():
        if inherits(op) and reached.intersection(op.operands):
            reached.update(op.results)
    for value in reached:
        value.type = changed(value.type)
