"""The uses of operators that paddle2onnx converts. The families' test tables compare these with Paddle too.

For other dtypes, layouts and attributes it aborts, changes the answer or writes nodes that have no kernel, and our
lowerings take over.
"""

from __future__ import annotations

from converters.lowerings.pooling import follows_a_floor
from converters.lowerings.registry import vouch
from converters.paddle_model.program import Op, TensorType, Value


def _tensors(op: Op, count: int | None = None) -> list[TensorType]:
    """The types of the first operands, with lists spread out. Empty if any is absent, or no tensor."""
    values = [item for value in op.operands[:count] for item in _spread(value)]
    types = [value.type for value in values if value and isinstance(value.type, TensorType)]
    return types if len(types) == len(values) else []


def _spread(value: Value | None) -> list[Value | None]:
    is_list = value and value.producer and value.producer.name == "builtin.combine"
    return value.producer.operands if value and value.producer and is_list else [value]


def _is_float32(op: Op, count: int | None = None, least_rank: int = 0) -> bool:
    types = _tensors(op, count)
    return bool(types) and all(kind.dtype == "float32" and kind.rank >= least_rank for kind in types)


def _literal(value: Value | None) -> list[int] | None:
    made_by = value and value.producer
    return made_by.attrs["value"] if made_by and made_by.name == "full_int_array" else None


def _is_plain_image_operator(op: Op, count: int) -> bool:
    if not _is_float32(op, count) or op.attrs.get("data_format") != "NCHW":
        return False
    return op.attrs.get("padding_algorithm") == "EXPLICIT" and len(op.attrs["paddings"]) == 2


@vouch("meshgrid", "index_sample", "shape64")
def always(op: Op) -> bool:
    """every use"""
    return True


@vouch(
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "bmm",
    "less_than", "less_equal", "greater_than", "greater_equal", "isnan", "isinf",
    "sin", "cos", "tanh", "erf", "rsqrt", "sign", "leaky_relu", "hardswish", "hardsigmoid", "relu6",
)  # fmt: skip
def in_float32(op: Op) -> bool:
    """float32"""
    return _is_float32(op)


@vouch("softmax", "transpose")
def with_an_axis(op: Op) -> bool:
    """float32, with an axis or more"""
    return _is_float32(op, least_rank=1) and min(op.attrs.get("perm", [0])) >= 0


@vouch("relu")
def relu(op: Op) -> bool:
    """float32, but not after `roi_align`"""
    # Paddle's turns NaN into 0 and ONNX's keeps it, which matters where ordinary inputs give NaN: in flat boxes.
    pending, seen = [op], {op}
    while pending:
        for earlier in {value.producer for value in pending.pop().operands if value and value.producer} - seen:
            if earlier.name == "roi_align":
                return False
            if earlier.name not in ("relu", "shape", "shape64"):
                seen.add(earlier)
                pending.append(earlier)
    return _is_float32(op)


@vouch("conv2d", "depthwise_conv2d")
def convolution(op: Op) -> bool:
    """float32, channels first, with even padding and a kernel of known size"""
    return _is_plain_image_operator(op, 2) and None not in _tensors(op)[1].shape


@vouch("batch_norm")
def batch_norm(op: Op) -> bool:
    """float32, channels first, with stored statistics, a scale and a bias"""
    if not _is_float32(op, 5) or _tensors(op, 1)[0].rank < 2 or op.attrs["data_format"] != "NCHW":
        return False
    if op.attrs.get("use_global_stats"):
        return True
    return op.attrs["is_test"] and not op.attrs.get("trainable_statistics")


@vouch("layer_norm")
def layer_norm(op: Op) -> bool:
    """float32, over the last axis, with a scale and a bias"""
    return _is_float32(op, least_rank=1) and op.attrs["begin_norm_axis"] == _tensors(op)[0].rank - 1


@vouch("matmul")
def matmul(op: Op) -> bool:
    """float32 matrices"""
    return _is_float32(op, least_rank=2)


@vouch("pool2d")
def pool(op: Op) -> bool:
    """float32, channels first: a global mean, or a maximum after a ReLU, without ceil_mode or wide padding"""
    kernel = _literal(op.operands[1]) if op.operands[1:] else None
    if kernel is None or not _is_plain_image_operator(op, 1) or op.attrs["global_pooling"]:
        return False
    if op.attrs["adaptive"]:
        return op.attrs["pooling_type"] == "avg" and kernel == [1, 1]
    if op.attrs["pooling_type"] != "max" or op.attrs["ceil_mode"] or not follows_a_floor(op):
        return False
    return all(padding < size for padding, size in zip(op.attrs["paddings"], kernel))


@vouch("concat")
def concat(op: Op) -> bool:
    """float32 operands of one rank, along a constant axis"""
    axis = op.operands[1] and op.operands[1].producer
    if not axis or axis.name != "full":
        return False
    return _is_float32(op, 1, least_rank=1) and len({kind.rank for kind in _tensors(op, 1)}) == 1


@vouch("reshape")
def reshape(op: Op) -> bool:
    """float32, to constant sizes with no 0 among them"""
    sizes = _literal(op.operands[1])
    return _is_float32(op, 1) and sizes is not None and len(sizes) > 0 and 0 not in sizes
