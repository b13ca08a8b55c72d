"""Proves that a graph keeps the rows of a batch apart, so that the batches of different callers may be joined.

With N rows in each input, and their other sizes the same for all callers, each value is one of:

- FIXED: it depends neither on the batch's data nor on N;
- an axis: it has N * k positions there, where k does not depend on N, nor does any other size. The first k positions
  are what the first row gives alone, and so on;
- SIZES: a list of sizes, some of which depend on N;
- MIXED: anything else.

The cases in `_Proof.results` find each node's from its operands'. Every output must have its N rows on its first axis.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from converters.graph import formulas, graphs, kinds, size_rules, sizes
from converters.graph.formulas import Size
from converters.graph.size_rules import NotKnown, Operation


class Kind(enum.Enum):
    FIXED = enum.auto()
    SIZES = enum.auto()
    MIXED = enum.auto()


Fact = Kind | int
Rows = dict[int, int]  # For each operand that has rows, their axis.
_N = formulas.unknown("rows", least=1)
# The one operand that may be SIZES.
_TARGETS = {"Reshape": 1, "Expand": 1, "Tile": 1, "Resize": 3, "ConstantOfShape": 0}


def keeps_rows_apart(graph: ir.Graph) -> bool:
    proof = _Proof()
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for value in inputs:
        shape = proof.analysis.shape(value)
        if not shape or isinstance(shape[0], int):
            return False
        proof.analysis.assume(value, [_N, *shape[1:]])
        proof.facts[value] = 0
    proof.walk(graph)
    return bool(inputs) and all(proof.has_one_row_each(value) for value in graph.outputs)


def prove_job(channel: object, model: Path | bytes) -> bool:
    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model, load_external_data=False)
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True)).graph
    for raw in graph.all_nodes():
        if raw.op_type == "Constant":
            raw.outputs[0].const_value = ir.convenience.get_const_tensor(raw.outputs[0])
    for value in graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):  # Only their shapes matter, and those are known.
            value.const_value = None
    # An input with a default may be given by one request and not by the next.
    return not any(value.is_initializer() for value in graph.inputs) and keeps_rows_apart(graph)


class _Proof:
    def __init__(self) -> None:
        self.analysis = sizes.Analysis()
        self.facts: dict[ir.Value | None, Fact] = {}

    def fact(self, value: ir.Value | None) -> Fact:
        return self.facts.get(value, Kind.FIXED)

    def has_one_row_each(self, value: ir.Value) -> bool:
        return self.fact(value) == 0 and (self.analysis.shape(value) or [])[:1] == [_N]

    def walk(self, graph: ir.Graph) -> None:
        for raw in graph:
            try:
                found = self.results(Operation(self.analysis, raw))
            except (NotKnown, IndexError):
                found = []
            for index, value in enumerate(raw.outputs):
                self.facts[value] = self._confirmed(value, found[index]) if index < len(found) else Kind.MIXED

    def results(self, node: Operation) -> list[Fact]:
        """Results beyond the list are MIXED."""
        given = {index: self.fact(node.raw.inputs[index]) for index in node.given}
        nested = [inner for graph in graphs.subgraphs(node.raw) for inner in graph.all_nodes()]
        # 1. Chance differs from run to run, and of a custom operator we know nothing.
        if any(raw.op_type in kinds.RANDOM or raw.domain for raw in (node.raw, *nested)):
            return []
        # 2. A check passes its operand on, and may fail only for what would make one of the rows fail alone.
        if (flag := sizes.checked_by(node.raw)) is not None:
            return [given[0]] if self._fails_row_by_row(flag) else []
        # 3. A branch that does not depend on the batch gives what both its sides give.
        if node.op_type == "If" and given[0] is Kind.FIXED:
            return self._either_side(graphs.subgraphs(node.raw))
        # 4. Any other subgraph must not see the batch.
        if any(self.fact(value) is not Kind.FIXED for inner in nested for value in inner.inputs):
            return []
        # 5. Nothing that varies goes in.
        if set(given.values()) <= {Kind.FIXED}:
            return [Kind.FIXED] * len(node.raw.outputs)
        # 6. Nothing recovers from mixing.
        if Kind.MIXED in given.values():
            return []
        rows = {index: fact for index, fact in given.items() if isinstance(fact, int)}
        # 7. Arithmetic on sizes is followed exactly, so it is plain whether N has any part in it.
        if (items := self.analysis.items(node.raw.outputs[0])) is not None:
            return [Kind.SIZES if any(map(_depends_on_n, items)) else Kind.FIXED]
        if node.op_type == "Concat" and not rows:
            return [Kind.SIZES]
        # 8. Otherwise N may only say how many rows a result has.
        for index in (index for index, fact in given.items() if fact is Kind.SIZES):
            if index != _TARGETS.get(node.op_type):
                return []
            target, result = node.parts(index), self._shape(node.raw.outputs[0])
            if any(_depends_on_n(asked) and not _depends_on_n(got) for asked, got in zip(target[::-1], result[::-1])):
                return []
        # 9. Copies of a fixed tensor are the same for every row.
        if not rows:
            return [self._axis_with_n(node.raw.outputs[0])] if node.op_type not in ("Reshape", "Resize") else []
        # 10. A reshape keeps the rows whole if as many elements come before them as did.
        if node.op_type in kinds.RESHAPING and list(rows) == [0]:
            axis = self._axis_with_n(node.raw.outputs[0])
            before = formulas.product(self._shape(node.raw.outputs[0])[:axis])
            return [axis] if before == formulas.product(node.shape()[: rows[0]]) else []
        # 11. The rest have a rule that says where the rows go. They must be as many in every operand and result.
        axes = _RULES[node.op_type](node, rows) if node.op_type in _RULES else []
        counts = {node.shape(index)[axis] for index, axis in rows.items()}
        counts |= {self._shape(value)[axis] for value, axis in zip(node.raw.outputs, axes)}
        return list(axes) if len(counts) == 1 else []

    def _confirmed(self, value: ir.Value, fact: Fact) -> Fact:
        if not isinstance(fact, int):
            return fact
        shape = self.analysis.shape(value) or []
        if [axis for axis, size in enumerate(shape) if _depends_on_n(size)] != [fact]:
            return Kind.MIXED
        each = formulas.exact_quotient(shape[fact], _N)
        return Kind.MIXED if each is None or _depends_on_n(each) else fact

    def _fails_row_by_row(self, flag: ir.Value) -> bool:
        faults = sizes.flagged_by(flag)
        return self.fact(flag) is Kind.FIXED or (faults is not None and isinstance(self.fact(faults), int))

    def _either_side(self, sides: list[ir.Graph]) -> list[Fact]:
        for side in sides:
            self.walk(side)
        pairs = zip(*([self.fact(value) for value in side.outputs] for side in sides))
        return [one if one == other and one is not Kind.SIZES else Kind.MIXED for one, other in pairs]

    def _axis_with_n(self, value: ir.Value) -> int:
        return [axis for axis, size in enumerate(self._shape(value)) if _depends_on_n(size)][0]  # noqa: RUF015

    def _shape(self, value: ir.Value) -> list[Size]:
        if (shape := self.analysis.shape(value)) is None:
            raise NotKnown
        return shape


def _depends_on_n(size: Size) -> bool:
    return formulas.unknowns_in(_N) <= formulas.unknowns_in(size)


def _broadcast(node: Operation, rows: Rows) -> list[int]:
    """The rows line up, and whatever has none is the same for all of them."""
    from_end = {axis - len(node.shape(index)) for index, axis in rows.items()}
    if len(from_end) > 1:
        return []
    axis = from_end.pop()
    others = [] if node.op_type == "Expand" else [node.shape(index) for index in node.given if index not in rows]
    if any(len(shape) >= -axis and shape[axis] != 1 for shape in others):
        return []
    return [len(node.analysis.shape(node.raw.outputs[0]) or ()) + axis]


def _apart_from(worked_along: Callable[[Operation], Iterable[int]], results: int = 1) -> Callable[..., list[int]]:
    """For an operator that leaves the other axes of its first operand alone, and in their places."""

    def rule(node: Operation, rows: Rows) -> list[int]:
        if list(rows) != [0] or rows[0] in worked_along(node):
            return []
        return [rows[0]] * (results or len(node.raw.outputs))

    return rule


def _within_images(node: Operation) -> range:
    if node.attrs.get("training_mode") or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return range(len(node.shape()))
    return range(1, len(node.shape()))


def _from_axis_on(node: Operation) -> range:
    """As Softmax worked before opset 13, when its default was 1."""
    return range(node.axes(default=-1 if node.op_type == "LayerNormalization" else 1)[0], len(node.shape()))


def _padded_axes(node: Operation) -> list[int]:
    axes = node.axes(3, range(len(node.shape())))
    return [axis for axis, amount in zip(axes * 2, node.items(1)) if amount != 0]


def _scaled_axes(node: Operation) -> list[int]:
    return node.axes(default=1) if node.shape(1) else []


def _reduce(node: Operation, rows: Rows) -> list[int]:
    reduced = size_rules.reduced_axes(node)
    if list(rows) != [0] or rows[0] in reduced:
        return []
    return [rows[0] if node.attrs.get("keepdims", 1) else rows[0] - sum(axis < rows[0] for axis in reduced)]


def _side_by_side(node: Operation, rows: Rows) -> list[int]:
    """Every operand has the rows on one axis, which is not the one that the operator works along."""
    axes = set(rows.values())
    if list(rows) != node.given or len(axes) > 1:
        return []
    worked_along = range(1, len(node.shape())) if node.op_type == "GridSample" else node.axes(default=0)
    return [] if axes.intersection(worked_along) else list(axes)


def _gather(node: Operation, rows: Rows) -> list[int]:
    (along,) = node.axes(default=0)
    if list(rows) == [1]:
        return [along + rows[1]]
    if list(rows) == [0] and rows[0] != along:
        return [rows[0] if rows[0] < along else rows[0] + len(node.shape(1)) - 1]
    return []


def _matmul(node: Operation, rows: Rows) -> list[int]:
    ranks, result = [len(node.shape(0)), len(node.shape(1))], len(node.analysis.shape(node.raw.outputs[0]) or ())
    if min(ranks) < 2:
        return [rows[0]] if list(rows) == [0] and rows[0] < ranks[0] - 1 and ranks[1] == 1 else []
    if rows == {0: ranks[0] - 2}:  # The rows of the left matrix.
        return [result - 2]
    if rows == {1: ranks[1] - 1}:  # The columns of the right one.
        return [result - 1]
    return [axis for axis in _broadcast(node, rows) if axis < result - 2]


def _gemm(node: Operation, rows: Rows) -> list[int]:
    if rows != {0: 0} or node.attrs.get("transA"):
        return []
    return [0] if 2 not in node.given or node.shape(2)[:-1] in ([], [1]) else []


def _recurrent(node: Operation, rows: Rows) -> list[int]:
    """The input, the lengths and the initial states."""
    expected = {index: axis for index, axis in {0: 1, 4: 0, 5: 1, 6: 1}.items() if index in node.given}
    return [2, 1, 1] if rows == expected and not node.attrs.get("layout") else []


_RULES: dict[str, Callable[[Operation, Rows], list[int]]] = {
    **dict.fromkeys((*kinds.ELEMENTWISE, "Expand"), _broadcast),
    **dict.fromkeys((*kinds.PER_IMAGE, "Resize"), _apart_from(_within_images)),
    **dict.fromkeys(kinds.ROW_NORMS, _apart_from(_from_axis_on)),
    **dict.fromkeys(kinds.QUANTIZERS, _apart_from(_scaled_axes)),
    **dict.fromkeys((*kinds.REDUCTIONS, *kinds.SEARCHES), _reduce),
    **dict.fromkeys(("Concat", "GatherElements", "GridSample"), _side_by_side),
    **dict.fromkeys(kinds.RECURRENT, _recurrent),
    "Slice": _apart_from(size_rules.sliced_axes),
    "Split": _apart_from(lambda node: node.axes(default=0), results=0),
    "TopK": _apart_from(lambda node: node.axes(default=-1), results=2),
    "CumSum": _apart_from(lambda node: node.axes(1)),
    "LpNormalization": _apart_from(lambda node: node.axes(default=-1)),
    "Trilu": _apart_from(lambda node: range(len(node.shape()))[-2:]),
    "Pad": _apart_from(_padded_axes),
    "Tile": _apart_from(lambda node: ()),  # Repeating the rows would change their number.
    "Transpose": lambda node, rows: [node.permutation().index(rows[0])],
    "Gather": _gather, "MatMul": _matmul, "Gemm": _gemm,
}  # fmt: skip
