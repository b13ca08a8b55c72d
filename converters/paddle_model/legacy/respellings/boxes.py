"""Old operators that make, decode and compare boxes."""

from __future__ import annotations

import math

import numpy as np

from converters.paddle_model.legacy.respellings.registry import respelling
from converters.paddle_model.legacy.respellings.rows import owners
from converters.paddle_model.legacy.writing import Tensor, Writer


@respelling("density_prior_box")
def density_prior_box(
    w: Writer,
    Input: Tensor,
    Image: Tensor,
    variances: list[float],
    fixed_sizes: list[float],
    fixed_ratios: list[float],
    densities: list[int],
    clip: bool = True,
    flatten_to_2d: bool = False,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
) -> dict[str, Tensor]:
    """Each size has a square of `density` by `density` centres in every cell, a whole number of pixels apart."""
    priors = np.array([
        (density, column + 0.5, row + 0.5, size * math.sqrt(ratio) / 2, size / math.sqrt(ratio) / 2)
        for size, density in zip(fixed_sizes, densities)
        for ratio in fixed_ratios
        for row, column in np.ndindex(density, density)
    ])  # fmt: skip
    density, place, half = np.split(priors, [1, 3], axis=1)
    extent, cells = (x.sizes().take([3, 2]).astype(Input.dtype) for x in (Image, Input))
    step = w.const([step_w, step_h], Input.dtype) if step_w and step_h else extent / cells
    mean_step = (step.reduce("sum", 0) / 2).apply("floor")
    within = (mean_step / density).apply("floor") * place - mean_step / 2
    centre = ((_cells(Input) + offset) * step).unsqueeze(2) + within
    boxes = w.concat([((centre - half) / extent).at_least(0), ((centre + half) / extent).at_most(1)], 3)
    boxes = (boxes.at_least(0).at_most(1) if clip else boxes).declared([*Input.shape[2:], len(priors), 4])
    boxes = boxes.reshape(-1, 4) if flatten_to_2d else boxes
    return {"Boxes": boxes, "Variances": boxes.apply("fill_any_like") + variances}


def _cells(x: Tensor) -> Tensor:
    """[row, column, 2]: the x and y of each position of a feature map."""
    columns, rows = (x.writer.arange(x.size(axis)).astype(x.dtype).unsqueeze(1) for axis in (3, 2))
    return columns * [1, 0] + (rows * [0, 1]).unsqueeze(1)


@respelling("polygon_box_transform")
def polygon_box_transform(w: Writer, Input: Tensor) -> dict[str, Tensor]:
    """EAST's offsets, on a map of a quarter of the image's size, become positions. Channels alternate x and y."""
    pairs = Input.reshape(-1, 2, 0, 0)
    return {"Output": (_cells(Input).transpose(2, 0, 1) * 4 - pairs).reshape(Input.size(0), Input.size(1), 0, 0)}


@respelling("box_clip")
def box_clip(w: Writer, Input: Tensor, ImInfo: Tensor) -> dict[str, Tensor]:
    limits = last_pixel(ImInfo).take(owners(Input))
    boxes = Input.unsqueeze(1).apply("flatten_contiguous_range", start_axis=1, stop_axis=Input.rank)
    limits = limits.take(w.arange(boxes.size(1)) % 2, axis=1)
    return {"Output": boxes.at_most(limits).at_least(0).apply("reshape2", Shape=Input.sizes()).declared(Input.shape)}


def last_pixel(info: Tensor) -> Tensor:
    """[image, 2]: the greatest x and y in each original image, from its height, width and scale after resizing."""
    return (info.take([1, 0], axis=1) / info[:, 2:3] + 0.5).apply("floor") - 1


def decoded(priors: Tensor, shift: Tensor, log_growth: Tensor) -> Tensor:
    """The corners of `priors`, in whole pixels, after moving and growing them relative to their size."""
    size = priors[..., 2:] - priors[..., :2] + 1
    centre, half = shift * size + (priors[..., :2] + size / 2), log_growth.apply("exp") * size / 2
    return priors.writer.concat([centre - half, centre + half - 1], -1)


@respelling("box_decoder_and_assign")
def box_decoder_and_assign(
    w: Writer, PriorBox: Tensor, PriorBoxVar: Tensor, TargetBox: Tensor, BoxScore: Tensor, box_clip: float = 4.135
) -> dict[str, Tensor]:
    """Decodes a box for each class, and picks that of the best class but the background."""
    priors, classes = PriorBox.unsqueeze(1), BoxScore.size(1)
    deltas = TargetBox.reshape(0, classes, 4) * PriorBoxVar.reshape(-1)[:4].declared([4])
    boxes = decoded(priors, deltas[..., :2], deltas[..., 2:].at_most(box_clip))
    # The prior takes the background's place, and wins if no score is above -1.
    scores = w.concat([w.full([BoxScore.size(0), 1], -1, BoxScore.dtype), BoxScore[:, 1:]], 1)
    best = scores.apply("arg_max", axis=1).declared([-1], "int64").astype("int32")
    choices = w.concat([priors, boxes[:, 1:]], 1).reshape(-1, 4)
    picked = choices.take(w.arange(best.size(0)) * classes + best)
    return {"DecodeBox": boxes.reshape(0, classes * 4), "OutputAssignBox": picked}


@respelling("iou_similarity")
def iou_similarity(w: Writer, X: Tensor, Y: Tensor, box_normalized: bool = True) -> Tensor:
    def area(sides: Tensor) -> Tensor:
        return sides[..., :1] * sides[..., 1:]

    x, pixel = X.unsqueeze(1), int(not box_normalized)
    shared = area((x[..., 2:].at_most(Y[..., 2:]) - x[..., :2].at_least(Y[..., :2]) + pixel).at_least(0))
    first, second = (area(boxes[..., 2:] - boxes[..., :2] + pixel) for boxes in (x, Y))
    return (shared / (first + second - shared + 1e-10)).squeeze(2)
