"""Finds the products that a model's makers quantised: both sides are whole numbers of steps, held in floats."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph import kinds
from converters.kernels.layers.rounding import Grid

_LOOK_BACK = 12
_MAX_WEIGHT = 127
_OFF_GRID = 1e-6  # Of a column's largest weight: float32's rounding, after a few scales were folded in.


@dataclass(frozen=True)
class _Values:
    """What a tensor may hold, besides NaN. With a `step`, only its multiples."""

    low: float = -math.inf
    high: float = math.inf
    step: float = 0


def grid_of(value: ir.Value, kernel: np.ndarray) -> Grid | None:
    """None unless the inputs take at most 256 levels, and each output's weights (the last axis) fit a byte."""
    found = _values(value, _LOOK_BACK)
    if not found.step or not (max(found.high, 0) - min(found.low, 0)) / found.step < 255.5:
        return None
    columns = np.abs(kernel.reshape(-1, kernel.shape[-1]).astype(np.float64))
    steps, largest = np.zeros(columns.shape[1]), columns.max(axis=0)
    for level in range(_MAX_WEIGHT, 0, -1):  # Of a column's largest weight.
        if not (unknown := (steps == 0) & (largest > 0)).any():
            break
        levels = columns[:, unknown] * (level / largest[unknown])
        steps[unknown] = largest[unknown] / level * (np.abs(levels - np.rint(levels)).max(axis=0) < _OFF_GRID * level)
    if not ((steps > 0) | (largest == 0)).all():
        return None
    return Grid(found.step, round(-min(found.low, 0) / found.step), steps.astype(np.float32))


def _values(value: ir.Value | None, depth: int) -> _Values:
    if value is not None and value.const_value is not None and value.const_value.size == 1:
        number = float(value.const_value.numpy().item())
        return _Values(number, number, abs(number)) if math.isfinite(number) else _Values()
    node = value.producer() if value is not None and depth else None
    if node is None or node.domain or not node.inputs:
        return _Values()
    if node.op_type == "Sign":
        return _Values(-1, 1, 1)
    if node.op_type not in (*kinds.RESHAPING, "Transpose", "Abs", "Round", "Floor", "Clip", "Add", "Mul", "Div"):
        return _Values()
    x, *others = (_values(operand, depth - 1) for operand in node.inputs)
    match node.op_type, others:
        case "Abs", _:
            return _Values(0, max(-x.low, x.high), x.step)
        case "Round", _:
            return _Values(np.rint(x.low), np.rint(x.high), 1)
        case "Floor", _:
            return _Values(np.floor(x.low), np.floor(x.high), 1)
        case "Clip", [low, high] if _are_fixed(low, high) and low.low <= high.low:
            is_whole = x.step == 1 and low.low % 1 == high.low % 1 == 0
            return _Values(low.low, high.low, float(is_whole))
        case "Add", [y]:
            return _Values(x.low + y.low, x.high + y.high)
        case "Mul", [y]:
            return _product(x, y)
        case "Div", [y] if _are_fixed(y) and y.low:
            return _product(x, _Values(1 / y.low, 1 / y.low, 1 / y.step))
        case "Clip" | "Div", _:
            return _Values()
    return x


def _are_fixed(*all_values: _Values) -> bool:
    return all(values.low == values.high for values in all_values)


def _product(x: _Values, y: _Values) -> _Values:
    ends = [one * other for one in (x.low, x.high) for other in (y.low, y.high)]
    return _Values(min(ends), max(ends), x.step * y.step) if all(map(math.isfinite, ends)) else _Values()
