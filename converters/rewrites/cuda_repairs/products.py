"""Matrix products."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, size_of


def broadcast_batches(g: Builder, node: Node) -> Var | None:
    """CUDA takes any two batches of as many matrices, such as [3, 1] and [3], to be alike."""
    left, right = node[0], node[1]
    if not _may_be_mistaken(left, right):
        return None
    return node.on(_with_batch_of(g, left, right), _with_batch_of(g, right, left))


def _may_be_mistaken(left: Var, right: Var) -> bool:
    ranks = [x.rank for x in (left, right) if x.value.shape is not None]
    if min(ranks, default=3) < 3:
        return False
    if len(ranks) < 2:
        return True
    sizes = [[size_of(x, axis) if -axis <= x.rank else 1 for axis in range(-max(ranks), -2)] for x in (left, right)]
    differing = [pair for pair in zip(*sizes) if pair[0] != pair[1]]
    if len(differing) < 2:  # Then the counts of matrices differ too.
        return False
    return not any(all(size == 1 for size in side) for side in zip(*differing))  # Or only that side grows.


def _with_batch_of(g: Builder, x: Var, other: Var) -> Var:
    """For any ranks, in operators that old opsets have too. A vector stays as it is."""
    own = g.Shape(x)
    batch_end = g.Where(g.Shape(own) > 1, g.ints(-2), g.ints(0))
    batch, matrix = g.Slice(g.Shape(other), [0], batch_end), g.Slice(own, [-2], [np.iinfo(np.int64).max])
    return g.Expand(x, g.Concat(batch, matrix, axis=0))
