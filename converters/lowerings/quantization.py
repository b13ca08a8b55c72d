"""Simulated quantisation. Paddle keeps the levels in floats, and so do we.

The arithmetic follows Paddle's order, because one unit in the last place can move a value to the next level. Every
step folds when its operands are constant, so quantised weights become plain constants.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.lowerings.windows import along
from converters.paddle_model.program import Op

_FLOAT8_LIMITS = (448, 57344)
_TRAINING = "it was exported in training mode, where every run updates its scale"


def round_half_away(g: Builder, x: Var) -> Var:
    """C's round. Adding 0.5 itself would carry the float just below 0.5 up to 1."""
    sign = g.Sign(x) if x.const is None else g.const(np.sign(x.const))
    return g.Floor(g.Abs(x) + np.nextafter(x.dtype.type(0.5), x.dtype.type(0))) * sign


@lowering("quantize_linear")
def quantize_linear(
    g: Builder,
    x: Var,
    scale: Var,
    *_: Any,
    quant_axis: int,
    bit_length: int,
    round_type: int,
    is_test: bool,
    only_observer: bool = False,
    qmax: int | None = None,
) -> Var:
    """Paddle ignores the zero point and `qmin`."""
    if only_observer:
        return x
    if not is_test and quant_axis < 0:
        raise Decline(_TRAINING)
    scale = scale if is_test else _abs_max(g, x, quant_axis)
    return _levels(g, x, _spread(scale, x, quant_axis), qmax or _top_level(bit_length), round_type)


@lowering("dequantize_linear")
def dequantize_linear(
    g: Builder,
    x: Var,
    scale: Var,
    *_: Any,
    quant_axis: int,
    bit_length: int,
    only_observer: bool = False,
    qmax: int | None = None,
) -> Var:
    if only_observer:
        return x
    return x.astype(scale.dtype) * _spread(scale, x, quant_axis) / (qmax or _top_level(bit_length))


@lowering(
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
def quantize_by_own_scale(
    g: Builder, x: Var, *, op: Op, bit_length: int, round_type: int = 1, quant_axis: int = -1, is_test: bool = False
) -> tuple[Var, Var]:
    if is_test and op.name == "fake_channel_wise_quantize_abs_max":
        raise Decline("with is_test, Paddle reads the scales from the operator's own unset output")
    scale = _abs_max(g, x, quant_axis)
    return _simulated(g, x, _spread(scale, x, quant_axis), op, bit_length, round_type), scale


@lowering(
    "fake_quantize_range_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
)
def quantize_by_saved_scale(
    g: Builder, x: Var, scale: Var, *_: Any, op: Op, bit_length: int, is_test: bool, round_type: int = 1
) -> tuple[Var, Var]:
    if not is_test:
        raise Decline(_TRAINING)
    return _simulated(g, x, _spread(scale, x, -1), op, bit_length, round_type), scale


@lowering("moving_average_abs_max_scale")
def observe_scale(g: Builder, x: Var, *_: Any) -> Var:
    return x


@lowering("fake_dequantize_max_abs")
def fake_dequantize_max_abs(g: Builder, x: Var, scale: Var, *, max_range: float) -> Var:
    return x * _spread(scale, x, -1) / max_range


@lowering("dequantize_abs_max")
def dequantize_abs_max(g: Builder, x: Var, scale: Var, *, max_range: float) -> Var:
    return fake_dequantize_max_abs(g, x.astype(scale.dtype), scale, max_range=max_range)


@lowering("fake_channel_wise_dequantize_max_abs")
def fake_channel_wise_dequantize_max_abs(
    g: Builder, x: Var, scales: list[Var], *, quant_bits: list[int], quant_axis: int, x_num_col_dims: int = 1
) -> Var:
    """With two scales, `x` is the product of quantised weights (per channel) and a quantised input."""
    if len(scales) == 1:
        return x * _spread(scales[0], x, quant_axis) / _top_level(quant_bits[0])
    per_channel = along(scales[0], x_num_col_dims, x.rank)
    return x * per_channel * _spread(scales[1], x, -1) / (_top_level(quant_bits[0]) * _top_level(quant_bits[1]))


def _simulated(g: Builder, x: Var, scale: Var, op: Op, bit_length: int, round_type: int) -> Var:
    levels = _levels(g, x, scale, _top_level(bit_length), round_type)
    return levels * scale / _top_level(bit_length) if "dequantize" in op.name else levels


def _levels(g: Builder, x: Var, scale: Var, top: int, round_type: int) -> Var:
    """Type 0 rounds ties to even and then clips; type 1 clips and then rounds ties away from zero."""
    if top in _FLOAT8_LIMITS:
        raise Decline("it quantises to float8")
    factor = top * (1 / g.Where(scale <= 1e-30, scale + 1e-6, scale))
    if round_type == 0:
        return _clipped(g, g.Round(x * factor), g.const(-top - 1, x.dtype), g.const(top, x.dtype))
    return round_half_away(g, _clipped(g, x, -scale, scale) * factor)


def _clipped(g: Builder, x: Var, low: Var, high: Var) -> Var:
    return g.Clip(x, low, high) if x.const is None and low.rank == 0 else g.Min(g.Max(x, low), high)


def _top_level(bit_length: int) -> int:
    return 2 ** (bit_length - 1) - 1


def _abs_max(g: Builder, x: Var, axis: int) -> Var:
    """One value per position on `axis`, or a single one if it is negative."""
    others = [k for k in range(x.rank) if k != axis]
    if x.const is not None:
        return g.const(np.abs(x.const).max(tuple(others), initial=0).reshape(-1))
    return g.ReduceMax(g.Abs(x), others, keepdims=0, noop_with_empty_axes=1).reshape(-1)


def _spread(scale: Var, x: Var, axis: int) -> Var:
    """`scale` shaped to broadcast over `x`. For a whole tensor, Paddle reads only the first value."""
    if axis > 1:
        raise Decline("Paddle's CPU kernels quantise only along axis 0 or 1")
    return scale.reshape(-1)[0] if axis < 0 else along(scale, axis, x.rank)
