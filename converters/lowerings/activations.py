"""Activations, softmax and dropout. ONNX Runtime has few float64 activation kernels, so that type gets formulas."""

from __future__ import annotations

import math

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.lowerings.special import erf
from converters.lowerings.unary import clipped_logits, floating
from converters.lowerings.windows import along
from converters.paddle_model.program import Op

_SOFTPLUS_IS_LINEAR = 20.0  # Beyond this, softplus(x) equals x in float32.


@lowering("sigmoid")
def sigmoid(g: Builder, x: Var) -> Var:
    """ONNX Runtime's Sigmoid has an absolute error near 1e-7, which leaves small results no correct digit."""
    return g.Reciprocal(g.Exp(-floating(x)) + 1)


@lowering("silu", "swish")
def silu(g: Builder, x: Var) -> Var:
    return x * sigmoid(g, x).astype(x.dtype)


@lowering("relu")
def relu(g: Builder, x: Var) -> Var:
    """Paddle's turns NaN into 0."""
    return g.Where(x > 0, x, 0) if _is_double(x) else g.ThresholdedRelu(x, alpha=0.0)


@lowering("relu6")
def relu6(g: Builder, x: Var) -> Var:
    return g.Clip(x, 0, 6)


@lowering("hardtanh")
def hardtanh(g: Builder, x: Var, *, t_min: float, t_max: float) -> Var:
    return g.Clip(x, t_min, t_max)


@lowering("hardsigmoid")
def hardsigmoid(g: Builder, x: Var, *, slope: float, offset: float) -> Var:
    return g.Clip(x * slope + offset, 0, 1) if _is_double(x) else g.HardSigmoid(x, alpha=slope, beta=offset)


@lowering("hardswish")
def hardswish(g: Builder, x: Var) -> Var:
    return g.Clip(x + 3, 0, 6) * x / 6 if _is_double(x) else g.HardSwish(x)


@lowering("swiglu")
def swiglu(g: Builder, x: Var, y: Var | None) -> Var:
    gate, value = g.Split(x, axis=-1, num_outputs=2, outputs=2) if y is None else (x, y)
    return silu(g, gate) * value


@lowering("gelu")
def gelu(g: Builder, x: Var, *, approximate: bool) -> Var:
    if not _is_double(x):
        return g.Gelu(x, approximate="tanh" if approximate else "none")
    if approximate:
        return x * 0.5 * (g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(g, x * math.sqrt(0.5)) + 1)


@lowering("prelu")
def prelu(g: Builder, x: Var, alpha: Var, *, mode: str, data_format: str) -> Var:
    if mode == "channel":
        alpha = along(alpha, 1 if data_format == "NCHW" else -1, x.rank)
    else:
        alpha = alpha.reshape(x.sizes(1) if mode == "element" else [])
    alpha = alpha.astype(x.dtype)
    return g.Where(x > 0, x, x * alpha) if _is_double(x) else g.PRelu(x, alpha)


@lowering("leaky_relu")
def leaky_relu(g: Builder, x: Var, *, negative_slope: float) -> Var:
    return g.Where(x > 0, x, x * negative_slope) if _is_double(x) else g.LeakyRelu(x, alpha=float(negative_slope))


@lowering("rrelu")
def rrelu(g: Builder, x: Var, *, lower: float, upper: float, is_test: bool) -> Var:
    if not is_test:
        raise Decline("it is in training mode; call eval() before exporting")
    return leaky_relu(g, x, negative_slope=(lower + upper) / 2)


@lowering("elu")
def elu(g: Builder, x: Var, *, alpha: float) -> Var:
    return g.Where(x < 0, (g.Exp(x) - 1) * alpha, x) if _is_double(x) else g.Elu(x, alpha=alpha)


@lowering("selu")
def selu(g: Builder, x: Var, *, scale: float, alpha: float) -> Var:
    return elu(g, x, alpha=alpha) * scale if _is_double(x) else g.Selu(x, alpha=alpha, gamma=scale)


@lowering("celu")
def celu(g: Builder, x: Var, *, alpha: float) -> Var:
    if _is_double(x) or alpha < 0:
        return g.Where(x < 0, (g.Exp(x / alpha) - 1) * alpha, x)
    return g.Celu(x, alpha=alpha)


@lowering("softplus")
def softplus(g: Builder, x: Var, *, beta: float = 1.0, threshold: float = _SOFTPLUS_IS_LINEAR) -> Var:
    scaled = x if beta == 1 else x * beta
    y = g.Relu(scaled) + g.Log(g.Exp(-g.Abs(scaled)) + 1) if _is_double(x) else g.Softplus(scaled)
    y = y if beta == 1 else y / beta
    return y if threshold >= _SOFTPLUS_IS_LINEAR else g.Where(scaled > threshold, x, y)


@lowering("softsign")
def softsign(g: Builder, x: Var) -> Var:
    return x / (g.Abs(x) + 1) if _is_double(x) else g.Softsign(x)


@lowering("mish")
def mish(g: Builder, x: Var, *, op: Op) -> Var:
    return x * g.Tanh(softplus(g, x, threshold=op.attrs["lambda"]))


@lowering("logsigmoid")
def logsigmoid(g: Builder, x: Var) -> Var:
    """At -inf, Paddle's formula subtracts two infinities."""
    return g.Where(x > -math.inf, -softplus(g, -x), math.nan)


@lowering("stanh")
def stanh(g: Builder, x: Var, *, scale_a: float, scale_b: float) -> Var:
    return g.Tanh(x * scale_a) * scale_b


@lowering("hardshrink")
def hardshrink(g: Builder, x: Var, *, threshold: float) -> Var:
    return x * (g.Abs(x) >= threshold).astype(x.dtype)


@lowering("softshrink")
def softshrink(g: Builder, x: Var, *, threshold: float) -> Var:
    """Paddle multiplies by masks, here and in `thresholded_relu`, so an infinity times 0 gives NaN."""
    return (x - threshold) * (x > threshold).astype(x.dtype) + (x + threshold) * (x < -threshold).astype(x.dtype)


@lowering("tanh_shrink")
def tanh_shrink(g: Builder, x: Var) -> Var:
    return x - g.Tanh(x)


@lowering("thresholded_relu")
def thresholded_relu(g: Builder, x: Var, *, threshold: float, value: float = 0.0) -> Var:
    return x * (x > threshold).astype(x.dtype) + (x <= threshold).astype(x.dtype) * value


@lowering("maxout")
def maxout(g: Builder, x: Var, *, groups: int, axis: int) -> Var:
    axis %= x.rank
    grouped = x.reshape(x.sizes(0, axis), x.size(axis) / groups, groups, x.sizes(axis + 1))
    return g.Max(g.ReduceMax(grouped, [axis + 1], keepdims=0), np.finfo(np.float32).min)  # Paddle starts from there.


@lowering("softmax")
def softmax(g: Builder, x: Var, *, axis: int) -> Var:
    return g.Softmax(x, axis=axis) if x.rank else g.const(1, x.dtype)


@lowering("log_softmax")
def log_softmax(g: Builder, x: Var, *, axis: int) -> Var:
    if x.rank == 0:
        return g.const(0, x.dtype)
    logits = clipped_logits(g, x, axis)
    if _is_double(x):  # That kernel turns NaN into a number.
        return logits - g.Log(g.ReduceSum(g.Exp(logits), [axis]))
    return g.LogSoftmax(logits, axis=axis)


@lowering("gumbel_softmax")
def gumbel_softmax(g: Builder, x: Var, *, temperature: float, hard: bool, axis: int) -> Var:
    if x.rank == 0:
        return g.const(1, x.dtype)
    logits = (x - g.Log(-g.Log(g.RandomUniformLike(x, low=1e-5)))) / temperature
    return g.Hardmax(logits.astype(np.float32), axis=axis) if hard else g.Softmax(logits, axis=axis)


@lowering("dropout")
def dropout(g: Builder, x: Var, seed: Var | None, p: Var | None = None, *, is_test: bool, mode: str, op: Op) -> Var:
    rate = g.const(op.attrs["p"]) if p is None else p.scalar()
    if rate.const == 0 or (is_test and mode == "upscale_in_train"):
        return x
    if not is_test:
        raise Decline("it is in training mode; call eval() before exporting")
    return x * (1 - rate.astype(np.float32)).astype(x.dtype)


def _is_double(x: Var) -> bool:
    return x.dtype == np.float64
