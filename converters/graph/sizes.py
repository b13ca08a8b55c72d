"""The one analysis of sizes: each tensor's shape, and the items of each list of sizes, as formulas.

They hold in any run that succeeds, but for the Reshape or Concat of an empty tensor. What no rule covers gets an
unknown of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from converters.graph import formulas
from converters.graph.formulas import Size, product
from converters.graph.size_rules import ITEMS, MAX_ITEMS, SHAPES, NotKnown, Operation, Sizes

INVALID_SIZE = -2  # A Reshape to this fails on every provider.
_analyses = itertools.count()


class Analysis:
    """Keeps its findings on the values themselves, where they stay true through any rewrite."""

    def __init__(self) -> None:
        self._key = f"sizes.{next(_analyses)}"

    def assume(self, value: ir.Value, shape: Sizes) -> None:
        value.meta[self._key] = (list(shape), None)

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """For a value that replaces another, perhaps by an operator that has no rule."""
        new.meta[self._key] = self._findings(old)

    def shape(self, value: ir.Value) -> list[Size] | None:
        """None if not even the rank is known."""
        found = self._findings(value)[0]
        if value.shape is None:
            return found
        if found is None or len(found) != len(value.shape):
            found = [formulas.unknown((value, axis)) for axis in range(len(value.shape))]
        return [fixed if isinstance(fixed, int) else size for fixed, size in zip(value.shape, found)]

    def items(self, value: ir.Value) -> list[Size] | None:
        """The elements of a short list, or a single one, if they come only from sizes and whole numbers."""
        if value.const_value is None:
            return self._findings(value)[1]
        is_list = len(value.const_value.shape) <= 1 and value.const_value.size <= MAX_ITEMS
        if not is_list or value.const_value.dtype.numpy().kind not in "bi":
            return None
        return [int(item) for item in value.const_value.numpy().ravel()]

    def parts(self, value: ir.Value) -> list[Size]:
        """Like `items`, with an unknown for each that comes from data."""
        if (items := self.items(value)) is not None:
            return items
        if (node := value.producer()) is not None and node.op_type == "Concat":
            return [item for part in node.inputs if part for item in self.parts(part)]
        length = product(self.shape(value) or [MAX_ITEMS + 1])
        if not isinstance(length, int) or length > MAX_ITEMS:
            raise NotKnown
        return [formulas.unknown((value, "item", index), least=-math.inf) for index in range(length)]

    def _findings(self, value: ir.Value) -> tuple[list[Size] | None, list[Size] | None]:
        pending = [value]
        while pending:  # Not recursive, since graphs are deep.
            node = pending[-1].producer()
            if node is None or self._key in pending[-1].meta:
                pending.pop()
            elif waiting := [x for x in _read_by(node) if x.producer() and self._key not in x.meta]:
                pending += waiting
            else:
                self._analyse(node)
        return value.meta.get(self._key, (None, None))

    def _analyse(self, raw: ir.Node) -> None:
        node, is_check = Operation(self, raw), checked_by(raw) is not None
        for index, value in enumerate(raw.outputs):
            shape = _attempt(SHAPES.get("Identity" if is_check else node.op_type), node, index)
            if shape is None and value.shape is not None:
                deciding = [size for x in _read_by(raw) for size in (*(self.shape(x) or ()), *(self.items(x) or ()))]
                shape = [formulas.unknown((value, axis), *deciding) for axis in range(len(value.shape))]
            if shape is not None:
                shape = [_measurable(size, value, axis) for axis, size in enumerate(shape)]
            is_list = shape is not None and len(shape) <= 1 and not is_check
            items = _attempt(ITEMS.get(node.op_type), node) if is_list else None
            value.meta[self._key] = (shape, items)


def checked_by(node: ir.Node) -> ir.Value | None:
    """If the node is a check, the flag that makes it fail. See `checks.py`."""
    choice = node.inputs[1].producer() if node.op_type == "Reshape" and node.inputs[1] is not None else None
    if choice is None or choice.op_type != "Where":
        return None
    flag, invalid, own = choice.inputs
    if not _is_number(invalid, INVALID_SIZE):
        return None
    return flag if own is not None and node.inputs[0] is not None and _is_shape_of(own, node.inputs[0]) else None


def flagged_by(flag: ir.Value) -> ir.Value | None:
    """The mask, if `flag` says whether any of it is true."""
    steps = [flag]
    for op_type in ("Greater", "ReduceSum", "Cast"):
        node = steps[-1].producer()
        if node is None or node.op_type != op_type or node.inputs[0] is None:
            return None
        if op_type == "Greater" and not _is_number(node.inputs[1], 0):
            return None
        steps.append(node.inputs[0])
    return steps[-1] if steps[-1].dtype == ir.DataType.BOOL else None


def _is_number(value: ir.Value | None, number: int) -> bool:
    tensor = None if value is None else value.const_value
    return tensor is not None and len(tensor.shape) == 0 and tensor.numpy() == number


def _is_shape_of(sizes: ir.Value, x: ir.Value) -> bool:
    items = _shared.items(sizes)
    return items is not None and items == _shared.shape(x)


def _measurable(size: Size, value: ir.Value, axis: int) -> Size:
    """So that every unknown in a shape is named after a value and an axis, where a run can find it."""
    from_data = {symbol for symbol in formulas.unknowns_in(size) if symbol.least < 0}
    return (
        formulas.unknown((value, axis), size)
        if from_data and from_data.intersection(formulas.needed_unknowns(size))
        else size
    )


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    if node.op_type == "If":
        yield from (value for attr in node.attributes.values() for value in attr.as_graph().outputs)


def _attempt(rule: Callable[..., Sizes] | None, *args: Any) -> list[Size] | None:
    try:
        return None if rule is None else list(rule(*args))
    except (NotKnown, IndexError, ValueError, ZeroDivisionError):  # The last three: the node can only fail.
        return None


_shared = Analysis()
shape_of, items_of, inherit = _shared.shape, _shared.items, _shared.inherit
