"""Functions of single numbers."""

from __future__ import annotations

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node


def keep_nan(g: Builder, node: Node) -> Var | None:
    """On CUDA its sign is 0."""
    x = node[0]
    return g.Where(g.IsNaN(x), x, node.on(x)) if x.dtype.kind == "f" else None


def give_an_axis(g: Builder, node: Node) -> Var | None:
    """CUDA's Gelu refuses a 0-D tensor."""
    return node.on(node[0].unsqueeze(0)).squeeze(0) if node[0].rank == 0 else None
