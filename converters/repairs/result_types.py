"""Corrects result types that Paddle saves wrongly. Its executor infers them afresh, so it never notices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters.program import Op, Program, TensorType, Type, Value, VectorType

_INT64, _INT32 = np.dtype(np.int64), np.dtype(np.int32)
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT_FOR_INTEGERS = ("exp", "expm1", "log", "log2", "log10", "log1p")


def _weights(op: Op) -> TensorType | None:
    return _tensor(op.operands[1].type) if op.operands[1] else None


def _bincount_dtype(op: Op) -> np.dtype:
    weights = _weights(op)
    return _INT64 if weights is None else _FLOAT32 if weights.dtype == _FLOAT32 else _FLOAT64


# The true dtypes of the leading results, given the operator and the dtype of its first operand.
_DTYPES: dict[str, Callable[[Op, np.dtype], list[np.dtype]]] = {
    **dict.fromkeys(("unique", "unique_consecutive", "cummax", "cummin"), lambda op, x: [x, *[op.attrs["dtype"]] * 3]),
    **dict.fromkeys(("kthvalue", "mode", "nanmedian"), lambda op, x: [x, _INT64]),
    **dict.fromkeys(_FLOAT_FOR_INTEGERS, lambda op, x: [_FLOAT32 if x.kind in "iu" else x]),
    **dict.fromkeys(("all", "any"), lambda op, x: [np.dtype(bool)]),
    **dict.fromkeys(("matrix_rank", "matrix_rank_tol"), lambda op, x: [_INT64]),
    "lu": lambda op, x: [x, _INT32, _INT32],
    "bincount": lambda op, x: [_bincount_dtype(op)],
    "histogram": lambda op, x: [_FLOAT32 if _weights(op) or op.attrs.get("density") else _INT64],
}


def correct_result_types(program: Program) -> None:
    """Also corrects the types that the exporter derived from a wrong one."""
    saved: dict[Value, Type] = {}
    for op in program.body.walk():
        for index, result in enumerate(op.results):
            kind = _corrected(op, index, _inherited(op, result.type, saved))
            if kind != result.type:
                saved[result], result.type = result.type, kind


def _tensor(kind: Type) -> TensorType | None:
    kind = kind.items[0] if isinstance(kind, VectorType) and kind.items else kind
    return kind if isinstance(kind, TensorType) else None


def _corrected(op: Op, index: int, kind: Type) -> Type:
    source = _tensor(op.operands[0].type) if op.operands and op.operands[0] else None
    if source is None or not isinstance(kind, TensorType):
        return kind
    if op.name in _DTYPES:
        kind = replace(kind, dtype=_DTYPES[op.name](op, source.dtype)[index])
    if op.name == "det":
        return replace(kind, shape=source.shape[:-2])
    if op.name == "slogdet":
        return replace(kind, shape=(2, *source.shape[:-2]))
    if op.name in ("cumsum", "logcumsumexp") and op.attrs["flatten"] and None in source.shape:
        return replace(kind, shape=(None,))  # Saved as the product of the sizes, in which two -1 cancel.
    return kind


def _inherited(op: Op, kind: Type, saved: dict[Value, Type]) -> Type:
    changed = [operand for operand in op.operands if operand and operand in saved]
    if not changed or op.blocks:
        return kind
    if op.name == "builtin.combine":
        return VectorType(tuple(operand.type if operand else None for operand in op.operands))
    if isinstance(kind, VectorType):
        return VectorType(tuple(_inherited(op, item, saved) for item in kind.items))
    for operand in changed:
        old, new = _tensor(saved[operand]), _tensor(operand.type)
        if old is None or new is None or not isinstance(kind, TensorType):
            continue
        gives_dtype = operand is op.operands[op.name == "where"]
        if gives_dtype and kind.dtype == old.dtype and (op.name == "sum" or op.attrs.get("dtype") is None):
            kind = replace(kind, dtype=new.dtype)
        if old.rank != new.rank and kind.shape == old.shape:
            kind = replace(kind, shape=new.shape)
        elif old.shape != new.shape or old.dtype == new.dtype:
            kind = replace(kind, shape=(None,) * kind.rank)
    return kind
