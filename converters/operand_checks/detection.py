"""Anchors, boxes, suppression, and reading feature maps at computed positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import product, sizes_of
from converters.operand_checks.conditions import any_of, differ, finite, has_size, not_empty, same_sizes
from converters.operand_checks.registry import Check, Checks, checks

_FAR_AWAY = 2.0**24  # Kernels turn positions into int32, and some take a sample for each pixel of a box.


def _within_reach(positions: Var) -> Check:
    is_near = positions.g.Abs(positions) < _FAR_AWAY
    return Check(~is_near, positions, "a position is not finite, or is absurdly far away")


def _counted(counts: Var | None, rows: Var, covers_all: bool = False) -> Checks:
    """`counts` gives each image its share of `rows`. Without counts, the lowering declines."""
    if counts is None:
        return
    wide, length = counts.astype(np.int64), rows.size(0)
    total = rows.g.ReduceSum(wide, keepdims=0)
    is_read = length > 0 if covers_all else rows.g.const(True)  # The RoI kernels return at once without boxes.
    yield Check(is_read & ((wide < 0) | (wide > length)), [counts, rows], "a count of boxes is out of range")
    is_off = differ(rows.g, total, length) if covers_all else total > length
    yield Check(is_read & is_off, [counts, rows], "the counts of boxes do not add up")


@checks("box_coder")
def box_coder(g: Builder, priors: Var, variances: Var | None, targets: Var, *, axis: int) -> Checks:
    yield from (has_size(boxes, -1, 4) for boxes in (priors, targets))
    if variances is not None:
        yield same_sizes(priors, variances)
    if targets.rank == 3:
        yield has_size(targets, 1 - axis, priors.size(0))


@checks("yolo_box")
def yolo_box(g: Builder, x: Var, image_size: Var) -> Checks:
    yield same_sizes(x, image_size, axes=[0])._replace(on=[x, image_size])
    yield has_size(image_size, 1, 2)


@checks("nms", "matrix_nms", "distribute_fpn_proposals")
def rectangles(g: Builder, boxes: Var, *_: Var | None) -> Checks:
    yield has_size(boxes, -1, 4)


@checks("multiclass_nms3", "matrix_nms")
def scored_boxes(g: Builder, boxes: Var, scores: Var, counts: Var | None = None) -> Checks:
    yield not_empty(scores, [1])
    yield has_size(boxes, 0, scores.size(0))
    yield has_size(boxes, 1, scores.size(-1))
    if scores.rank == 2:
        yield from _counted(counts, scores)
    if boxes.shape[2] == 8:  # Paddle's polygon clipper fails on the rest.
        yield _within_reach(boxes)


@checks("generate_proposals")
def generate_proposals(g: Builder, scores: Var, deltas: Var, image_shape: Var, *tables: Var) -> Checks:
    yield not_empty(scores)
    yield same_sizes(scores, deltas, axes=[0, 2, 3])
    yield same_sizes(scores, image_shape, axes=[0])
    yield has_size(deltas, 1, scores.size(1) * 4)
    yield Check(image_shape.size(1) < 2, image_shape, "an image's shape lacks a side")
    yield finite(image_shape)
    anchors = product(sizes_of(scores)[1:])
    faults = any_of(g, (differ(g, product(sizes_of(table)), anchors * 4) for table in tables))
    yield Check(faults, [scores, *tables], "there is not one anchor for each score")


@checks("distribute_fpn_proposals")
def distribute_fpn_proposals(g: Builder, rois: Var, counts: Var | None) -> Checks:
    yield finite(rois)
    yield from _counted(counts, rois)


@checks("collect_fpn_proposals")
def collect_fpn_proposals(g: Builder, rois: list[Var], scores: list[Var], counts: list[Var] | None) -> Checks:
    for level, level_scores, level_counts in zip(rois, scores, counts or []):
        yield not_empty(level)._replace(on=[level, level_scores])
        yield has_size(level, 1, 4)
        yield has_size(level_scores, 0, level.size(0))
        yield has_size(level_scores, -1, 1 if level_scores.rank > 1 else level.size(0))
        yield same_sizes(level_counts, *counts or [])
        yield from _counted(level_counts, level, covers_all=True)


@checks("roi_align", "roi_pool", "psroi_pool")
def regions(g: Builder, x: Var, boxes: Var, counts: Var | None) -> Checks:
    yield not_empty(x, [2, 3])
    yield has_size(boxes, 1, 4)
    yield _within_reach(boxes)
    if counts is not None:
        is_off = differ(g, product(sizes_of(counts)), x.size(0))
        yield Check((boxes.size(0) > 0) & is_off, counts, "there is not one count of boxes for each image")
        yield from _counted(counts, boxes, covers_all=True)


@checks("psroi_pool")
def psroi_pool(g: Builder, x: Var, boxes: Var, counts: Var | None) -> Checks:
    """It counts its boxes even when there are none."""
    yield from _counted(counts, boxes)


@checks("grid_sample")
def grid_sample(g: Builder, x: Var, grid: Var) -> Checks:
    yield _within_reach(grid)


@checks("deformable_conv")
def deformable_conv(g: Builder, x: Var, *_: Any) -> Checks:
    yield not_empty(x, [2, 3])
