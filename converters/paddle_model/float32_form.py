"""The float32 form of a model that was saved in half precision, or with integer weights and their scales.

Paddle has no CPU kernels for such a model, so this form is what converts, what it is verified against and what a
fallback runs. Inputs and outputs keep their dtypes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

from converters.errors import ModelError
from converters.paddle_model.program import (
    BFLOAT16,
    Json,
    TensorType,
    op_json,
    parse_program,
    tagged,
    top_block,
    with_ops,
)
from converters.paddle_model.weights import DTYPE_CODES, DTYPES

Weights = dict[str, np.ndarray]

_FLOAT32 = np.dtype(np.float32)
_HALVES = (np.dtype(np.float16), BFLOAT16)
_HALF_NAMES = [dtype.name for dtype in _HALVES]
_HALF_CODES = [DTYPE_CODES[dtype] for dtype in _HALVES]
_FRESH_IDS = 2**28
# The axis of the weights along which each output channel has its own scale.
_CHANNEL_AXES = {
    "conv2d": 0, "depthwise_conv2d": 0, "conv3d": 0, "conv2d_transpose": 1, "depthwise_conv2d_transpose": 1,
    "mul": -1, "matmul": -1, "matmul_v2": -1, "fc": -1, "lookup_table": -1, "lookup_table_v2": -1,
}  # fmt: skip


def float32_form(saved: Json | pb.ProgramDesc, weights: Weights, file: str) -> tuple[Json | pb.ProgramDesc, Weights]:
    """The program, and the weights that change. A legacy program is edited in place."""
    if isinstance(saved, dict):
        saved, scaled = _widened_document(saved), {}
        declared = {name: getattr(kind, "dtype", None) for name, kind in parse_program(saved).parameters.items()}
    else:
        scaled = _scaled_weights(saved, weights, file)
        _widen_legacy(saved)
        declared = {var.name: DTYPES.get(_tensor(var).data_type) for var in saved.blocks[0].vars}
    widened = (name for name, array in weights.items() if array.dtype in _HALVES and declared[name] == _FLOAT32)
    return saved, scaled | {name: weights[name].astype(_FLOAT32) for name in widened}


def _scaled_weights(description: pb.ProgramDesc, weights: Weights, file: str) -> Weights:
    """Those that a layer reads as integers. It declares them as float32."""
    ops = [op for block in description.blocks for op in block.ops]
    # Quantisation in training leaves the scales to operators after the layers.
    is_scaled_later = any(op.type.startswith("fake_") and "dequantize" in op.type for op in ops)
    scaled: Weights = {}
    for op in (op for op in ops if op.type in _CHANNEL_AXES):
        attrs = {attr.name: attr for attr in op.attrs}
        for name in _names(slot for slot in op.inputs if slot.parameter != "Ids"):
            if name in scaled or name not in weights or weights[name].dtype not in (np.int8, np.int16):
                continue
            if attr := attrs.get(f"{name}_quant_scale"):
                scales = list(attr.floats) or list(attr.float64s) or [attr.f]
                scaled[name] = _scaled(weights[name], scales, _CHANNEL_AXES[op.type], name, file)
            elif is_scaled_later:
                scaled[name] = weights[name].astype(_FLOAT32)
            else:
                raise ModelError(
                    f"{file} holds {name} as integers, but the program has no scale for it. "
                    "Use the program that the quantisation wrote with these weights."
                )
    for var in description.blocks[0].vars:
        if var.name in scaled:
            var.type.dense_tensor.tensor.data_type = pb.VarType.FP32
    return scaled


def _scaled(integers: np.ndarray, scales: list[float], axis: int, name: str, file: str) -> np.ndarray:
    if len(scales) not in (1, integers.shape[axis]):
        raise ModelError(
            f"{name} in {file} has {integers.shape[axis]} channels, but the program has {len(scales)} scales for it. "
            "Use the files of one export."
        )
    others = [other for other in range(integers.ndim) if other != axis % integers.ndim]
    return integers * np.expand_dims(np.array(scales, _FLOAT32), others)


def _widen_legacy(description: pb.ProgramDesc) -> None:
    """Does nothing if Paddle can run the program as it is."""
    variables = {var.name: var for block in description.blocks for var in block.vars}
    halves = {name: code for name, var in variables.items() if (code := _tensor(var).data_type) in _HALF_CODES}
    ops = [op for block in description.blocks for op in block.ops]
    uses = {(op.type, halves[name]) for op in ops for name in _names([*op.inputs, *op.outputs]) if name in halves}
    if not any(_lacks_legacy_kernel(kind, DTYPES[code].name) for kind, code in uses):
        return
    for name in halves:
        _tensor(variables[name]).data_type = pb.VarType.FP32
    for attr in (attr for op in ops for attr in op.attrs if attr.name.endswith("dtype") and attr.i in _HALF_CODES):
        attr.i = pb.VarType.FP32
    for op in [op for op in ops if op.type in ("feed", "fetch")]:
        (name,) = _names(op.outputs if op.type == "feed" else op.inputs)
        if name in halves:
            _keep_half_at_edge(description, op, variables[name], halves[name])


def _keep_half_at_edge(description: pb.ProgramDesc, edge: pb.OpDesc, var: pb.VarDesc, code: int) -> None:
    """The input or output keeps its name and dtype; the other operators get a float32 variable in its place."""
    block, name, wide = description.blocks[0], var.name, f"{var.name}.float32"
    if _tensor(var).data_type != code:
        block.vars.add().CopyFrom(var)
        block.vars[-1].name, _tensor(var).data_type = wide, code
        for op in (op for inner in description.blocks for op in inner.ops if op.type not in ("feed", "fetch")):
            for slot in (*op.inputs, *op.outputs):
                slot.arguments[:] = [wide if argument == name else argument for argument in slot.arguments]
    sides = [(name, code), (wide, pb.VarType.FP32)]
    (source, before), (target, after) = sides if edge.type == "feed" else sides[::-1]
    cast = pb.OpDesc(
        type="cast",
        inputs=[pb.OpDesc.Var(parameter="X", arguments=[source])],
        outputs=[pb.OpDesc.Var(parameter="Out", arguments=[target])],
        attrs=[pb.OpDesc.Attr(name=key, type=pb.INT, i=i) for key, i in (("in_dtype", before), ("out_dtype", after))],
    )
    block.ops.insert(list(block.ops).index(edge) + (edge.type == "feed"), cast)


def _tensor(var: pb.VarDesc) -> Any:
    return var.type.tensor_array.tensor if var.type.HasField("tensor_array") else var.type.dense_tensor.tensor


def _names(slots: Any) -> Iterator[str]:
    return (name for slot in slots for name in slot.arguments)


def _widened_document(document: Json) -> Json:
    """`document` itself if Paddle can run it as it is."""
    program = parse_program(document)
    types = ((op.name, value.type) for op in program.body.walk() for value in (*op.operands, *op.results) if value)
    uses = {(name, kind.dtype) for name, kind in types if isinstance(kind, TensorType) and kind.dtype in _HALVES}
    if not any(_lacks_kernel(name.removesuffix("_"), dtype.name) for name, dtype in uses):
        return document
    ops, numbers = [], itertools.count(_FRESH_IDS)
    for op, saved in zip(program.body.ops, top_block(document)["ops"]):
        kind = op.results[0].type if op.name in ("data", "feed", "fetch") else None
        if not isinstance(kind, TensorType) or kind.dtype not in _HALVES:
            ops.append(_as_float32(saved))
        elif op.name == "fetch":
            half = next(numbers)
            ops += [_cast(saved["I"][0]["%"], half, kind), saved | {"I": [{"%": half}]}]
        else:
            half, (result,) = next(numbers), saved["O"]
            ops += [saved | {"O": [result | {"%": half}]}, _cast(half, result["%"], TensorType(_FLOAT32, kind.shape))]
    return with_ops(document, ops)


def _cast(operand: int, result: int, kind: TensorType) -> Json:
    return op_json("1.cast", [operand], [(result, kind)], {"dtype": tagged("1.a_dtype", kind.dtype.name)})


def _as_float32(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_as_float32, item))
    if not isinstance(item, dict):
        return item
    if item.get("#") in ("0.t_f16", "0.t_bf16"):
        return {"#": "0.t_f32"}
    if item.get("#") == "1.a_dtype" and item["D"] in _HALF_NAMES:
        return tagged("1.a_dtype", "float32")
    return {key: _as_float32(value) for key, value in item.items()}


def _lacks_kernel(name: str, dtype: str) -> bool:
    kernels = _kernels(core._get_registered_phi_kernels).get(name)  # type: ignore[attr-defined]
    return bool(kernels) and not any(key.startswith("(CPU,") and key.endswith(f" {dtype})") for key in kernels)


def _lacks_legacy_kernel(kind: str, dtype: str) -> bool:
    kernels = _kernels(core._get_all_register_op_kernels).get(kind)  # type: ignore[attr-defined]
    return bool(kernels) and not any(f"::{dtype}]" in key and "(cpu)]; library_type[PLAIN]" in key for key in kernels)


@functools.cache
def _kernels(listing: Any) -> Any:
    return listing()
