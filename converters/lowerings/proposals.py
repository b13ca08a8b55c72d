"""Region proposals of two-stage detectors, and their routing between pyramid levels."""

from __future__ import annotations

import math
from typing import Any

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings import ragged
from converters.lowerings.boxes import centres_and_sizes, decoded
from converters.lowerings.overlaps import rectangles
from converters.lowerings.registry import lowering
from converters.lowerings.suppression import Rule, suppress

_MAX_LOG_GROWTH = math.log(1000 / 16)


@lowering("generate_proposals")
def generate_proposals(
    g: Builder,
    scores: Var,
    deltas: Var,
    image_shape: Var,
    anchors: Var,
    variances: Var,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool,
) -> tuple[Var, Var, Var]:
    if nms_thresh <= 0 < pre_nms_top_n:
        raise Decline("without suppression, Paddle leaves the order of the best pre_nms_top_n boxes unspecified")
    pixel = int(pixel_offset)
    boxes, scores = _best_boxes(g, scores, deltas, anchors, variances, pre_nms_top_n, pixel, later_first=nms_thresh > 0)
    extent = g.Gather(image_shape, [1, 0], axis=1)[:, None]
    boxes = g.Max(g.Min(boxes, g.Concat(extent, extent, axis=2) - pixel), 0)
    centre, size = centres_and_sizes(boxes, pixel)
    fits = size >= max(min_size, 1.0)
    fits = fits & (centre <= extent) if pixel else fits
    alive = fits[..., 0] & fits[..., 1]
    rule = Rule(nms_thresh, eta, pixel, post_nms_top_n or -1)
    kept = suppress(g, boxes, alive, rule) if nms_thresh > 0 else list(g.NonZero(alive))
    return _at_least_one_each(g, boxes, scores, *kept)


def _best_boxes(
    g: Builder, scores: Var, deltas: Var, anchors: Var, variances: Var, limit: int, pixel: int, later_first: bool
) -> tuple[Var, Var]:
    """[image, rank, 4] and [image, rank]. Of equal scores, Paddle's suppression visits the later anchor first."""
    images, count = scores.size(0), scores.size(1) * scores.size(2) * scores.size(3)
    kept = g.ints(g.Min(count, limit) if limit > 0 else count)
    scores, order = g.TopK(scores.transpose(0, 2, 3, 1).reshape(images, count), kept, outputs=2)
    scores, order = scores.hint([None, None]), order.hint([None, None])
    if later_first:
        order = g.GatherElements(order[:, ::-1], g.TopK(scores[:, ::-1], kept, outputs=2)[1].hint([None] * 2), axis=1)
    deltas = g.GatherND(deltas.transpose(0, 2, 3, 1).reshape(images, count, 4), order[..., None], batch_dims=1)
    anchors, variances = (g.Gather(table.reshape(-1, 4), order) for table in (anchors, variances))
    deltas = deltas * variances
    boxes = decoded(g, anchors, deltas[..., :2], g.Min(deltas[..., 2:], _MAX_LOG_GROWTH), pixel)
    return boxes.hint([None, None, 4]), scores


def _at_least_one_each(g: Builder, boxes: Var, scores: Var, image: Var, position: Var) -> tuple[Var, Var, Var]:
    """An image without proposals gets one row of zeros."""
    counts = ragged.rows_per_image(g, image, boxes.size(0))
    empty = ragged.true_positions(g, g.Equal(counts, 0))
    where = g.Concat(image[:, None], position[:, None], axis=1)
    rows = g.Concat(g.GatherND(boxes, where), g.GatherND(scores, where)[:, None], axis=1)
    rows = g.Concat(rows, g.full([empty.size(0), 5], 0, rows.dtype), axis=0)
    rows = g.Gather(rows, ragged.stable_order(g, g.Concat(image, empty, axis=0)))
    return rows[:, :4], rows[:, 4:], g.Max(counts, 1)


@lowering("distribute_fpn_proposals")
def distribute_fpn_proposals(
    g: Builder,
    rois: Var,
    rois_num: Var | None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool,
) -> tuple[Any, ...]:
    counts = ragged.required_counts(rois_num)
    rois = rois[: g.ReduceSum(counts)]
    image = ragged.image_of_rows(g, counts, rois.size(0))
    ratio = g.Sqrt(rectangles(g, rois, int(pixel_offset)).area) / refer_scale + 1e-6
    # floor(log2(ratio)) by comparisons, which are exact at powers of two.
    bounds = [2.0 ** (level + 1 - refer_level) for level in range(min_level, max_level)]
    level = ragged.count_true(g, ratio[:, None] >= bounds)
    members = [ragged.true_positions(g, g.Equal(level, k)) for k in range(len(bounds) + 1)]
    return (
        [g.Gather(rois, rows) for rows in members],
        [ragged.rows_per_image(g, g.Gather(image, rows), counts.size(0)) for rows in members],
        ragged.stable_order(g, g.Concat(*members, axis=0))[:, None],
    )


@lowering("collect_fpn_proposals")
def collect_fpn_proposals(
    g: Builder, rois: list[Var], scores: list[Var], rois_num: list[Var] | None, *, post_nms_topn: int
) -> tuple[Var, Var]:
    counts = [ragged.required_counts(rois_num[k] if rois_num else None) for k in range(len(rois))]
    image = g.Concat(*(ragged.image_of_rows(g, n, level.size(0)) for n, level in zip(counts, rois)), axis=0)
    # Paddle's sort is stable but compares with >=, so of equal scores the later row comes first.
    backwards = g.Reshape(g.Concat(*scores, axis=0), [-1])[::-1]
    best = image.size(0) - 1 - ragged.stable_order(g, backwards, descending=True)[:post_nms_topn]
    image = g.Gather(image, best)
    rows = g.Gather(best, ragged.stable_order(g, image))
    return g.Gather(g.Concat(*rois, axis=0), rows), ragged.rows_per_image(g, image, counts[0].size(0))
