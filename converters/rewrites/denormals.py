"""Zeroes weights too small for a normal float32, which x86 multiplies a hundred times slower.

The other cure, the flush-to-zero flag, would leak into the user's own arithmetic.
"""

from __future__ import annotations

import numpy as np

from converters.builder import Builder, Var
from converters.rewrites.engine import Node, rule

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


@rule("Conv", "ConvTranspose", "MatMul", "Gemm")
def zero_denormal_weights(g: Builder, node: Node) -> Var | None:
    cleaned = [_cleaned(node.const(index)) for index in range(len(node.inputs))]
    if all(array is None for array in cleaned):
        return None
    return node.on(*(old if new is None else new for old, new in zip(node.inputs, cleaned)))


def _cleaned(weight: np.ndarray | None) -> np.ndarray | None:
    if weight is None or weight.dtype != np.float32:
        return None
    tiny = (weight < _SMALLEST_NORMAL) & (weight > -_SMALLEST_NORMAL) & (weight != 0)
    return np.where(tiny, np.float32(0), weight) if tiny.any() else None
