"""For each ONNX operator, its results' shapes and items, from its operands'. `sizes.py` applies them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from converters.graph import formulas, kinds
from converters.graph.formulas import Size, broadcast, floor_quotient, is_negative, is_zero, maximum, minimum, product

MAX_ITEMS = 16
_ANY_LENGTH = 2**31 - 1  # As a bound of a slice.

Sizes = Sequence[Size]


class Findings(Protocol):
    def shape(self, value: ir.Value) -> list[Size] | None: ...

    def items(self, value: ir.Value) -> list[Size] | None: ...

    def parts(self, value: ir.Value) -> list[Size]: ...


class NotKnown(Exception):
    """A rule needs something that the analysis has not found."""


class Operation:
    """A node, with what is known of its operands."""

    def __init__(self, analysis: Findings, raw: ir.Node) -> None:
        self.analysis, self.raw = analysis, raw
        self.op_type = f"{raw.domain}.{raw.op_type}" if raw.domain else raw.op_type
        self.attrs: dict[str, Any] = {name: attr.value for name, attr in raw.attributes.items()}
        self.given = [index for index, value in enumerate(raw.inputs) if value is not None]

    def shape(self, index: int = 0) -> list[Size]:
        return self._known(self.analysis.shape, index)

    def items(self, index: int = 0) -> list[Size]:
        return self._known(self.analysis.items, index)

    def parts(self, index: int) -> list[Size]:
        return self._known(self.analysis.parts, index)

    def numbers(self, index: int) -> list[Any]:
        return self._known(lambda value: value.const_value, index).numpy().ravel().tolist()

    def axes(self, index: int | None = None, default: Any = None, rank: int = 0) -> list[int]:
        """From an operand in recent opsets, and from an attribute in older ones."""
        axes = self.attrs.get("axes", self.attrs.get("axis", default))
        if index is not None and index in self.given:
            axes = self.numbers(index)
        if axes is None:
            raise NotKnown
        return [int(axis) % (rank or len(self.shape())) for axis in np.ravel(axes)]

    def permutation(self) -> list[int]:
        return list(self.attrs.get("perm", range(len(self.shape()))[::-1]))

    def unknown(self, axis: int, *decided_by: Size, result: int = 0) -> Size:
        """A size that depends on `decided_by`, and on any lists of sizes among the operands."""
        lists = [self.analysis.items(value) or () for value in self.raw.inputs[1:] if value is not None]
        return formulas.unknown((self.raw.outputs[result], axis), *decided_by, *(size for x in lists for size in x))

    def _known(self, find: Callable[[ir.Value], Any], index: int) -> Any:
        value = self.raw.inputs[index] if index in self.given else None
        if value is None or (found := find(value)) is None:
            raise NotKnown
        return list(found) if isinstance(found, list) else found


def _broadcast_shapes(*shapes: Sizes) -> list[Size]:
    rank = max(map(len, shapes))
    return [broadcast(*(shape[axis] for shape in shapes if -axis <= len(shape))) for axis in range(-rank, 0)]


def _windows(node: Operation, _: int) -> Sizes:
    is_pool, weights = node.op_type in kinds.POOLS, 3 if node.op_type == "QLinearConv" else 1
    batch, channels, *sides = node.shape()
    kernel = node.attrs["kernel_shape"] if is_pool else node.shape(weights)[2:]
    if node.op_type == "ConvTranspose":
        channels = node.shape(1)[1] * node.attrs.get("group", 1)
    elif not is_pool:
        channels = node.shape(weights)[0]
    pads, auto_pad = node.attrs.get("pads", [0] * 2 * len(sides)), node.attrs.get("auto_pad", "NOTSET")
    result = [batch, channels]
    for axis, side in enumerate(sides):
        stride, dilation = (node.attrs.get(name, [1] * len(sides))[axis] for name in ("strides", "dilations"))
        reach = (kernel[axis] - 1) * dilation + 1 - pads[axis] - pads[axis + len(sides)]
        if node.attrs.get("ceil_mode") or "output_shape" in node.attrs:
            result.append(node.unknown(axis + 2, side))
        elif node.op_type == "ConvTranspose":
            extra = node.attrs.get("output_padding", [0] * len(sides))[axis]
            result.append(side * stride if auto_pad.startswith("SAME") else (side - 1) * stride + reach + extra)
        elif auto_pad.startswith("SAME"):
            result.append(floor_quotient(side + stride - 1, stride))
        else:
            count = floor_quotient(side - reach, stride) + 1
            # A pool's window that is a little larger than the input still fits once.
            result.append(maximum(count, 1) if is_pool and stride > 1 and reach not in (0, 1) else count)
    return result


def _resize(node: Operation, _: int) -> Sizes:
    if "axes" in node.attrs or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotKnown
    if 3 in node.given:
        return [node.parts(3)[axis] for axis in range(len(node.shape()))]
    return [
        _scaled(size, scale) or node.unknown(axis, size)
        for axis, (size, scale) in enumerate(zip(node.shape(), node.numbers(2), strict=True))
    ]


def _scaled(size: Size, scale: float) -> Size | None:
    """None unless float32 surely rounds as whole numbers do."""
    times, divisor = scale.as_integer_ratio()
    return floor_quotient(size * times, divisor) if 1 in (times, divisor) else None


def _reshape(node: Operation, _: int) -> Sizes:
    shape = node.shape()
    total, result = product(shape), []
    for axis, size in enumerate(node.parts(1)):
        own = shape[axis] if axis < len(shape) and not node.attrs.get("allowzero") else None
        if isinstance(size, int):
            result.append(own if size == 0 and own is not None else size)
        elif _is_itself(size, shape, own is not None):
            result.append(size)
        elif formulas.is_never_negative(size):  # At run time, 0 may stand for the operand's own size,
            result.append(formulas.unknown((node.raw.outputs[0], axis), size, own or 0))
        else:  # and -1 for whatever is left.
            result.append(node.unknown(axis, total))
    if -1 in result:
        result[result.index(-1)] = floor_quotient(total, product(size for size in result if size != -1))
    return result


def _is_itself(size: Size, shape: Sizes, zero_copies: bool) -> bool:
    """Whether a computed item of a Reshape's target means just that size."""
    if formulas.lower_bound(size) >= (1 if zero_copies else 0):
        return True
    # These are 0 only if the tensor is empty.
    return size in shape or formulas.exact_quotient(product(shape), size) is not None


def _gemm(node: Operation, _: int) -> Sizes:
    return [node.shape(0)[node.attrs.get("transA", 0)], node.shape(1)[1 - node.attrs.get("transB", 0)]]


def _reduce(node: Operation, _: int) -> Sizes:
    axes, keeps = reduced_axes(node), node.op_type != "Squeeze" and node.attrs.get("keepdims", 1)
    return [1 if axis in axes else size for axis, size in enumerate(node.shape()) if keeps or axis not in axes]


def reduced_axes(node: Operation) -> list[int]:
    if node.op_type not in kinds.REDUCTIONS:
        return node.axes(1, 0 if node.op_type in kinds.SEARCHES else None)
    return node.axes(1, []) or ([] if node.attrs.get("noop_with_empty_axes") else list(range(len(node.shape()))))


def _unsqueeze(node: Operation, _: int) -> Sizes:
    shape = node.shape()
    for axis in sorted(node.axes(1, rank=len(shape) + len(node.axes(1, rank=1)))):
        shape.insert(axis, 1)
    return shape


def _flatten(node: Operation, _: int) -> Sizes:
    shape, axis = node.shape(), node.attrs.get("axis", 1)
    return [product(shape[:axis]), product(shape[axis:])]


def _concat(node: Operation, _: int) -> Sizes:
    (along,), shapes = node.axes(), [node.shape(index) for index in node.given]
    return [sum(sizes) if axis == along else sizes[0] for axis, sizes in enumerate(zip(*shapes))]


def _split(node: Operation, result: int) -> Sizes:
    shape, (axis,) = node.shape(), node.axes(default=0)
    shape[axis] = node.parts(1)[result] if 1 in node.given else node.unknown(axis, shape[axis], result=result)
    return shape


def sliced_axes(node: Operation) -> list[int]:
    return node.axes(3) if 3 in node.given or "axes" in node.attrs else list(range(len(node.items(1))))


def _slice(node: Operation, _: int) -> Sizes:
    shape = node.shape()
    for index, axis in enumerate(sliced_axes(node)):
        start, stop = (node.parts(operand)[index] for operand in (1, 2))
        step, size = node.parts(4)[index] if 4 in node.given else 1, shape[axis]
        if isinstance(step, int) and step > 0:
            first, last = (_position(bound, size) for bound in (start, stop))
            shape[axis] = floor_quotient(maximum(last - first, 0) + step - 1, step)
        else:
            is_whole = step == start == -1 and isinstance(stop, int) and stop < -_ANY_LENGTH
            shape[axis] = size if is_whole else node.unknown(axis, size)
    return shape


def _position(bound: Size, size: Size) -> Size:
    """A bound of a forward slice, between 0 and the size."""
    if bound == 0 or bound == size:
        return bound
    if isinstance(bound, int) and bound >= _ANY_LENGTH:
        return size
    return minimum(maximum(bound + is_negative(bound) * size, 0), size)


def _pad(node: Operation, _: int) -> Sizes:
    shape, pads = node.shape(), node.parts(1)
    for index, axis in enumerate(node.axes(3, range(len(shape)))):
        shape[axis] += pads[index] + pads[index + len(pads) // 2]
    return shape


def _gather_nd(node: Operation, _: int) -> Sizes:
    *outer, depth = node.shape(1)
    if not isinstance(depth, int):
        raise NotKnown
    return [*outer, *node.shape()[node.attrs.get("batch_dims", 0) + depth :]]


def _gather(node: Operation, _: int) -> Sizes:
    shape, (axis,) = node.shape(), node.axes(default=0)
    return [*shape[:axis], *node.shape(1), *shape[axis + 1 :]]


def _matmul(node: Operation, _: int) -> Sizes:
    left, right = node.shape(0), node.shape(1)
    return [*_broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else [])]


def _top_k(node: Operation, _: int) -> Sizes:
    shape = node.shape()
    shape[node.axes(default=-1)[0]] = node.parts(1)[0]
    return shape


def _recurrent(node: Operation, result: int) -> Sizes:
    if node.attrs.get("layout"):
        raise NotKnown
    (steps, batch, _), (directions, _, hidden) = node.shape(0), node.shape(2)
    return [directions, batch, hidden] if result else [steps, directions, batch, hidden]


def _shuffle_pixels(node: Operation, _: int) -> Sizes:
    (batch, channels, *sides), block = node.shape(), node.attrs["blocksize"]
    if node.op_type == "DepthToSpace":
        return [batch, floor_quotient(channels, block * block), *(side * block for side in sides)]
    return [batch, channels * block * block, *(floor_quotient(side, block) for side in sides)]


def _range(node: Operation, _: int) -> Sizes:
    (start,), (stop,), (step,) = map(node.items, range(3))
    return [maximum(stop - start, 0) if step == 1 else node.unknown(0, start)]


def _either_branch(node: Operation, result: int) -> Sizes:
    one, other = (node.analysis.shape(graph.outputs[result]) for graph in node.attrs.values())
    if one is None or other is None:
        raise NotKnown
    pairs = enumerate(zip(one, other, strict=True))
    return [a if a == b else node.unknown(axis, a, b, result=result) for axis, (a, b) in pairs]


def _like_first(node: Operation, result: int) -> Sizes:
    if result:
        raise NotKnown
    return node.shape()


def _expand(node: Operation, _: int) -> Sizes:
    return _broadcast_shapes(node.shape(), node.parts(1))


def _axes_shown(node: Operation) -> Sizes:
    return node.shape()[node.attrs.get("start") : node.attrs.get("end")]


# Given a node and the position of one of its results.
SHAPES: dict[str, Callable[[Operation, int], Sizes]] = {
    **dict.fromkeys((*kinds.UNARY, *kinds.IMAGE_NORMS, *kinds.ROW_NORMS, *kinds.QUANTIZERS), _like_first),
    **dict.fromkeys(("Identity", "CumSum", "Trilu", "LpNormalization", "ScatterElements", "ScatterND"), _like_first),
    **dict.fromkeys(kinds.BROADCASTING, lambda node, _: _broadcast_shapes(*map(node.shape, node.given))),
    **dict.fromkeys((*kinds.CONVOLUTIONS, *kinds.POOLS, "QLinearConv"), _windows),
    **dict.fromkeys(kinds.GLOBAL_POOLS, lambda node, _: node.shape()[:2] + [1] * (len(node.shape()) - 2)),
    **dict.fromkeys((*kinds.REDUCTIONS, *kinds.SEARCHES, "Squeeze"), _reduce),
    **dict.fromkeys(kinds.RECURRENT, _recurrent),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _shuffle_pixels),
    "Shape": lambda node, _: [len(_axes_shown(node))],
    "Size": lambda node, _: [],
    "Transpose": lambda node, _: [node.shape()[axis] for axis in node.permutation()],
    "Tile": lambda node, _: [size * node.parts(1)[axis] for axis, size in enumerate(node.shape())],
    "ConstantOfShape": lambda node, _: node.parts(0),
    "GatherElements": lambda node, _: node.shape(1), "GatherND": _gather_nd,
    "GridSample": lambda node, _: node.shape(0)[:2] + node.shape(1)[1:-1],
    "Reshape": _reshape, "Flatten": _flatten, "Unsqueeze": _unsqueeze, "Concat": _concat, "Split": _split,
    "Slice": _slice, "Pad": _pad, "Gather": _gather, "Expand": _expand, "Resize": _resize, "MatMul": _matmul,
    "TopK": _top_k, "Range": _range, "Gemm": _gemm, "If": _either_branch,
}  # fmt: skip


def _itemwise(function: Callable[..., Size]) -> Callable[[Operation], Sizes]:
    def rule(node: Operation) -> Sizes:
        columns = np.broadcast_arrays(*(np.array(node.items(index), object) for index in node.given))
        return [function(*operands) for operands in zip(*columns)]

    return rule


def _divided(size: Size, divisor: Size) -> Size:
    """Towards zero."""
    sign = (1 - 2 * is_negative(size)), (1 - 2 * is_negative(divisor))
    return floor_quotient(size * sign[0], divisor * sign[1]) * sign[0] * sign[1]


def _cast(node: Operation) -> Sizes:
    if node.attrs["to"] == ir.DataType.BOOL:
        return [1 - is_zero(size) for size in node.items()]
    if node.attrs["to"] not in (ir.DataType.INT32, ir.DataType.INT64):
        raise NotKnown
    if any(isinstance(size, int) and abs(size) > _ANY_LENGTH for size in node.items()):
        raise NotKnown
    return node.items()


def _remainders(node: Operation) -> Sizes:
    quotient = _divided if node.attrs.get("fmod") else floor_quotient
    return _itemwise(lambda size, divisor: size - quotient(size, divisor) * divisor)(node)


def _sliced(node: Operation) -> Sizes:
    (start,), (stop,), (step,) = node.numbers(1), node.numbers(2), node.numbers(4) if 4 in node.given else [1]
    return node.items()[start:stop:step]


def _repeated(node: Operation) -> Sizes:
    (count,) = _expand(node, 0) or [1]
    if not isinstance(count, int) or count > MAX_ITEMS:
        raise NotKnown
    return np.broadcast_to(np.array(node.items(), object), count).tolist()


def _reduced(function: Callable[[Sizes], Size]) -> Callable[[Operation], Sizes]:
    return lambda node: [function(node.items())] if reduced_axes(node) else node.items()


ITEMS: dict[str, Callable[[Operation], Sizes]] = {
    **dict.fromkeys((*kinds.RESHAPING, "Identity"), Operation.items),
    "Shape": _axes_shown,
    "Size": lambda node: [product(node.shape())],
    "Concat": lambda node: [size for index in node.given for size in node.items(index)],
    "Gather": lambda node: [node.items()[index] for index in node.numbers(1)],
    "Cast": _cast, "Mod": _remainders, "Slice": _sliced, "Expand": _repeated,
    "ReduceProd": _reduced(product), "ReduceSum": _reduced(sum),
    "Add": _itemwise(lambda a, b: a + b), "Sub": _itemwise(lambda a, b: a - b), "Mul": _itemwise(lambda a, b: a * b),
    "Div": _itemwise(_divided), "Neg": _itemwise(lambda a: -a), "Abs": _itemwise(lambda a: maximum(a, -a)),
    "Max": _itemwise(lambda *sizes: functools.reduce(maximum, sizes)),
    "Min": _itemwise(lambda *sizes: functools.reduce(minimum, sizes)),
    # Truth is 1 or 0.
    "Equal": _itemwise(lambda a, b: is_zero(a - b)),
    "Less": _itemwise(lambda a, b: is_negative(a - b)), "Greater": _itemwise(lambda a, b: is_negative(b - a)),
    "LessOrEqual": _itemwise(lambda a, b: is_negative(a - b - 1)),
    "GreaterOrEqual": _itemwise(lambda a, b: is_negative(b - a - 1)),
    "Not": _itemwise(lambda a: 1 - a), "And": _itemwise(lambda a, b: a * b), "Or": _itemwise(maximum),
    "Where": _itemwise(lambda test, a, b: b + test * (a - b)),
}  # fmt: skip
