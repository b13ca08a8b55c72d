"""Pooling of feature maps over regions of interest."""

from __future__ import annotations

import numpy as np

from converters.builder import Builder, Var
from converters.lowerings import ragged
from converters.lowerings.quantization import round_half_away
from converters.lowerings.registry import lowering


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
    pooled = g.RoiAlign(
        x,
        boxes,
        _image_of_boxes(g, boxes, boxes_num),
        output_height=pooled_height,
        output_width=pooled_width,
        spatial_scale=float(spatial_scale),
        sampling_ratio=max(sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )
    if not aligned or sampling_ratio > 0:
        return pooled
    # A flat box gets no samples. Paddle's mean of them is NaN, ONNX Runtime's is 0.
    corners = boxes * spatial_scale - 0.5
    bins = (corners[:, 2:] - corners[:, :2]) / [pooled_width, pooled_height]
    flat = ragged.true_positions(g, g.ReduceMin(bins, [1], keepdims=0) <= 0)
    return g.ScatterND(pooled, flat[:, None], g.full([flat.size(0), pooled.sizes(1)], np.nan, x.dtype))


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
    """Each bin averages a channel of its own. Four corners of a summed-area table give any bin's sum."""
    table = g.CumSum(g.CumSum(g.Pad(x.astype(np.float64), [0, 0, 1, 1, 0, 0, 0, 0]), np.int64(2)), np.int64(3))
    corners = (round_half_away(g, boxes) + [0, 0, 1, 1]) * spatial_scale  # noqa: RUF005
    top, bottom = (edge[:, None, :, None] for edge in _bins(g, corners[:, 1::2], pooled_height, x.size(2)))
    left, right = (edge[:, None, None, :] for edge in _bins(g, corners[:, 0::2], pooled_width, x.size(3)))
    channels = np.arange(output_channels * pooled_height * pooled_width).reshape(-1, pooled_height, pooled_width)
    plane = _image_of_boxes(g, boxes, boxes_num)[:, None, None, None] * channels.size + channels
    flat, stride = g.Reshape(table, [-1]), x.size(3) + 1

    def row_sum(row: Var) -> Var:
        start = (plane * (x.size(2) + 1) + row) * stride
        return g.Gather(flat, start + right) - g.Gather(flat, start + left)

    area = ((bottom - top) * (right - left)).astype(np.float64)
    return g.Where(area > 0, (row_sum(bottom) - row_sum(top)) / area, 0)


def _bins(g: Builder, spans: Var, count: int, size: Var) -> list[Var]:
    """Where each of `count` bins starts and stops along one axis."""
    start = spans[:, :1]
    edges = g.Max(spans[:, 1:] - start, 0.1) / count * np.arange(count + 1) + start
    rounded = (g.Floor(edges[:, :-1]), g.Ceil(edges[:, 1:]))
    return [g.Clip(edge, 0, size.astype(edge.dtype)).astype(np.int64) for edge in rounded]


def _image_of_boxes(g: Builder, boxes: Var, boxes_num: Var | None) -> Var:
    return ragged.image_of_rows(g, ragged.required_counts(boxes_num), boxes.size(0))
