"""Anchors, and boxes decoded from a detector's outputs."""

from __future__ import annotations

import math

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings.activations import sigmoid
from converters.lowerings.registry import lowering


def centres_and_sizes(boxes: Var, pixel: int) -> tuple[Var, Var]:
    size = boxes[..., 2:] - boxes[..., :2]
    size = size + pixel if pixel else size
    return boxes[..., :2] + size / 2, size


def decoded(g: Builder, priors: Var, shift: Var, log_growth: Var, pixel: int) -> Var:
    """The corners of `priors` after moving and growing them, both relative to their size."""
    centre, size = centres_and_sizes(priors, pixel)
    centre, half = shift * size + centre, g.Exp(log_growth) * size / 2
    return g.Concat(centre - half, centre + half - pixel if pixel else centre + half, axis=-1)


@lowering("box_coder")
def box_coder(
    g: Builder,
    priors: Var,
    variances: Var | None,
    targets: Var,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: list[float],
) -> Var:
    pixel = int(not box_normalized)
    if code_type == "encode_center_size":
        centre, size = centres_and_sizes(priors, pixel)
        targets = targets[:, None]
        shift = ((targets[..., 2:] + targets[..., :2]) / 2 - centre) / size
        codes = g.Concat(shift, g.Log(g.Abs(centres_and_sizes(targets, pixel)[1] / size)), axis=-1)
        return codes / variances if variances is not None else codes / variance if variance else codes
    if targets.rank != 3:
        raise Decline("the boxes to decode do not have three axes")
    if variances is not None:
        targets = targets * (variances[:, None] if axis else variances)
    elif variance and targets.dtype != np.float32:
        raise Decline("Paddle misreads a list of variances when it decodes float64 boxes")
    elif variance:
        targets = targets * variance
    return decoded(g, priors[:, None] if axis else priors, targets[..., :2], targets[..., 2:], pixel)


@lowering("prior_box")
def prior_box(
    g: Builder,
    x: Var,
    image: Var,
    *,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    flip: bool,
    clip: bool,
    step_w: float,
    step_h: float,
    offset: float,
    min_max_aspect_ratios_order: bool,
) -> tuple[Var, Var]:
    sizes = []
    for k, side in enumerate(min_sizes):
        shapes = [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in _distinct(aspect_ratios, flip)]
        if max_sizes:
            shapes.insert(1 if min_max_aspect_ratios_order else len(shapes), (math.sqrt(side * max_sizes[k]),) * 2)
        sizes += shapes

    def checked(value: Var) -> Var:
        for tensor in (x, image):  # Only their sizes are read, so they cannot carry a check themselves.
            value = failing_if(g, tensor.sizes() < 1, value, "an operand is empty")
        return value

    extent = checked(_width_and_height(g, image, x.dtype))
    step = g.const([step_w, step_h], x.dtype) if step_w and step_h else extent / _width_and_height(g, x, x.dtype)
    centre, half = ((_cells(g, x) + offset) * step)[:, :, None], np.array(sizes) / 2
    boxes = g.Concat((centre - half) / extent, (centre + half) / extent, axis=-1)
    boxes = g.Min(g.Max(boxes, 0), 1) if clip else boxes
    return boxes, checked(g.full(boxes.sizes(), variances, x.dtype))


def _distinct(ratios: list[float], flip: bool) -> list[float]:
    found = [1.0]
    for ratio in ratios:
        if all(abs(ratio - other) >= 1e-6 for other in found):
            found += [ratio, 1 / ratio] if flip else [ratio]
    return found


@lowering("anchor_generator")
def anchor_generator(
    g: Builder,
    x: Var,
    *,
    anchor_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    stride: list[float],
    offset: float,
) -> tuple[Var, Var]:
    step, sizes = np.array(stride), []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(x.dtype.type(width * ratio) + 0.5)
        sizes += [size / step * (width, height) for size in anchor_sizes]
    centre, half = (_cells(g, x) * step + offset * (step - 1))[:, :, None], (np.array(sizes) - 1) / 2
    anchors = g.Concat(centre - half, centre + half, axis=-1)
    return anchors, g.full(anchors.sizes(), variances, x.dtype)


@lowering("yolo_box")
def yolo_box(
    g: Builder,
    x: Var,
    image_size: Var,
    *,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool,
    scale_x_y: float,
    iou_aware: bool,
    iou_aware_factor: float,
) -> tuple[Var, Var]:
    count, images, cells = len(anchors) // 2, x.size(0), x.size(2) * x.size(3)
    # [image, anchor, field, cell] keeps the long axis innermost until the end.
    fields = (x[:, count:] if iou_aware else x).reshape(images, count, class_num + 5, cells)
    confidence = _score(g, fields[:, :, 4:5])
    if iou_aware:
        quality = _score(g, x[:, :count].reshape(images, count, 1, cells))
        factor = np.array(iou_aware_factor, x.dtype)
        confidence = g.Pow(confidence, 1 - factor) * g.Pow(quality, factor)
    is_dropped = confidence < conf_thresh
    extent = image_size[:, ::-1].astype(x.dtype)[:, None, :, None]
    grid = _width_and_height(g, x, x.dtype)[:, None]
    corner = _cells(g, x).reshape(cells, 2).transpose(1, 0)
    centre = (corner + sigmoid(g, fields[:, :, :2]) * scale_x_y + (1 - scale_x_y) / 2) * extent / grid
    half = g.Exp(fields[:, :, 2:4]) * np.reshape(anchors, (-1, 2, 1)) * extent / (grid * (2 * downsample_ratio))
    low, high = centre - half, centre + half
    if clip_bbox:
        low, high = g.Where(low > 0, low, 0), g.Where(high < extent - 1, high, extent - 1)  # Drops NaN, as Paddle.
    boxes = g.Where(is_dropped, 0, g.Concat(low, high, axis=2))
    scores = g.Where(is_dropped, 0, _score(g, fields[:, :, 5:]) * confidence)  # Even where a class's score is NaN.
    return (
        boxes.transpose(0, 1, 3, 2).reshape(images, cells * count, 4),
        scores.transpose(0, 1, 3, 2).reshape(images, cells * count, class_num),
    )


def _score(g: Builder, x: Var) -> Var:
    """A sigmoid that is rounded once near 1, as Paddle's is here. Ties at 1 decide which boxes are kept."""
    if x.dtype == np.float64:
        return sigmoid(g, x)
    tail = sigmoid(g, -g.Abs(x))
    return g.Where(x > 0, 1 - tail, tail)


def _width_and_height(g: Builder, x: Var, dtype: np.dtype) -> Var:
    return g.ints(x.size(3), x.size(2)).astype(dtype)


def _cells(g: Builder, x: Var) -> Var:
    """[row, column, 2]: the x and y of each position of a feature map."""
    columns, rows = (g.arange(x.size(axis)).astype(x.dtype)[:, None] for axis in (3, 2))
    return columns * [1, 0] + (rows * [0, 1])[:, None]
