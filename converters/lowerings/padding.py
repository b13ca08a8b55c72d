"""Padding."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import entries
from converters.lowerings.registry import lowering
from converters.lowerings.windows import is_channels_last

_ONNX_MODES = {"reflect": "reflect", "replicate": "edge"}


@lowering("pad")
def pad(g: Builder, x: Var, value: Var, *, paddings: list[int]) -> Var:
    return g.Pad(x, paddings[0::2] + paddings[1::2], value.astype(x.dtype).scalar()) if any(paddings) else x


@lowering("pad3d")
def pad3d(g: Builder, x: Var, paddings: Var | list[Var], *, mode: str, pad_value: float, data_format: str) -> Var:
    """`paddings` holds (before, after) for the width, then the height, then the depth."""
    amounts = g.ints(entries(g, paddings, 6))
    axes = (3, 2, 1) if is_channels_last(data_format) else (4, 3, 2)
    pairs = {axis: (amounts[2 * at], amounts[2 * at + 1]) for at, axis in enumerate(axes)}
    pads = g.ints([pairs[axis][side] if axis in pairs else 0 for side in (0, 1) for axis in range(5)])
    if mode == "constant":
        return g.Pad(x, pads, g.const(pad_value, np.float64).astype(x.dtype))
    # ONNX crops before it pads, where Paddle reads from the whole input; and it cannot wrap around more than once.
    if mode in _ONNX_MODES and pads.const is not None and pads.const.min() >= 0:
        return g.Pad(x, pads, mode=_ONNX_MODES[mode])
    for axis, (before, after) in pairs.items():
        if before.const is None or after.const is None or before.const or after.const:
            size = x.size(axis)
            x = g.Gather(x, _sources(g, g.arange(size + before + after) - before, size, mode), axis=axis)
    return x


def _sources(g: Builder, positions: Var, size: Var, mode: str) -> Var:
    """Where positions outside the input take their values from."""
    if mode == "circular":
        return positions % g.Max(size, 1)
    if mode == "reflect":
        return size - 1 - g.Abs(size - 1 - g.Abs(positions))
    return g.Min(g.Max(positions, 0), size - 1)
