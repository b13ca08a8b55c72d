"""Keeps one copy of equal weights. Layers that shared a weight each get their own when a rewrite rearranges it."""

from __future__ import annotations

import collections

import numpy as np
import onnx_ir as ir

from converters.nodes import constant_of

_MIN_SIZE = 1024
_SAMPLES = 256


def share_equal_weights(graph: ir.Graph) -> int:
    """Returns the copies dropped."""
    kept: dict[object, list[tuple[ir.Value, np.ndarray]]] = collections.defaultdict(list)
    count = 0
    for value in dict.fromkeys(value for raw in graph.all_nodes() for value in raw.inputs if value is not None):
        array = constant_of(value)
        if array is None or array.dtype != np.float32 or array.size < _MIN_SIZE:
            continue
        bits = array.view(np.uint32)  # As numbers, 0 would equal -0.
        alike = kept[bits.shape, bits.flat[:: bits.size // _SAMPLES].tobytes()]
        first = next((other for other, other_bits in alike if np.array_equal(bits, other_bits)), None)
        if first is None:
            alike.append((value, bits))
        else:
            value.replace_all_uses_with(first)
            count += 1
    return count
