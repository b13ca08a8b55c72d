"""Zeroes weights too small for a normal float32, which x86 multiplies a hundred times slower.

The other cure, the flush-to-zero flag, would leak into the user's own arithmetic.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.kinds import CONVOLUTIONS, PRODUCTS
from converters.graph.matching import Node, rule

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


@rule(*CONVOLUTIONS, *PRODUCTS, "com.microsoft.Attention")
def zero_denormal_weights(g: Builder, node: Node) -> Var | None:
    cleaned = [_cleaned(node.const(index)) for index in range(len(node.inputs))]
    if all(array is None for array in cleaned):
        return None
    return node.on(*(old if new is None else new for old, new in zip(node.inputs, cleaned)))


def _cleaned(weight: np.ndarray | None) -> np.ndarray | None:
    if weight is None or weight.dtype != np.float32:
        return None
    # In pieces, since a mask of a whole large weight would be much of the conversion's memory.
    if not any(
        _is_denormal(piece).any()
        for piece in np.nditer(weight, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**16)
    ):
        return None
    return np.where(_is_denormal(weight), np.float32(0), weight)


def _is_denormal(values: Any) -> np.ndarray:
    return (np.abs(values) < _SMALLEST_NORMAL) & (values != 0)
