"""Losses, which some inference models return as scores."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.activations import log_softmax, softplus
from converters.lowerings.registry import lowering
from converters.lowerings.unary import log

_LOG_OF_ZERO = -1e20  # What Paddle's cross entropy takes it to be.
_BCE_LOG_FLOOR = -100.0


@lowering("cross_entropy_with_softmax")
def cross_entropy(
    g: Builder, x: Var, label: Var, *, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> tuple[Var, Var]:
    logs = log_softmax(g, x, axis=axis) if use_softmax else g.Clip(log(g, x), _LOG_OF_ZERO, -_LOG_OF_ZERO)
    probabilities = g.Exp(logs) if use_softmax else x
    if soft_label:
        return probabilities, -g.ReduceSum(label * logs, [axis])
    label = label.astype(np.int64)
    if label.rank < x.rank:
        label = label.unsqueeze(axis)
    is_ignored = g.Equal(label, ignore_index)
    return probabilities, g.Where(is_ignored, 0, -g.GatherElements(logs, g.Where(is_ignored, 0, label), axis=axis))


@lowering("nll_loss")
def nll_loss(
    g: Builder, x: Var, label: Var, weight: Var | None, *, ignore_index: int, reduction: str
) -> tuple[Var, Var]:
    is_ignored = g.Equal(label, ignore_index)
    classes = g.Where(is_ignored, 0, label)
    weights = (~is_ignored).astype(x.dtype)
    if weight is not None:
        weights = weights * g.Gather(weight, classes)
    losses = g.Where(is_ignored, 0, -g.GatherElements(x, classes.unsqueeze(1), axis=1).squeeze(1) * weights)
    total = g.ReduceSum(weights, keepdims=0)
    if reduction == "mean":
        return _reduced(g, losses, "sum") / g.Where(g.Equal(total, 0), 1, total), total
    return _reduced(g, losses, reduction), total


@lowering("bce_loss")
def bce_loss(g: Builder, x: Var, label: Var) -> Var:
    return (label - 1) * g.Clip(g.Log(1 - x), _BCE_LOG_FLOOR) - label * g.Clip(log(g, x), _BCE_LOG_FLOOR)


@lowering("sigmoid_cross_entropy_with_logits")
def sigmoid_cross_entropy(
    g: Builder, x: Var, label: Var, pos_weight: Var | None = None, *, normalize: bool, ignore_index: int
) -> Var:
    missed = softplus(g, -x)
    losses = (1 - label) * x + (missed if pos_weight is None else missed * pos_weight)
    is_ignored = g.Equal(label.astype(np.int64), ignore_index)
    losses = g.Where(is_ignored, 0, losses)
    is_counted = g.Abs(label - ignore_index) > 1e-5  # Paddle truncates the label above, but not here.
    return losses / g.Max(_reduced(g, is_counted.astype(x.dtype), "sum"), 1e-5) if normalize else losses


@lowering("kldiv_loss")
def kldiv_loss(g: Builder, x: Var, label: Var, *, reduction: str, log_target: bool = False) -> Var:
    losses = g.Exp(label) * (label - x) if log_target else g.Where(label <= 0, 0, label * (g.Log(label) - x))
    if reduction == "batchmean":
        return _reduced(g, losses, "sum") / x.size(0).astype(x.dtype)
    return _reduced(g, losses, reduction)


@lowering("huber_loss")
def huber_loss(g: Builder, x: Var, label: Var, *, delta: float) -> tuple[Var, Var]:
    residual = label - x
    gap = g.Abs(residual)
    return g.Where(gap <= delta, gap * gap * 0.5, (gap - 0.5 * delta) * delta), residual


@lowering("log_loss")
def log_loss(g: Builder, x: Var, label: Var, *, epsilon: float) -> Var:
    return (label - 1) * g.Log(1 - x + epsilon) - label * g.Log(x + epsilon)


@lowering("hinge_loss")
def hinge_loss(g: Builder, x: Var, label: Var) -> Var:
    return g.Relu(1 - x * (label * 2 - 1))


@lowering("identity_loss")
def identity_loss(g: Builder, x: Var, *, reduction: int) -> Var:
    return _reduced(g, x, ("sum", "mean", "none")[reduction])


@lowering("label_smooth")
def label_smooth(g: Builder, label: Var, prior: Var | None, *, epsilon: float) -> Var:
    share = 1 / label.size(-1).astype(label.dtype) if prior is None else prior.reshape(-1)
    return label * (1 - epsilon) + share * epsilon


def _reduced(g: Builder, losses: Var, reduction: str) -> Var:
    if reduction == "none":
        return losses
    total = g.ReduceSum(losses, keepdims=0)
    return total if reduction == "sum" else total / g.Size(losses).astype(losses.dtype)
