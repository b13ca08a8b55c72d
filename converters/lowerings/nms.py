"""Non-maximum suppression: plain, per class, and by score decay."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings import ragged
from converters.lowerings.overlaps import Rectangles, rectangle_overlap, rectangles
from converters.lowerings.registry import lowering
from converters.lowerings.suppression import Rule, rectangle_measure, suppress, suppress_by_kernel, suppress_by_loop


@dataclass(frozen=True)
class _Candidates:
    """One row for each image and class with a score above the threshold, best box first."""

    image: Var
    label: Var
    count: Var  # How much of each row is in use; `alive` says the same as a mask.
    alive: Var
    score: Var
    box: Var  # Positions within the image.


@lowering("nms")
def nms(g: Builder, boxes: Var, *, threshold: float) -> Var:
    if threshold < 0:
        raise Decline("its threshold is negative")
    # An inverted box overlaps nothing here, like a flat one.
    boxes = g.Concat(boxes[:, :2], g.Max(boxes[:, :2], boxes[:, 2:]), axis=1)[None]
    alive, rule = g.full(boxes.sizes(0, 2), True, bool), Rule(min(threshold, 1.0))
    if boxes.dtype == np.float32:
        return suppress_by_kernel(g, boxes, alive, rule)[1]
    measure = rectangle_measure(g, boxes, 0)
    return suppress_by_loop(g, lambda *state: _without_nan(g, measure(*state), 0), alive, boxes.dtype, rule)[1]


@lowering("multiclass_nms3")
def multiclass_nms3(
    g: Builder,
    boxes: Var,
    scores: Var,
    rois_num: Var | None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    normalized: bool,
    nms_eta: float,
    background_label: int,
) -> tuple[Var, Var, Var]:
    """Scores are [image, class, box] over shared boxes, or [row, class] with a box for each row and class."""
    dense, first_row = (scores, None) if scores.rank == 3 else _padded(g, scores, ragged.required_counts(rois_num))
    images, classes = dense.size(0), dense.size(1)
    found = _candidates(g, dense, score_threshold, nms_top_k, background_label)
    if first_row is None:
        index = found.box + (found.image * dense.size(2))[:, None]
    else:
        index = (found.box + g.Gather(first_row, found.image)[:, None]) * classes + found.label[:, None]
    boxes = _as_rows(boxes)
    rule = Rule(nms_threshold, nms_eta, int(not normalized), keep_top_k)
    kept = _detections(g, found, index, found.score, *suppress(g, g.Gather(boxes, index), found.alive, rule))
    if keep_top_k >= 0:
        best = ragged.best_rows_per_image(g, kept.image, kept.score.astype(np.float32), images, keep_top_k)
        kept = kept.rows(g, g.Gather(best, ragged.stable_order(g, best)))
    if first_row is not None:  # In this form, each class comes out in input order.
        key = (kept.image * classes + kept.label) * boxes.size(0) + kept.index
        kept = kept.rows(g, ragged.stable_order(g, key))
    return kept.results(g, boxes, images)


@lowering("matrix_nms")
def matrix_nms(
    g: Builder,
    boxes: Var,
    scores: Var,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    use_gaussian: bool,
    gaussian_sigma: float,
    background_label: int,
    normalized: bool,
) -> tuple[Var, Var, Var]:
    found = _candidates(g, scores, score_threshold, nms_top_k, background_label)
    index = found.box + (found.image * scores.size(2))[:, None]
    boxes, images, width = _as_rows(boxes), scores.size(0), index.size(1)

    # One class at a time, because the overlaps take the square of a class's candidates.
    def decay_group(i: Var) -> list[Var]:
        count = found.count[i]
        decay = _decay(g, g.Gather(boxes, index[i][:count]), int(not normalized), use_gaussian, gaussian_sigma)
        return [g.Pad(decay, g.ints(0, width - count))]

    decayed = g.loop(decay_group, [], count=index.size(0))[0].reshape(index.sizes()) * found.score
    kept = _detections(g, found, index, decayed, *g.NonZero(found.alive & (decayed > post_threshold)))
    kept = kept.rows(g, ragged.best_rows_per_image(g, kept.image, kept.score, images, keep_top_k))
    return kept.results(g, boxes, images)


def _decay(g: Builder, boxes: Var, pixel: int, use_gaussian: bool, sigma: float) -> Var:
    """The factor by which better boxes lower each box's score."""
    sides = rectangles(g, boxes, pixel)
    overlap = rectangle_overlap(g, Rectangles(*(side[:, None] for side in sides)), sides, pixel)
    positions = g.arange(boxes.size(0))
    counts = (positions < positions[:, None]) & ~g.IsNaN(overlap)
    worst = g.ReduceMax(g.Where(counts, overlap, 0), [1], keepdims=0)
    if use_gaussian:
        return g.Exp(g.ReduceMin(g.Where(counts, (worst * worst - overlap * overlap) * sigma, 0), [1], keepdims=0))
    decay = (1 - overlap) / (1 - worst)
    return g.ReduceMin(g.Where(counts & (decay < 1), decay, 1), [1], keepdims=0)


@dataclass(frozen=True)
class _Detections:
    image: Var
    label: Var
    score: Var
    index: Var  # Among all boxes of the batch.

    def rows(self, g: Builder, positions: Var) -> _Detections:
        return _Detections(*(g.Gather(column, positions) for column in vars(self).values()))

    def results(self, g: Builder, boxes: Var, images: Var) -> tuple[Var, Var, Var]:
        table = g.Concat(
            self.label.astype(boxes.dtype)[:, None], self.score[:, None], g.Gather(boxes, self.index), axis=1
        )
        return table, self.index[:, None], ragged.rows_per_image(g, self.image, images)


def _detections(g: Builder, found: _Candidates, index: Var, score: Var, group: Var, position: Var) -> _Detections:
    flat = group * index.size(1) + position
    score, index = (g.Gather(g.Reshape(table, [-1]), flat) for table in (score, index))
    return _Detections(g.Gather(found.image, group), g.Gather(found.label, group), score, index)


def _candidates(g: Builder, scores: Var, threshold: float, top_k: int, background: int) -> _Candidates:
    rows = scores.reshape(scores.size(0) * scores.size(1), scores.size(2))
    classes = g.Max(scores.size(1), 1)  # A divisor, which may be used before the check that it is not 0.
    count = ragged.count_true(g, rows > threshold)
    count = count if top_k < 0 else g.Min(count, top_k)
    group = ragged.true_positions(g, (count > 0) & ~g.Equal(g.arange(rows.size(0)) % classes, background))
    count, rows = g.Gather(count, group), g.Gather(rows, group)
    width = ragged.largest(g, count)
    score, box = g.TopK(_without_nan(g, rows, -np.inf), g.ints(width), outputs=2)
    alive = g.arange(width) < count[:, None]
    return _Candidates(group / classes, group % classes, count, alive, score.hint([None] * 2), box.hint([None] * 2))


def _padded(g: Builder, scores: Var, counts: Var) -> tuple[Var, Var]:
    """[row, class] as [image, class, box], and each image's first row."""
    first_row, place = ragged.first_rows(g, counts), g.arange(ragged.largest(g, counts))
    rows = g.Where(place < counts[:, None], first_row[:, None] + place, -1)
    return g.Gather(g.Pad(scores, [0, 0, 1, 0], -np.inf), rows).transpose(0, 2, 1), first_row


def _as_rows(boxes: Var) -> Var:
    return boxes.reshape(boxes.size(0) * boxes.size(1), boxes.size(2))


def _without_nan(g: Builder, x: Var, replacement: float) -> Var:
    return g.Where(g.IsNaN(x), replacement, x)
