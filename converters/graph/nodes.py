"""Makes single ONNX nodes: typed, folded when constant, and in a dtype that ONNX Runtime has a kernel for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import DTypeLike
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernel

from converters.errors import Decline

Shape = tuple[int | None, ...]

OPSET = 20
IR_VERSION = 9
_SMALL = 1024  # Elements. Folding may grow a constant up to here, and inference reads constants up to here.

# Types that hold every value of the key exactly, in the order tried. Nothing holds int64 or float64.
_WIDER: dict[str, tuple[str, ...]] = {
    "bool": ("uint8", "int32", "int64", "float32"),
    **dict.fromkeys(("int8", "uint8", "int16"), ("int32", "int64", "float32")),
    "int32": ("int64", "float64"),
    **dict.fromkeys(("float16", "bfloat16"), ("float32",)),
}
# ONNX defines these as functions and infers nothing for a lone node.
_INFERRED_LIKE = {"LessOrEqual": "Less", "GreaterOrEqual": "Greater"}


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for k, (start, end) in enumerate(zip(starts, ends)):
        axis = k if axes is None else axes[k]
        index[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else steps[k])
    return x[tuple(index)]


def _expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray | None:
    full = np.broadcast_shapes(x.shape, tuple(shape))
    return np.broadcast_to(x, full).copy() if math.prod(full) <= max(_SMALL, x.size) else None


def _range(start: Any, stop: Any, step: Any) -> np.ndarray | None:
    is_small = start.dtype.kind == "i" and step and abs(int(stop) - int(start)) < _SMALL
    return np.arange(start, stop, step, dtype=start.dtype) if is_small else None


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    if x.dtype.kind not in "iu":
        return x / y
    return (x - np.fmod(x, y)) // y if y.all() else None


def _modulo(x: np.ndarray, y: np.ndarray, fmod: int = 0) -> np.ndarray | None:
    return (np.fmod if fmod else np.mod)(x, y) if y.all() else None


# Enough to see through shape arithmetic and prepared weights; ONNX Runtime folds the rest at load.
_FOLDS: dict[str, Callable[..., np.ndarray | None]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.abs,
    "Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Where": np.where,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Reshape": _reshape, "Slice": _slice, "Expand": _expand,
    "Cast": lambda x, to, saturate=1: x.astype(ir.DataType(to).numpy()),
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Gather": lambda x, index, axis=0: np.take(x, index, axis),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(np.ravel(axes))),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Range": _range, "Mod": _modulo,
}  # fmt: skip


def onnx_dtype(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def constant(value: Any, dtype: DTypeLike | None = None) -> ir.Value:
    array = np.asarray(value, dtype)
    if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
        array = array.astype(np.float32 if array.size else np.int64)
    tensor = ir.Tensor(array)
    return ir.Value(const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape))


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def placeholder(dtype: DTypeLike, shape: Sequence[int | str | None], name: str | None = None) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(onnx_dtype(dtype)), shape=ir.Shape(shape))


def identity(value: ir.Value) -> ir.Node:
    shape = None if value.shape is None else value.shape.copy()
    return ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=shape)])


def rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))


def common_shape(one: ir.Shape | None, other: ir.Shape | None) -> ir.Shape | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return ir.Shape([size if size == same else None for size, same in zip(one, other)])


def as_values(op_type: str, domain: str, inputs: Sequence[Any]) -> list[ir.Value | None]:
    """Turns literals into constants, each in the dtype of the inputs that the schema ties it to."""
    groups = _type_groups(op_type, domain, len(inputs))
    dtypes = {
        group: item.dtype.numpy() for group, item in zip(groups, inputs) if isinstance(item, ir.Value) and item.dtype
    }
    values = [
        item if item is None or isinstance(item, ir.Value) else constant(item, dtypes.get(group))
        for group, item in zip(groups, inputs)
    ]
    while values and values[-1] is None:
        values.pop()
    return values


def make(
    op_type: str, domain: str, inputs: list[ir.Value | None], attrs: dict[str, Any], outputs: int
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes (none, one, or one between casts) that compute an operator, and its results."""
    if not domain and (result := _simplified(op_type, inputs, attrs)) is not None:
        return [], [result]
    node = ir.node(op_type, inputs, attrs, domain=domain, num_outputs=outputs)
    if domain or op_type in ("If", "Loop"):
        return [node], list(node.outputs)
    if _infer(node):
        return [node], list(node.outputs)
    detach(node)
    return _widened(op_type, inputs, attrs, outputs)


def detach(node: ir.Node) -> None:
    """Stops a discarded node from counting as a user of its inputs."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def _simplified(op_type: str, inputs: list[ir.Value | None], attrs: dict[str, Any]) -> ir.Value | None:
    first = inputs[0] if inputs else None
    if first is None:
        return None
    if op_type == "Identity" or (op_type == "Cast" and first.dtype == attrs["to"]):
        return first
    if op_type == "Shape" and first.shape is not None:
        sizes = first.shape[attrs.get("start", 0) : attrs.get("end")]
        return constant(sizes, np.int64) if all(isinstance(size, int) for size in sizes) else None
    if op_type == "Concat" and len(inputs) == 1:
        return first
    if op_type not in _FOLDS or any(value is not None and value.const_value is None for value in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            folded = _FOLDS[op_type](*map(constant_of, inputs), **attrs)
    except (ValueError, IndexError):  # In a branch that never runs, this is no fault.
        return None
    return None if folded is None else constant(np.asarray(folded))


def _schema(op_type: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, OPSET)


@functools.cache
def _type_groups(op_type: str, domain: str, count: int) -> list[str]:
    if domain:
        return [str(index) for index in range(count)]
    formal = [parameter.type_str for parameter in _schema(op_type).inputs]
    return [formal[min(index, len(formal) - 1)] for index in range(count)]


@functools.cache
def _allowed_types(op_type: str) -> dict[str, list[str]]:
    return {rule.type_param_str: list(rule.allowed_type_strs) for rule in _schema(op_type).type_constraints}


def _infer(node: ir.Node) -> bool:
    """Types the node's outputs. False when ONNX or ONNX Runtime lacks the operator for these dtypes."""
    names = [f"i{index}" if value is not None else "" for index, value in enumerate(node.inputs)]
    proto = onnx.NodeProto(op_type=node.op_type, input=names, output=[f"o{k}" for k in range(len(node.outputs))])
    proto.attribute.extend(ir.serde.serialize_attribute(attr) for attr in node.attributes.values())
    types, data = {}, {}
    for name, value, group in zip(names, node.inputs, _type_groups(node.op_type, "", len(names))):
        if value is None or value.type is None:
            continue
        allowed = _allowed_types(node.op_type).get(group)
        if (
            allowed
            and isinstance(value.type, ir.TensorType)
            and f"tensor({value.type.dtype.name.lower()})" not in allowed
        ):
            return False
        types[name] = ir.serde.serialize_type(value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[name], value.shape)
        if value.const_value is not None and value.const_value.size <= _SMALL:
            data[name] = ir.serde.serialize_tensor(value.const_value)
    try:
        schema = _schema(_INFERRED_LIKE.get(node.op_type, node.op_type))
        alike = onnx.NodeProto(op_type=schema.name, input=proto.input, output=proto.output, attribute=proto.attribute)
        inferred = onnx.shape_inference.infer_node_outputs(schema, alike, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Decline(f"it needs an invalid ONNX {node.op_type}: {error}") from error
    for name, output in zip(proto.output, node.outputs):
        output.type = ir.serde.deserialize_type_proto_for_type(inferred[name])
        output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[name])
    return _has_kernel(node, proto, types)


_kernels: dict[tuple[Any, ...], bool] = {}


def _has_kernel(node: ir.Node, proto: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> bool:
    # Listing the kernels crashes the GPU wheel on a machine without CUDA, so each signature is tried instead.
    dtypes = tuple(value.dtype for value in (*node.inputs, *node.outputs) if value is not None)
    key = (node.op_type, dtypes)
    if key not in _kernels and set(dtypes) != {ir.DataType.FLOAT}:
        inputs = [onnx.helper.make_value_info(name, kind) for name, kind in types.items()]
        graph = onnx.helper.make_graph([proto], "probe", inputs, [onnx.ValueInfoProto(name=o) for o in proto.output])
        model = onnx.helper.make_model(
            graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET)]
        )
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
            _kernels[key] = True
        except MissingKernel:
            _kernels[key] = False
        except Exception:  # Not about dtypes; loading the whole model reports it.
            return True
    return _kernels.get(key, True)


def _widened(
    op_type: str, inputs: list[ir.Value | None], attrs: dict[str, Any], outputs: int
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Computes in a wider dtype and casts back."""
    schema = _schema(op_type)
    groups = _type_groups(op_type, "", len(inputs))
    group = "T" if "T" in groups else groups[0]
    data = inputs[groups.index(group)]
    assert data is not None and data.dtype is not None
    narrow = data.dtype
    for wide in _WIDER.get(narrow.numpy().name, ()):
        casts = {
            index: make("Cast", "", [value], {"to": onnx_dtype(wide)}, 1)
            for index, value in enumerate(inputs)
            if value is not None and groups[index] == group
        }
        added = [node for cast_nodes, _ in casts.values() for node in cast_nodes]
        operands = [casts[index][1][0] if index in casts else value for index, value in enumerate(inputs)]
        added.append(node := ir.node(op_type, operands, attrs, num_outputs=outputs))
        if not _infer(node):
            for discarded in added:
                detach(discarded)
            continue
        results = list(node.outputs)
        for index, result in enumerate(results):
            if schema.outputs[min(index, len(schema.outputs) - 1)].type_str == group:
                back, (results[index],) = make("Cast", "", [result], {"to": narrow}, 1)
                added += back
        return added, results
    raise Decline(f"ONNX Runtime has no {op_type} kernel for {narrow.numpy().name}")
