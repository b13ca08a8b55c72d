"""Losses, order statistics, counts, random draws and quantisation."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import product, sizes_of
from converters.operand_checks.conditions import all_of, any_of, empty_axes, has_size, not_empty, not_nan, same_sizes
from converters.operand_checks.registry import Check, Checks, checks
from converters.paddle_model.program import Op

_MOST_BINS = 2**31 - 1


def _labels(label: Var, classes: Var, ignore_index: int) -> Check:
    wide = label.astype(np.int64)
    return Check(
        ((wide < 0) | (wide >= classes)) & ~label.g.Equal(wide, ignore_index), label, "a label is out of range"
    )


def _probabilities(x: Var) -> Check:
    return Check(~((x >= 0) & (x <= 1)), x, "a probability is not between 0 and 1")


@checks("cross_entropy_with_softmax")
def cross_entropy(g: Builder, x: Var, label: Var, *, soft_label: bool, ignore_index: int, axis: int) -> Checks:
    if soft_label:
        yield same_sizes(x, label)
        return
    yield _labels(label, x.size(axis), ignore_index)._replace(on=[x, label])
    wanted = [1 if at == axis % x.rank else size for at, size in enumerate(sizes_of(x))]
    if label.rank < x.rank:
        del wanted[axis]
    yield from (has_size(label, at, size) for at, size in enumerate(wanted))


@checks("nll_loss")
def nll_loss(g: Builder, x: Var, label: Var, weight: Var | None, *, ignore_index: int) -> Checks:
    yield _labels(label, x.size(1), ignore_index)
    yield from (has_size(label, at, x.size(at + (at > 0))) for at in range(label.rank))
    if weight is not None:
        yield has_size(x, 1, weight.size(0))


@checks("bce_loss", "sigmoid_cross_entropy_with_logits", "kldiv_loss", "huber_loss", "log_loss", "hinge_loss", "atan2")
def pairs(g: Builder, x: Var, *others: Var | None) -> Checks:
    yield same_sizes(x, *(other for other in others if other is not None))


@checks("bce_loss", "bernoulli")
def of_probabilities(g: Builder, x: Var, *_: Var) -> Checks:
    yield _probabilities(x)


@checks("label_smooth")
def label_smooth(g: Builder, label: Var, prior: Var | None) -> Checks:
    if prior is not None:
        yield has_size(label, -1, product(sizes_of(prior)))


@checks("multinomial")
def multinomial(g: Builder, x: Var, count: Var, *, replacement: bool) -> Checks:
    yield Check(~(x >= 0), x, "a weight is negative or NaN")
    possible = g.ReduceSum((x > 0).astype(np.int32), [-1]).astype(np.int64)
    yield Check(possible < (1 if replacement else count.astype(np.int64)), x, "too few weights are above 0")


@checks("gumbel_softmax")
def gumbel_softmax(g: Builder, x: Var, *, axis: int) -> Checks:
    yield not_empty(x, [axis] if x.rank else [])


@checks("topk")
def topk(g: Builder, x: Var, k: Var) -> Checks:
    """Paddle leaves a size of -1 in an empty result."""
    yield Check(all_of(g, [any_of(g, empty_axes(x)), k.scalar() > 0]), x, "an operand is empty")


@checks("median", "nanmedian")
def median(g: Builder, x: Var) -> Checks:
    yield not_empty(x)


@checks("searchsorted")
def searchsorted(g: Builder, sequence: Var, values: Var) -> Checks:
    yield same_sizes(values, sequence, axes=range(sequence.rank - 1))


@checks("unique")
def unique(g: Builder, x: Var, *, axis: list[int]) -> Checks:
    yield not_nan(x)
    if axis:
        yield not_empty(x)


@checks("bincount")
def bincount(g: Builder, x: Var, weights: Var | None, _: Var) -> Checks:
    yield Check((x < 0) | (x >= _MOST_BINS), x, "a value to count is negative or too large")
    if weights is not None:  # Paddle's empty result has another dtype.
        yield not_empty(x)
        yield same_sizes(x, weights)


@checks("histogram")
def histogram(g: Builder, x: Var, *_: Var | None, min: float, max: float) -> Checks:
    yield not_empty(x)  # Paddle's result would have another dtype.
    if min == max:  # The values give the range, whose width must fit their dtype.
        limit = float((np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).max) / 2
        yield Check(~(g.Abs(x.astype(np.float64)) < limit), x, "a value is not finite, or is too large")


@checks("quantize_linear", "dequantize_linear", "fake_channel_wise_dequantize_max_abs")
def scale_for_each_channel(g: Builder, x: Var, scale: Var | list[Var], *_: Var | None, op: Op) -> Checks:
    scales, axis = scale if isinstance(scale, list) else [scale], op.attrs["quant_axis"]
    if axis >= 0 and op.attrs.get("is_test", True) and not op.attrs.get("only_observer"):
        yield not_empty(x)
        yield has_size(x, op.attrs.get("x_num_col_dims", 1) if len(scales) > 1 else axis, product(sizes_of(scales[0])))


@checks(
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
def own_scale(g: Builder, x: Var) -> Checks:
    yield not_empty(x)
    yield not_nan(x)
