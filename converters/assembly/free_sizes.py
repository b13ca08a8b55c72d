"""Paddle ignores the sizes that a model declares. This makes a program that does too."""

from __future__ import annotations

from dataclasses import replace

from converters.paddle_model.program import Program, TensorType, Type, Value, VectorType

_CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "conv2d_transpose", "conv3d_transpose")


def free_sizes(program: Program) -> None:
    """Forgets the sizes of the inputs, and of all that follows from them. Building the graph finds many again."""
    freed: set[Value | None] = set()
    for op in program.inputs:
        (value,) = op.results
        if isinstance(kind := value.type, TensorType):
            loose = loose_axes(program, value)
            value.type = replace(kind, shape=tuple(None if axis in loose else n for axis, n in enumerate(kind.shape)))
            freed.add(value)
    for op in program.body.walk():
        if op.blocks or freed.intersection(op.operands):
            for value in (*op.results, *(arg for block in op.blocks for arg in block.args)):
                value.type = value.type if op.name in ("shape", "shape64") else _without_sizes(value.type)
                freed.add(value)


def loose_axes(program: Program, value: Value) -> list[int]:
    """Those with a declared size, but for any that meets a weight at once: there Paddle takes no other either."""
    assert isinstance(value.type, TensorType)
    pinned = set()
    for op in program.body.ops:
        if len(op.operands) < 2 or op.operands[0] is not value or not _is_weight(op.operands[1]):
            continue
        if op.name in _CONVOLUTIONS:
            pinned.add(value.type.rank - 1 if op.attrs["data_format"].endswith("C") else 1)
        elif op.name == "matmul" and not op.attrs["transpose_x"]:
            pinned.add(value.type.rank - 1)
    return [axis for axis, size in enumerate(value.type.shape) if size is not None and axis not in pinned]


def _is_weight(value: Value | None) -> bool:
    return value is not None and value.producer is not None and value.producer.name == "parameter"


def _without_sizes(kind: Type) -> Type:
    if isinstance(kind, VectorType):
        return VectorType(tuple(map(_without_sizes, kind.items)))
    return replace(kind, shape=(None,) * kind.rank) if isinstance(kind, TensorType) else kind
