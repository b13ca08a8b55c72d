"""Checks that ONNX Runtime leaves out, added to the finished graph."""

from __future__ import annotations

import collections
import functools
import operator

import numpy as np
import onnx_ir as ir

from converters import graphs
from converters.builder import Builder, Var
from converters.rewrites.engine import Node, try_rule


def guard_concats(graph: ir.Graph) -> None:
    """Concat ignores the sizes of an empty operand, and leaves that part of its result as it found the memory.

    Only operands that come from different inputs can be made to disagree so.
    """
    sources: dict[ir.Value, frozenset[ir.Value]] = collections.defaultdict(frozenset)
    sources.update((value, frozenset([value])) for value in graph.inputs)
    exposed = []
    for raw in graph.all_nodes():
        inner = [node for subgraph in graphs.subgraphs(raw) for node in subgraph.all_nodes()]
        read = [sources[value] for node in (raw, *inner) for value in node.inputs if value is not None]
        made = [*raw.outputs, *(value for subgraph in graphs.subgraphs(raw) for value in subgraph.inputs)]
        sources.update(dict.fromkeys(made, frozenset().union(*read)))
        if raw.op_type == "Concat" and len(set(read)) > 1:
            exposed.append(raw)
    for raw in exposed:
        try_rule(_checked, raw)


def _checked(g: Builder, node: Node) -> Var | None:
    parts, axis = [x for x in node.inputs if x is not None], node.attrs["axis"] % node.out.rank
    if not any(None in (*x.shape[:axis], *x.shape[axis + 1 :]) for x in parts):
        return None
    result = node.on()
    is_full = g.Equal(g.Size(result), functools.reduce(operator.add, map(g.Size, parts)))
    return g.Reshape(result, g.Shape(result) * is_full.astype(np.int64), allowzero=1)
