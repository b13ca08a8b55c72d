"""TopK, in the order that a CPU gives."""

from __future__ import annotations

import math
import sys

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node

_LONGEST_STABLE_SORT = 256
_NAN_KEY = math.nextafter(sys.float_info.max, 0)
_INFINITE_KEY = math.nextafter(_NAN_KEY, 0)


def sort_nan_last(g: Builder, node: Node) -> list[Var] | None:
    """On CUDA a NaN scrambles its row, and an infinity loses to the padding. So it sorts finite keys instead."""
    x, axis = node[0], node.attrs.get("axis", -1)
    if x.dtype.kind != "f":
        return None
    keys = g.Where(g.IsNaN(x), _NAN_KEY, g.Clip(x.astype(np.float64), -_INFINITE_KEY, _INFINITE_KEY))
    order = g.TopK(keys, node[1], outputs=2, **node.attrs)[1]
    return [g.GatherElements(x, order, axis=axis), order]


def break_ties_by_position(g: Builder, node: Node) -> list[Var] | None:
    """Of a long row, CUDA takes equal values in any order. So a second sort is by their rank, and then their place."""
    x = node[0]
    axis = node.attrs.get("axis", -1) % x.rank
    if not node.raw.outputs[1].uses() or (x.shape[axis] or np.inf) <= _LONGEST_STABLE_SORT:
        return None

    def along(rows: Var, start: int, stop: int = np.iinfo(np.int64).max) -> Var:
        return g.Slice(rows, [start], [stop], [axis])

    values, chosen = g.TopK(x, node[1], axis=axis, largest=node.attrs.get("largest", 1), outputs=2)
    padded = g.Concat(along(x, 0, 1), values, axis=axis)  # So that it has a last value, even when none is asked for.
    steps = g.Not(g.Equal(along(padded, 0, -1), values)).astype(np.int64)
    ranks, count = g.CumSum(steps, np.int64(axis)), x.size(axis)
    last_rank = g.ReduceSum(steps.astype(np.float64), [axis]).astype(np.int64)
    every_rank = last_rank + g.Not(g.Equal(x, along(padded, -1))).astype(np.int64)
    places = g.arange(count).reshape(count, *[1] * (x.rank - axis - 1))
    keys = g.ScatterElements(every_rank, chosen, ranks, axis=axis) * count + places
    order = g.TopK(keys, node[1], axis=axis, largest=0, outputs=2)[1]
    return [g.GatherElements(x, order, axis=axis), order]
