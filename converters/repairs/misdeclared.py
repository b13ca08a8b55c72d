"""Corrects result types that Paddle declares wrongly. Its kernels ignore the declarations; the conversion cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from converters.program import Op, Program, TensorType, Value

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
# Operators whose result is shaped like a corrected operand, if it was declared so.
_ELEMENTWISE = frozenset(
    {"fetch", "scale", "assign", "share_data", "cast", "clip", "abs", "relu", "sigmoid", "tanh"}
    | {"add", "subtract", "multiply", "divide", "maximum", "minimum"}
)
_REDUCING = frozenset({"mean", "sum", "max", "min"})

# From the first two operands' types to result types by position.
_Correction = Callable[[Any, Any], dict[int, TensorType]]
_CORRECTIONS: dict[str, _Correction] = {
    "generate_proposals": lambda scores, _: {2: TensorType(_INT32, scores.shape[:1])},
    "yolo_box": lambda x, _: {1: TensorType(x.dtype, (x.shape[0], None, None))},
    "crf_decoding": lambda x, _: {0: TensorType(_INT64, x.shape[:2])},
    "edit_distance": lambda _, __: {0: TensorType(_INT64, (1,))},
    "dequantize_abs_max": lambda x, scale: {0: TensorType(scale.dtype, x.shape)},
    "dequantize_linear": lambda x, scale: {0: TensorType(scale.dtype, x.shape)},
    "viterbi_decode": lambda x, _: {0: TensorType(x.dtype, x.shape[:1]), 1: TensorType(_INT64, (x.shape[0], None))},
    # A size given as a tensor is taken to have three spatial axes.
    "affine_grid": lambda theta, _: (
        {0: TensorType(theta.dtype, (theta.shape[0], None, None, 2))} if theta.shape[1] == 2 else {}
    ),
    "grid_sample": lambda x, grid: {0: TensorType(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))},
}


def correct_declared_types(program: Program) -> None:
    declared: dict[Value, TensorType] = {}  # What each corrected value was saved as.
    for op in program.body.walk():
        for index, kind in (_corrected(op) or _inherited(op, declared)).items():
            result = op.results[index]
            if isinstance(old := result.type, TensorType) and (old.dtype, old.rank) != (kind.dtype, kind.rank):
                declared[result], result.type = old, kind


def _corrected(op: Op) -> dict[int, TensorType]:
    if op.name not in _CORRECTIONS:
        return {}
    return _CORRECTIONS[op.name](*(operand and operand.type for operand in op.operands[:2]))


def _inherited(op: Op, declared: dict[Value, TensorType]) -> dict[int, TensorType]:
    source = next((operand for operand in op.operands if operand in declared), None)
    if source is None or op.name not in _ELEMENTWISE | _REDUCING:
        return {}
    old, new, result = declared[source], source.type, op.results[0].type
    if not isinstance(new, TensorType) or not isinstance(result, TensorType):
        return {}
    if op.name in _REDUCING:
        rank = result.rank and result.rank + new.rank - old.rank
        return {0: TensorType(result.dtype, (None,) * rank)}
    if result.rank != old.rank:
        return {}
    is_broadcast = sum(operand is not None for operand in op.operands) > 1 and op.name != "scale"
    shape = (None,) * new.rank if is_broadcast else new.shape
    return {0: TensorType(result.dtype if op.name == "cast" else new.dtype, shape)}
