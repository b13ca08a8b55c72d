"""Lists of tensors, tensor arrays and copies. Loops and branches themselves are in `converters.assembly`."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.errors import Decline
from converters.graph import nodes
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings.operands import declared
from converters.lowerings.registry import lowering
from converters.paddle_model.program import ArrayType, Op, TensorType, VectorType


@lowering("builtin.combine")
@lowering("builtin.combine", complex=True)
def combine(g: Builder, *items: Any) -> list[Any]:
    return list(items)


@lowering("builtin.split")
@lowering("builtin.split", complex=True)
def split_list(g: Builder, items: list[Any]) -> tuple[Any, ...]:
    return tuple(items)


@lowering("builtin.slice")
@lowering("builtin.slice", complex=True)
def list_item(g: Builder, items: list[Any], *, index: int) -> Any:
    return items[index]


@lowering("assign", "assign_out", "share_data", "memcpy", "memcpy_h2d", "memcpy_d2h", "print", "c_identity", "depend")
@lowering("assign", "assign_out", "share_data", complex=True)
def copy(g: Builder, x: Any, *_: Any) -> Any:
    return x


@lowering("select_input")
def select_input(g: Builder, index: Var, *choices: Var, op: Op) -> Var:
    """Joins the results of a legacy program's branches; only the chosen one is meaningful."""
    kind = op.results[0].type
    if len(choices) != 2 or kind is None or isinstance(kind, VectorType):
        raise Decline("it selects among other than two tensors")

    def chosen(x: Var) -> list[Var]:
        if isinstance(kind, ArrayType):
            return [x]
        return [(x.reshape([1] * kind.rank) if x.rank != kind.rank else x).astype(kind.dtype)]

    return g.cond(index.astype(bool), lambda: chosen(choices[1]), lambda: chosen(choices[0]))[0]


@lowering("create_array")
def create_array(g: Builder, *, op: Op) -> Var:
    kind = op.results[0].type
    return g.SequenceEmpty(dtype=nodes.onnx_dtype(kind.dtype if isinstance(kind, ArrayType) else np.float32))


@lowering("array_length")
def array_length(g: Builder, array: Var) -> Var:
    return g.SequenceLength(array).reshape(1)


@lowering("array_read")
def array_read(g: Builder, array: Var, index: Var, *, op: Op) -> Var:
    """Paddle cannot copy an empty item out."""
    item = _item(g, array, index)
    if isinstance(kind := op.results[0].type, TensorType) and None in kind.shape:
        return failing_if(g, g.Size(item) < 1, item.hint([None] * kind.rank), "the item is empty")
    return item


def _item(g: Builder, array: Var, index: Var) -> Var:
    return _of_any_shape(g.SequenceAt(array, index.scalar()))


@lowering("slice_array_dense")
def slice_array_dense(g: Builder, array: Var, starts: Var | list[Var]) -> Var:
    return _item(g, array, g.ints(starts))


@lowering("array_write")
def array_write(g: Builder, array: Var, x: Var, index: Var) -> Var:
    """Replaces an item or appends one. Paddle pads a gap with unset tensors; copies of `x` stand in for them."""
    position = index.astype(np.int64).scalar()
    if array.dtype != x.dtype:  # Exporters type an empty array before they know what it will hold.
        array = g.SequenceEmpty(dtype=nodes.onnx_dtype(x.dtype))
    length = g.SequenceLength(array)

    def replace() -> list[Var]:
        return [g.SequenceInsert(g.SequenceErase(array, position), x, position)]

    def extend() -> list[Var]:
        return g.loop(lambda _, items: [g.SequenceInsert(items, x)], [array], count=position - length + 1)

    return _of_any_shape(g.cond(position < length, replace, extend)[0])


@lowering("array_pop")
def array_pop(g: Builder, array: Var, *, index: int) -> tuple[Var, Var]:
    return g.SequenceErase(array, index), _item(g, array, g.const(index))


@lowering("slice_array")
def slice_array(g: Builder, array: Var, starts: Any, ends: Any) -> Var:
    picked = g.arange(g.SequenceLength(array))[g.ints(starts) : g.ints(ends)]
    empty = g.SequenceEmpty(dtype=nodes.onnx_dtype(array.dtype))

    def take(i: Var, items: Var) -> list[Var]:
        return [g.SequenceInsert(items, g.SequenceAt(array, picked[i]))]

    return g.loop(take, [empty], count=picked.size(0))[0]


@lowering("array_to_tensor")
def array_to_tensor(g: Builder, array: Var, *, axis: int, use_stack: bool, is_legacy: bool, op: Op) -> tuple[Var, Var]:
    """The second result is each item's size along the axis. Only a legacy program may join empty or unlike items."""

    def size(i: Var) -> list[Var]:
        return [g.Gather(g.Shape(g.SequenceAt(array, i)), axis)]

    count = g.SequenceLength(array)
    sizes = g.full([count], 1, np.int64) if use_stack else g.loop(size, [], count=count)[0]
    joined = _of_any_shape(g.ConcatFromSequence(array, axis=axis, new_axis=int(use_stack)))
    if is_legacy:
        return joined, sizes
    joined = joined.hint([None] * declared(op.results[0]).rank)
    faults, reason = ~g.Equal(sizes, sizes[:1]) | (g.Size(joined) < 1), "the items are empty or differ in size"
    return failing_if(g, faults, joined, reason), failing_if(g, faults, sizes, reason)


def _of_any_shape(x: Var) -> Var:
    """ONNX assumes that all items of a sequence are shaped like the first."""
    x.value.shape = None
    return x
