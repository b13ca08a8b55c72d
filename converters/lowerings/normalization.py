"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.lowerings.windows import along, channels_first, in_layout, is_channels_last


@lowering("batch_norm", "sync_batch_norm")
def batch_norm(
    g: Builder,
    x: Var,
    mean: Var,
    variance: Var,
    scale: Var | None,
    bias: Var | None,
    *,
    epsilon: float,
    data_format: str,
    is_test: bool,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Var:
    axis = x.rank - 1 if is_channels_last(data_format) else min(1, x.rank - 1)
    if not use_global_stats and (trainable_statistics or not is_test):
        others = [other for other in range(x.rank) if other != axis]
        return _per_channel(_standardized(g, x, others, epsilon), scale, bias, axis)
    scale, bias = _or_filled(g, scale, 1, mean.sizes(), x), _or_filled(g, bias, 0, mean.sizes(), x)
    mean, variance = mean.astype(x.dtype), variance.astype(x.dtype)
    if axis == 1:
        return g.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon)
    factor = scale / g.Sqrt(variance + epsilon)
    return x * factor + (bias - mean * factor)


@lowering("layer_norm")
def layer_norm(g: Builder, x: Var, scale: Var | None, bias: Var | None, *, epsilon: float, begin_norm_axis: int) -> Var:
    axis = begin_norm_axis % x.rank
    scale = _shaped_like_tail(_or_filled(g, scale, 1, x.sizes(axis), x), x, axis)
    bias = None if bias is None else _shaped_like_tail(bias, x, axis)
    return g.LayerNormalization(x, scale, bias, axis=axis - x.rank, epsilon=epsilon)


@lowering("instance_norm")
def instance_norm(g: Builder, x: Var, scale: Var | None, bias: Var | None, *, epsilon: float) -> Var:
    if x.rank == 2:
        return instance_norm(g, x.unsqueeze(2), scale, bias, epsilon=epsilon).squeeze(2)
    if x.dtype == np.float64:
        return _per_channel(_standardized(g, x, range(2, x.rank), epsilon), scale, bias, 1)
    scale, bias = _or_filled(g, scale, 1, x.sizes(1, 2), x), _or_filled(g, bias, 0, x.sizes(1, 2), x)
    return g.InstanceNormalization(x, scale, bias, epsilon=epsilon)


@lowering("group_norm")
def group_norm(
    g: Builder, x: Var, scale: Var | None, bias: Var | None, *, epsilon: float, groups: int, data_format: str
) -> Var:
    x = channels_first(x, data_format)
    grouped = x.reshape(x.size(0), groups, x.size(1) / groups, x.sizes(2))
    y = instance_norm(g, grouped, None, None, epsilon=epsilon).reshape(x.sizes()).hint(x.shape)
    return in_layout(_per_channel(y, scale, bias, 1), data_format)


@lowering("rms_norm")
def rms_norm(g: Builder, x: Var, scale: Var | None, *, normalized_shape: list[int], epsilon: float) -> Var:
    axis = x.rank - max(len(normalized_shape), 1)
    wide = x if x.dtype == np.float64 else x.astype(np.float32)
    y = (wide / g.Sqrt(g.ReduceMean(wide * wide, list(range(axis, x.rank))) + epsilon)).astype(x.dtype)
    return y if scale is None else y * _shaped_like_tail(scale, x, axis)


@lowering("fused_rms_norm_quant")
def fused_rms_norm(
    g: Builder,
    x: Var,
    bias: Var | None,
    residual: Var | None,
    scale: Var,
    shift: Var | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
    quant_scale: float,
) -> tuple[Var, Var]:
    if quant_scale > 0:
        raise Decline("it quantises its result")
    if residual is not None:
        x = x + residual if bias is None else x + residual + bias
    y = rms_norm(g, x, scale, normalized_shape=[-1] * len(x.shape[begin_norm_axis:]), epsilon=epsilon)
    return y if shift is None else y + _shaped_like_tail(shift, x, begin_norm_axis), x


@lowering("lrn")
def lrn(g: Builder, x: Var, *, n: int, k: float, alpha: float, beta: float, data_format: str) -> Var:
    """ONNX averages the squares that Paddle sums."""
    return in_layout(g.LRN(channels_first(x, data_format), size=n, bias=k, alpha=alpha * n, beta=beta), data_format)


@lowering("affine_channel")
def affine_channel(g: Builder, x: Var, scale: Var, bias: Var, *, data_layout: str) -> Var:
    """Paddle reads every other layout, the default "AnyLayout" included, as channels last."""
    return _per_channel(x, scale, bias, 1 if data_layout == "NCHW" else -1)


@lowering("norm")
def l2_normalize(g: Builder, x: Var, *, axis: int, epsilon: float) -> Var:
    return x / g.Sqrt(g.ReduceSum(x * x, [axis]) + epsilon)


@lowering("spectral_norm")
def spectral_norm(g: Builder, weight: Var, u: Var, v: Var, *, dim: int, power_iters: int, eps: float) -> Var:
    def unit(vector: Var) -> Var:
        return vector / (g.Sqrt(g.ReduceSum(vector * vector)) + eps)

    matrix = weight.moveaxis(dim, 0).reshape(weight.size(dim), -1)
    u, v = u.reshape(-1), v.reshape(-1)
    for _ in range(power_iters):
        v = unit(u @ matrix)
        u = unit(matrix @ v)
    return weight / g.ReduceSum(u * (matrix @ v))


def _standardized(g: Builder, x: Var, axes: Iterable[int], epsilon: float) -> Var:
    axes = list(axes)
    centred = x - g.ReduceMean(x, axes)
    return centred / g.Sqrt(g.ReduceMean(centred * centred, axes) + epsilon)


def _per_channel(x: Var, scale: Var | None, bias: Var | None, axis: int) -> Var:
    if scale is not None:
        x = x * along(scale.astype(x.dtype), axis, x.rank)
    return x if bias is None else x + along(bias.astype(x.dtype), axis, x.rank)


def _or_filled(g: Builder, parameter: Var | None, value: float, sizes: Var, x: Var) -> Var:
    if parameter is not None:
        return parameter.astype(x.dtype)
    return g.full(sizes, value, x.dtype) if sizes.const is None else g.const(np.full(sizes.const, value, x.dtype))


def _shaped_like_tail(parameter: Var, x: Var, axis: int) -> Var:
    """Paddle stores parameters flat."""
    parameter = parameter.astype(x.dtype)
    return parameter if parameter.rank == len(x.shape[axis:]) else parameter.reshape(x.sizes(axis))
