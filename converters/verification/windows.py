"""How long an input must be to cover a program's convolutions, pools and frames."""

from __future__ import annotations

from converters.paddle_model.program import Op, Program, TensorType, Value

_CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias")
_POOLS = ("pool2d", "pool3d", "lp_pool2d", "max_pool2d_with_index", "max_pool3d_with_index")


def least_length(program: Program) -> int:
    """An estimate, for whichever axis needs the most."""
    # For each value: the input length that gives it one element, and what each further element takes.
    needs: dict[Value | None, tuple[int, int]] = {}
    for op in program.body.walk():
        known = [needs.get(operand, (1, 1)) for operand in op.operands] or [(1, 1)]
        length = max(length for length, _ in known)
        step = min((step for _, step in known if step > 1), default=1)  # Where paths join, the finer one sets the size.
        if op.name.endswith(("_interp", "_transpose")):  # It enlarges its operand, by a factor that is often unknown.
            step = 1
        overhang, stride = _window(op)
        needs.update(dict.fromkeys(op.results, (length + overhang * step, step * stride)))
    return max(length for length, _ in needs.values())


def _window(op: Op) -> tuple[int, int]:
    """By how much the operator's window is longer than its padding and one element; and its stride."""
    if op.name in ("frame", "stft"):
        return op.attrs["n_fft" if op.name == "stft" else "frame_length"] - 1, op.attrs["hop_length"]
    if op.name not in (*_CONVOLUTIONS, *_POOLS, "unfold") or op.attrs.get("adaptive") or op.attrs.get("global_pooling"):
        return 0, 1
    attrs, kernel = op.attrs, _kernel(op)
    stride = max(attrs["strides"])
    if attrs.get("padding_algorithm") == "SAME":
        return 0, stride
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, attrs.get("dilations") or [1] * len(kernel))]
    paddings = attrs["paddings"] if len(attrs["paddings"]) == len(kernel) else [min(attrs["paddings"])] * len(kernel)
    return max([0, *(span - 2 * padding for span, padding in zip(spans, paddings))]), stride


def _kernel(op: Op) -> list[int]:
    """Empty if it is known only at run time."""
    if named := op.attrs.get("kernel_size") or op.attrs.get("kernel_sizes"):
        return named
    given = op.operands[1] if op.operands[1:] else None
    if given and op.name in _CONVOLUTIONS and isinstance(given.type, TensorType):
        return [size or 1 for size in given.type.shape[2:]]
    return given.producer.attrs["value"] if given and given.producer and given.producer.name == "full_int_array" else []
