"""Finds patterns in a graph and replaces them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import graphs, nodes, sizes
from converters.graph.builder import Builder, Var

_MAX_SWEEPS = 32


class Node:
    """A node as rules see it."""

    def __init__(self, g: Builder, raw: ir.Node) -> None:
        self.g, self.raw = g, raw
        self.op_type = f"{raw.domain}.{raw.op_type}" if raw.domain else raw.op_type
        self.out = Var(g, raw.outputs[0])

    def __getitem__(self, index: int) -> Var:
        value = self.raw.inputs[index]
        assert value is not None
        return Var(self.g, value)

    @property
    def inputs(self) -> list[Var | None]:
        return [None if value is None else Var(self.g, value) for value in self.raw.inputs]

    @property
    def attrs(self) -> dict[str, Any]:
        return {name: attr.value for name, attr in self.raw.attributes.items()}

    def optional(self, index: int) -> Var | None:
        return self.inputs[index] if index < len(self.raw.inputs) else None

    def const(self, index: int) -> np.ndarray | None:
        return nodes.constant_of(self.raw.inputs[index]) if index < len(self.raw.inputs) else None

    def either_way(self) -> list[tuple[Var, Var]]:
        """The two operands of a commutative operator, in both orders."""
        return [(self[0], self[1]), (self[1], self[0])]

    def on(self, *inputs: Any, **attrs: Any) -> Var:
        """The same operator, with other leading inputs and some other attributes."""
        rest = self.inputs[len(inputs) :]
        label, self.g.label = self.g.label, _label(self.raw)
        result = self.g.emit(self.raw.op_type, *inputs, *rest, domain=self.raw.domain, **self.attrs | attrs)
        self.g.label = label
        return result


Replace = Callable[[Builder, Node], Var | list[Var] | None]


@dataclass(frozen=True)
class Rule:
    name: str
    op_types: tuple[str, ...]
    replace: Replace


@dataclass(frozen=True)
class Pass:
    """A rewrite of the whole graph. `run` returns how many nodes it replaced."""

    name: str
    run: Callable[[ir.Graph], int]


def rule(*op_types: str) -> Callable[[Replace], Rule]:
    """Makes a rule of `function(g, node)`, which returns the node's replacement, or None if it does not apply."""
    return lambda function: Rule(function.__name__, op_types, function)


def maker(x: Var | None, *op_types: str, shared: bool = False) -> Node | None:
    """The node of one of these types that makes `x`. Unless `shared`, it must be free to move to its reader."""
    raw = x.value.producer() if x is not None else None
    if x is None or raw is None or x.value is not raw.outputs[0]:
        return None
    node = Node(x.g, raw)
    if node.op_type not in op_types:
        return None
    # Merged with a reader in a loop's body, it would run on every trip.
    return node if shared or [user.graph for user in x.value.consumers()] == [raw.graph] else None


def users(x: Var) -> list[Node]:
    """The nodes that read `x`."""
    return [Node(x.g, raw) for raw in x.value.consumers()]


def size_of(x: Var, axis: int) -> sizes.Size:
    """As a formula, which equals only those of sizes that must be the same."""
    if (shape := sizes.shape_of(x.value)) is None:
        raise Decline("the rank of an operand is not known until run time")
    return shape[axis]


def same(x: Var | None, y: Var | None) -> bool:
    return x is not None and y is not None and x.value is y.value


def is_float32(x: Var) -> bool:
    return x.value.shape is not None and x.value.type == ir.TensorType(ir.DataType.FLOAT)


def near(x: Var, number: float) -> bool:
    """True for a one-element constant within float32 rounding of `number`."""
    return x.const is not None and x.const.size == 1 and bool(np.isclose(x.const.item(), number, rtol=1e-6, atol=0))


def apply_rules(graph: ir.Graph, rules: Iterable[Rule], counts: collections.Counter[str]) -> None:
    """Rewrites the graph and its subgraphs until no rule applies."""
    by_type = collections.defaultdict(list)
    for item in rules:
        for op_type in item.op_types:
            by_type[op_type].append(item)
    for _ in range(_MAX_SWEEPS):
        before = counts.total()
        for raw in _live_nodes(graph):
            for item in by_type.get(f"{raw.domain}.{raw.op_type}" if raw.domain else raw.op_type, ()):
                if try_rule(item.replace, raw):
                    counts[item.name] += 1
                    break
        if counts.total() == before:
            return


def try_rule(replace: Replace, raw: ir.Node) -> bool:
    g = Builder()
    g.label = _label(raw)
    try:
        replacement = replace(g, Node(g, raw))
    except Decline:
        replacement = None
    if replacement is None:
        for unused in g.nodes:
            nodes.detach(unused)
        return False
    assert raw.graph is not None
    raw.graph.insert_before(raw, g.nodes)
    for old, new in zip(raw.outputs, replacement if isinstance(replacement, list) else [replacement], strict=True):
        if new.value.producer() in g.nodes and old.shape is not None:
            new.value.type = old.type
            sizes.inherit(new.value, old)
            new.hint([size if isinstance(size, int) else None for size in old.shape])
        old.replace_all_uses_with(new.value)
    _remove_dead([raw, *g.nodes])
    return True


def _label(raw: ir.Node) -> str:
    return (raw.name or "").rpartition("/")[0]


def _live_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    return (raw for raw in list(graph.all_nodes()) if raw.graph is not None)


def _remove_dead(candidates: list[ir.Node]) -> None:
    """At once rather than at the end, so that the next rule sees who really uses each value."""
    while candidates:
        raw = candidates.pop()
        if (
            raw.graph is None
            or graphs.subgraphs(raw)
            or any(out.uses() or out.is_graph_output() for out in raw.outputs)
        ):
            continue
        candidates += raw.predecessors()
        nodes.detach(raw)
        raw.graph.remove(raw)
