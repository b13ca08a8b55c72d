"""Pooling of feature maps over regions of interest."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings import ragged
from converters.lowerings.quantization import round_half_away
from converters.lowerings.registry import lowering

# RoiAlign rounds its positions in another order than Paddle. Up to this size, that stays within the tolerance.
_SMALL_MAP = 512


@lowering("roi_align")
def roi_align(
    g: Builder,
    x: Var,
    boxes: Var,
    boxes_num: Var | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Var:
    image, bins = _image_of_boxes(g, boxes, boxes_num), [pooled_width, pooled_height]
    corners = boxes * spatial_scale - (0.5 if aligned else 0)
    sides = corners[:, 2:] - corners[:, :2]
    bin_sides = (sides if aligned else g.Max(sides, 1)) / bins
    samples = g.Ceil(bin_sides) if sampling_ratio <= 0 else g.full(sides.sizes(), sampling_ratio, x.dtype)
    image = failing_if(g, samples < 0, image, "a box is inverted")

    def by_kernel() -> list[Var]:
        pooled = g.RoiAlign(
            x,
            boxes,
            image,
            output_height=pooled_height,
            output_width=pooled_width,
            spatial_scale=float(spatial_scale),
            sampling_ratio=max(sampling_ratio, 0),
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )
        if not aligned or sampling_ratio > 0:
            return [pooled]
        # A flat box gets no samples. Paddle's mean of them is NaN, ONNX Runtime's is 0.
        flat = ragged.true_positions(g, g.ReduceMin(samples, [1], keepdims=0) <= 0)
        return [g.ScatterND(pooled, flat[:, None], g.full([flat.size(0), pooled.sizes(1)], np.nan, x.dtype))]

    def box_by_box() -> list[Var]:
        pixels = x.transpose(0, 2, 3, 1).reshape(x.size(0) * x.size(2) * x.size(3), x.size(1))

        def pool(i: Var) -> list[Var]:
            (columns, across), (rows, down) = (
                _sample_points(g, corners[i, k], bin_sides[i, k], bins[k], samples[i, k], x.size(3 - k)) for k in (0, 1)
            )
            seen = g.Gather(pixels, (image[i] * x.size(2) + rows[:, :, None, None]) * x.size(3) + columns)
            total = g.ReduceSum(seen * (down[:, :, None, None] * across)[..., None], [1, 3], keepdims=0)
            return [total.transpose(2, 0, 1) / (samples[i, 0] * samples[i, 1])]

        return [g.loop(pool, [], count=image.size(0))[0].reshape(boxes.size(0), x.size(1), bins[::-1])]

    is_accurate = g.const(True) if x.dtype == np.float64 else (x.size(2) <= _SMALL_MAP) & (x.size(3) <= _SMALL_MAP)
    if not aligned and x.dtype != np.float64:
        is_accurate = is_accurate & ~_samples_an_edge(g, x, corners[:, :2], bin_sides / samples, bin_sides * bins)
    (pooled,) = g.cond(is_accurate, by_kernel, box_by_box)
    return pooled


def _samples_an_edge(g: Builder, x: Var, starts: Var, steps: Var, sides: Var) -> Var:
    """Whether rounding decides if a sample is past the map's far edge, and so counts as 0.

    Without alignment that does happen: thin boxes at the image's edge start at a whole pixel, and grow to one cell.
    """
    room = g.ints(x.size(3), x.size(2)).astype(starts.dtype) - starts
    position = room / steps - 0.5
    return ragged.any_true(g, (room < sides) & (g.Abs(position - g.Round(position)) * steps < 1e-5))


def _sample_points(g: Builder, start: Var, bin_side: Var, bins: int, samples: Var, size: Var) -> tuple[Var, Var]:
    """[bin, 2 * sample]: the pixels that each bin reads along one axis, and their weights."""
    within = (g.arange(samples).astype(start.dtype) + 0.5) / samples
    points, end = start + bin_side * (within + np.arange(bins)[:, None]), size.astype(start.dtype)
    is_inside = ((points >= -1) & (points <= end)).astype(start.dtype)
    points = g.Clip(points, 0, end - 1)
    below = g.Floor(points)
    pixels = g.Concat(below, g.Min(below + 1, end - 1), axis=1).astype(np.int64)
    return pixels, g.Concat((1 - (points - below)) * is_inside, (points - below) * is_inside, axis=1)


@lowering("roi_pool")
def roi_pool(
    g: Builder,
    x: Var,
    boxes: Var,
    boxes_num: Var | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> Var:
    rois = g.Concat(_image_of_boxes(g, boxes, boxes_num).astype(boxes.dtype)[:, None], boxes, axis=1)
    return g.MaxRoiPool(x, rois, pooled_shape=[pooled_height, pooled_width], spatial_scale=float(spatial_scale))


@lowering("psroi_pool")
def psroi_pool(
    g: Builder,
    x: Var,
    boxes: Var,
    boxes_num: Var | None,
    *,
    pooled_height: int,
    pooled_width: int,
    output_channels: int,
    spatial_scale: float,
) -> Var:
    """Each bin averages a channel of its own."""
    image = _image_of_boxes(g, boxes, boxes_num)
    corners = (round_half_away(g, boxes) + [0, 0, 1, 1]) * spatial_scale  # noqa: RUF005
    top, bottom = _bins(g, corners[:, 1::2], pooled_height, x.size(2))
    left, right = _bins(g, corners[:, 0::2], pooled_width, x.size(3))
    planes = x.reshape(x.size(0), output_channels, pooled_height, pooled_width, x.sizes(2))

    def pool(i: Var) -> list[Var]:
        rows, columns = g.Range(top[i, 0], bottom[i, -1], 1), g.Range(left[i, 0], right[i, -1], 1)
        crop = planes[image[i] : image[i] + 1, ..., top[i, 0] : bottom[i, -1], left[i, 0] : right[i, -1]]
        down = (rows >= top[i][:, None]) & (rows < bottom[i][:, None])
        across = (columns >= left[i][:, None]) & (columns < right[i][:, None])
        return [g.ReduceSum(g.Where(down[:, None, :, None] & across[:, None], crop, 0), [0, 4, 5], keepdims=0)]

    (totals,) = g.loop(pool, [], count=image.size(0))
    area = (bottom - top)[:, None, :, None] * (right - left)[:, None, None]
    return totals.reshape(boxes.size(0), planes.sizes(1, 4)) / g.Max(area, 1).astype(x.dtype)


def _bins(g: Builder, spans: Var, count: int, size: Var) -> list[Var]:
    """Where each of `count` bins starts and stops along one axis."""
    start = spans[:, :1]
    edges = g.Max(spans[:, 1:] - start, 0.1) / count * np.arange(count + 1) + start
    rounded = (g.Floor(edges[:, :-1]), g.Ceil(edges[:, 1:]))
    return [g.Clip(edge, 0, size.astype(edge.dtype)).astype(np.int64) for edge in rounded]


def _image_of_boxes(g: Builder, boxes: Var, boxes_num: Var | None) -> Var:
    return ragged.image_of_rows(g, ragged.required_counts(boxes_num), boxes.size(0))
