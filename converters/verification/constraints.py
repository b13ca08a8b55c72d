"""What a graph demands of its inputs' sizes, such as that a decoder's mask spans its cache and its new tokens.

They only steer the choice of probes. One that depends on data counts as met.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from converters.graph import formulas, kinds, sizes
from converters.graph.formulas import Size, Symbol
from converters.graph.size_rules import NotKnown
from converters.samples.inputs import Input, Shapes

_LONGEST = 2048  # Of the sizes that are tried in place of a guessed one.

Axis = tuple[int, int]  # An input's position, and one of its axes.
Test = Callable[..., bool]
Branches = tuple[tuple[Size, bool], ...]  # Conditions, each with the truth that leads to a node.


@dataclass(frozen=True)
class Constraint:
    holds: Test
    operands: tuple[Size, ...]
    branches: Branches
    is_check: bool  # The graph refuses on purpose.


class Constraints:
    def __init__(self, graph: ir.Graph, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self._positions = {value: position for position, value in enumerate(graph.inputs[: len(inputs)])}
        self._all = list(dict.fromkeys(_constraints(graph, ())))

    def first_broken(self, shapes: Shapes) -> Constraint | None:
        met = self._count_met(shapes)
        return self._all[met] if met < len(self._all) else None

    def fitted(self, shapes: Shapes) -> Shapes | None:
        """Sizes near these that break no constraint. Each step changes one size, so as to meet the most."""
        while (met := self._count_met(shapes)) < len(self._all):
            reading = _Reading(self._positions, shapes)
            reading.meets(self._all[met])
            for is_last_resort in (False, True):
                changes = (self._changed(shapes, axis, met, is_last_resort) for axis in sorted(reading.asked))
                if found := list(filter(None, changes)):
                    break
            else:
                return None
            # If in doubt, a size grows: what spans the others, as a mask does, seldom has to match a third.
            shapes = max(found, key=lambda changed: (self._count_met(changed), sum(map(sum, changed))))
        return shapes

    def _changed(self, shapes: Shapes, axis: Axis, broken: int, is_last_resort: bool) -> Shapes | None:
        """With the nearest size on that axis that meets the broken constraint, and still all earlier ones."""
        position, index = axis
        shape = shapes[position]
        if not is_last_resort:
            candidates = sorted(range(2, _LONGEST + 1), key=lambda size: abs(size - shape[index]))
        elif index == 0:  # A batch of several must stay one.
            candidates = []
        else:
            candidates = [0] if self._inputs[position].kind == "cache" else [1]
        for size in candidates:
            changed = (*shapes[:position], (*shape[:index], size, *shape[index + 1 :]), *shapes[position + 1 :])
            if _Reading(self._positions, changed).meets(self._all[broken]) and self._count_met(changed) > broken:
                return changed
        return None

    def _count_met(self, shapes: Shapes) -> int:
        """Before the first that is broken."""
        reading = _Reading(self._positions, shapes)
        return next((count for count, item in enumerate(self._all) if not reading.meets(item)), len(self._all))


class _Reading:
    """The graph's sizes for inputs of given shapes."""

    def __init__(self, positions: dict[ir.Value, int], shapes: Shapes) -> None:
        self._positions, self._shapes = positions, shapes
        self._of = formulas.evaluator(self._unknown)
        self.asked: set[Axis] = set()

    def meets(self, constraint: Constraint) -> bool:
        with contextlib.suppress(NotKnown, RecursionError):
            if all(bool(self._of(condition)) == truth for condition, truth in constraint.branches):
                return constraint.holds(*map(self._of, constraint.operands))
        return True

    def _unknown(self, symbol: Symbol) -> int:
        match symbol.name:
            case (ir.Value() as value, int(axis)) if value in self._positions:
                self.asked.add((self._positions[value], axis))
                return self._shapes[self._positions[value]][axis]
            case (ir.Value() as value, int(axis)) if (node := value.producer()) and node.op_type == "If":
                branch = node.attributes["then_branch" if self._of(_condition(node)) else "else_branch"].as_graph()
                return self._of(_shape(branch.outputs[value.index() or 0])[axis])
            case (ir.Value() as value, int(axis)) if (node := value.producer()) and node.op_type == "Reshape":
                target, own = (list(map(self._of, part)) for part in _target_and_shape(node))
                return _reshaped(own, target, _allows_zero(node))[axis]
        raise NotKnown


def _constraints(graph: ir.Graph, branches: Branches) -> Iterator[Constraint]:
    for node in graph:
        with contextlib.suppress(NotKnown):
            if node.op_type == "If":
                for name, truth in (("then_branch", True), ("else_branch", False)):
                    yield from _constraints(node.attributes[name].as_graph(), (*branches, (_condition(node), truth)))
            elif (flag := sizes.checked_by(node)) is not None:
                faults = sizes.items_of(sizes.flagged_by(flag) or flag) or []
                yield from (Constraint(_are_equal, (fault, 0), branches, is_check=True) for fault in faults)
            elif not node.domain:
                found = (
                    (test, operands) for test, operands in _demands(node) if any(map(formulas.unknowns_in, operands))
                )
                yield from (Constraint(test, tuple(operands), branches, is_check=False) for test, operands in found)


def _demands(node: ir.Node) -> Iterator[tuple[Test, Sequence[Size]]]:
    shapes = (_shape(value) for value in node.inputs if value is not None)
    if node.op_type in kinds.BROADCASTING:
        yield from _broadcasting(list(shapes))
    elif node.op_type == "Expand":
        yield from _broadcasting([next(shapes), _items(node.inputs[1])])
    elif node.op_type == "MatMul":
        left, right = shapes
        yield from _broadcasting([left[:-2], right[:-2]])
        yield _are_equal, (left[-1], right[-2:][0])
    elif node.op_type == "Concat":
        columns = list(zip(*shapes))
        del columns[node.attributes["axis"].as_int()]
        yield from ((_can_join, column) for column in columns if len(set(column)) > 1)
    elif node.op_type == "Reshape":
        target, own = _target_and_shape(node)
        yield _can_reshape(len(own), _allows_zero(node)), (*own, *target)


def _broadcasting(shapes: list[list[Size]]) -> Iterator[tuple[Test, Sequence[Size]]]:
    for axis in range(-max(map(len, shapes)), 0):
        column = list(dict.fromkeys(shape[axis] for shape in shapes if -axis <= len(shape) and shape[axis] != 1))
        if len(column) > 1:
            yield _can_broadcast, column


def _are_equal(one: int, other: int) -> bool:
    return one == other


def _can_broadcast(*column: int) -> bool:
    return len(set(column) - {1}) <= 1


def _can_join(*column: int) -> bool:
    return len(set(column) - {0}) <= 1


@functools.cache
def _can_reshape(rank: int, allows_zero: bool) -> Test:
    return lambda *both: math.prod(both[:rank]) == math.prod(_reshaped(both[:rank], both[rank:], allows_zero))


def _reshaped(own: Sequence[int], target: Sequence[int], allows_zero: bool) -> list[int]:
    kept = [size if size or allows_zero or axis >= len(own) else own[axis] for axis, size in enumerate(target)]
    rest = math.prod(own) // (math.prod(size for size in kept if size != -1) or 1)
    return [rest if size == -1 else size for size in kept]


def _allows_zero(reshape: ir.Node) -> bool:
    return bool(reshape.attributes.get_int("allowzero", 0))


def _target_and_shape(reshape: ir.Node) -> tuple[list[Size], list[Size]]:
    return _items(reshape.inputs[1]), _shape(reshape.inputs[0])


def _condition(branching: ir.Node) -> Size:
    return _items(branching.inputs[0])[0]


def _shape(value: ir.Value | None) -> list[Size]:
    if value is None or (shape := sizes.shape_of(value)) is None:
        raise NotKnown
    return shape


def _items(value: ir.Value | None) -> list[Size]:
    if value is None or (items := sizes.items_of(value)) is None:
        raise NotKnown
    return items
