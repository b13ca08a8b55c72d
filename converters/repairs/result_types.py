"""Corrects result types that Paddle saves wrongly. Its executor infers them afresh, so it never notices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters.paddle_model.program import Op, Program, Shape, TensorType, Type, Value, VectorType

_BOOL, _INT32, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
_FLOAT_FOR_INTEGERS = ("exp", "expm1", "log", "log2", "log10", "log1p")
# Paddle's shape inference for these does arithmetic on the -1 of an unknown size, and can arrive at a plausible one.
_MISCOUNTING = (
    "diag", "diag_embed", "diagonal", "fold", "unfold", "frame", "overlap_add", "pixel_shuffle", "pixel_unshuffle",
    "repeat_interleave", "kron", "unpool", "unpool3d", "fft_r2c", "conv2d_transpose", "conv3d_transpose",
    "depthwise_conv2d_transpose",
)  # fmt: skip
# How many leading results have as many rows as the data decides. Some are saved with the most that there can be.
_SELECTING = {
    "matrix_nms": 2, "multiclass_nms3": 2, "nms": 1, "generate_proposals": 2, "collect_fpn_proposals": 1,
    "masked_select": 1, "nonzero": 1, "bincount": 1,
}  # fmt: skip


def _second(op: Op) -> TensorType | None:
    return _tensor(op.operands[1].type) if op.operands[1] else None


def _second_dtype(op: Op, x: TensorType) -> list[np.dtype | None]:
    return [second.dtype if (second := _second(op)) else None]


def _bincount_dtype(op: Op, x: TensorType) -> list[np.dtype | None]:
    weights = _second(op)
    return [_INT64 if weights is None else _FLOAT32 if weights.dtype == _FLOAT32 else _FLOAT64]


def _sampled_shape(op: Op, x: TensorType) -> list[Shape | None]:
    return [(*x.shape[:2], *grid.shape[1:-1]) if (grid := _second(op)) else None]


# Given an operator and its first operand's type, these give the truth for the leading results. None leaves one alone.
_DTYPES: dict[str, Callable[[Op, TensorType], list[np.dtype | None]]] = {
    **dict.fromkeys(
        ("unique", "unique_consecutive", "cummax", "cummin"), lambda op, x: [x.dtype, *[op.attrs["dtype"]] * 3]
    ),
    **dict.fromkeys(("kthvalue", "mode", "nanmedian", "viterbi_decode"), lambda op, x: [x.dtype, _INT64]),
    **dict.fromkeys(_FLOAT_FOR_INTEGERS, lambda op, x: [_FLOAT32 if x.dtype.kind in "iu" else x.dtype]),
    **dict.fromkeys(("all", "any", "equal_all"), lambda op, x: [_BOOL]),
    **dict.fromkeys(("matrix_rank", "matrix_rank_tol", "crf_decoding", "edit_distance"), lambda op, x: [_INT64]),
    **dict.fromkeys(("linspace", "logspace"), lambda op, x: [op.attrs.get("dtype")]),
    **dict.fromkeys(("dequantize_abs_max", "dequantize_linear"), _second_dtype),
    **dict.fromkeys(("max_pool2d_with_index", "max_pool3d_with_index"), lambda op, x: [x.dtype, _INT32]),
    "sum": lambda op, x: [_INT64 if x.dtype == _INT32 and op.attrs.get("dtype") is None else None],
    "lu": lambda op, x: [x.dtype, _INT32, _INT32],
    "bincount": _bincount_dtype,
    "histogram": lambda op, x: [_FLOAT32 if _second(op) or op.attrs.get("density") else _INT64],
    "generate_proposals": lambda op, x: [None, None, _INT32],
    "yolo_box": lambda op, x: [x.dtype, x.dtype],
}
# These apply only where the saved rank is wrong.
_SHAPES: dict[str, Callable[[Op, TensorType], list[Shape | None]]] = {
    "det": lambda op, x: [x.shape[:-2]],
    "slogdet": lambda op, x: [(2, *x.shape[:-2])],
    "generate_proposals": lambda op, x: [None, None, x.shape[:1]],
    "crf_decoding": lambda op, x: [x.shape[:2]],
    "edit_distance": lambda op, x: [(1,)],
    "viterbi_decode": lambda op, x: [x.shape[:1], (x.shape[0], None)],
    # A size given as a tensor is taken to have three spatial axes.
    "affine_grid": lambda op, theta: [(theta.shape[0], None, None, 2) if theta.shape[1] == 2 else None],
    "grid_sample": _sampled_shape,
}


def correct_result_types(program: Program) -> None:
    """Also corrects the types that the exporter derived from a wrong one."""
    retype(program, {}, _corrected)


def retype(program: Program, saved: dict[Value, Type], correct: Callable[[Op, int, Type], Type] | None = None) -> None:
    """Passes changes on to the results that inherit them. `saved` has the old types of values already changed."""
    for op in program.body.walk():
        for index, result in enumerate(op.results):
            kind = _inherited(op, result.type, saved)
            kind = correct(op, index, kind) if correct else kind
            if kind != result.type:
                saved[result], result.type = result.type, kind


def _tensor(kind: Type) -> TensorType | None:
    kind = kind.items[0] if isinstance(kind, VectorType) and kind.items else kind
    return kind if isinstance(kind, TensorType) else None


def _corrected(op: Op, index: int, kind: Type) -> Type:
    source = _tensor(op.operands[0].type) if op.operands and op.operands[0] else None
    if source is None or not isinstance(kind, TensorType):
        return kind
    dtypes, shapes = (table[op.name](op, source)[index:] if op.name in table else [] for table in (_DTYPES, _SHAPES))
    if dtypes and isinstance(dtypes[0], np.dtype):
        kind = replace(kind, dtype=dtypes[0])
    if shapes and isinstance(shapes[0], tuple) and len(shapes[0]) != kind.rank:
        kind = replace(kind, shape=shapes[0])
    if index < _SELECTING.get(op.name, 0) and kind.rank:
        kind = replace(kind, shape=(None, *kind.shape[1:]))
    return replace(kind, shape=(None,) * kind.rank) if _sizes_are_guesses(op, source, kind) else kind


def _sizes_are_guesses(op: Op, source: TensorType, kind: TensorType) -> bool:
    if op.name in ("cumsum", "logcumsumexp"):  # Flattened, it is saved as a product in which two -1 cancel.
        return op.attrs["flatten"] and None in source.shape
    if op.name == "edit_distance":  # Its distances are saved with the shape of the references.
        return kind.rank > 1
    if op.name == "expand" and kind.rank > source.rank:  # Paddle 2 lined the sizes up from the left.
        return any(old is None and new is not None for old, new in zip(source.shape[::-1], kind.shape[::-1]))
    if op.name == "matrix_nms":  # A row has two more numbers than a box.
        return source.shape[-1] is None
    if op.name == "matmul":
        return any(_is_taken_for_one(_tensor(operand.type), kind) for operand in op.operands if operand)
    operands = (_tensor(operand.type) for operand in op.operands if operand and op.name in _MISCOUNTING)
    return any(operand and kind.shape.count(None) < operand.shape.count(None) for operand in operands)


def _is_taken_for_one(factor: TensorType | None, product: TensorType) -> bool:
    """Each size of a product's batch is saved as the larger of its factors', and 1 is larger than -1."""
    batch = factor.shape[:-2] if factor else ()
    return (None, 1) in zip(reversed(batch), reversed(product.shape[:-2]))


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
        if op.name in ("shape", "shape64"):
            return replace(kind, shape=(new.rank,))
        gives_dtype = operand is op.operands[op.name == "where"]
        if gives_dtype and kind.dtype == old.dtype and (op.name == "sum" or op.attrs.get("dtype") is None):
            kind = replace(kind, dtype=new.dtype)
        if old.shape != new.shape:
            kind = replace(kind, shape=_inherited_shape(op, kind, old, new))
    return kind


def _inherited_shape(op: Op, kind: TensorType, old: TensorType, new: TensorType) -> Shape:
    if op.name in ("mean", "sum", "max", "min"):
        return (None,) * (kind.rank and max(kind.rank + new.rank - old.rank, 0))
    is_elementwise = kind.shape == old.shape or op.name in ("add", "subtract", "multiply", "divide", "fetch")
    return (None,) * (new.rank if is_elementwise and kind.rank == old.rank else kind.rank)
