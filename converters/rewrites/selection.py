"""Computes only the token that is kept: a classifier reads the first, and a language model the last."""

from __future__ import annotations

import functools

import onnx_ir as ir

from converters.graph.builder import Builder, Var
from converters.graph.kinds import BROADCASTING, UNARY
from converters.graph.matching import Node, maker, rule

_ANY_LENGTH = 2**31 - 1  # As the end of a slice.


@rule("Slice")
def pick_token_early(g: Builder, node: Node) -> Var | None:
    """Moves the slice before every operator that treats tokens alike and feeds nothing else.

    Only for the first or last token, since then an operand of length 1 still broadcasts as it did.
    """
    bounds = [node.const(index) for index in range(1, len(node.inputs))]
    if len(bounds) < 3 or any(bound is None or bound.size != 1 for bound in bounds):
        return None
    start, end, axis, *step = (bound.item() for bound in bounds if bound is not None)
    axis = axis % node[0].rank - node[0].rank  # From the end, as broadcasting counts.
    is_at_an_end = (start, end) == (0, 1) or (start == -1 and end >= _ANY_LENGTH)
    if not is_at_an_end or step not in ([], [1]) or axis == -1:
        return None
    region = _feeding_only(node)
    if not any(raw.op_type == "MatMul" for raw in region):
        return None

    @functools.cache
    def picked(value: ir.Value) -> Var:
        x, raw = Var(g, value), value.producer()
        if raw is None or raw not in region:
            return x if x.rank < -axis or x.shape[axis] == 1 else node.on(x, [start], [end], [axis])
        inner = Node(g, raw)
        return inner.on(*(picked(item.value) for item in _by_token(inner)))

    return picked(node[0].value)


def _feeding_only(root: Node) -> set[ir.Node]:
    region, pending = {root.raw}, [root[0]]
    while pending:
        x = pending.pop()
        node = maker(x, "MatMul", "LayerNormalization", *UNARY, *BROADCASTING, shared=True)
        if not node or node.raw in region or node.raw.graph is not root.raw.graph or x.value.is_graph_output():
            continue
        if region.issuperset(x.value.consumers()) and (operands := _by_token(node)):
            region.add(node.raw)
            pending += operands
    return region


def _by_token(node: Node) -> list[Var]:
    """The leading operands that hold tokens; none if the node mixes them."""
    if node.op_type in BROADCASTING:
        return [x for x in node.inputs if x is not None]
    mixes = (node.op_type == "MatMul" and node[1].rank != 2) or len(node.raw.outputs) > 1
    return [] if mixes or node.attrs.get("axis", -1) not in (-1, node.out.rank - 1) else [node[0]]
