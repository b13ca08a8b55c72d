"""Helpers for rows that belong to the images of a batch, which Paddle stores end to end beside a count per image."""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var


def required_counts(counts: Var | None) -> Var:
    if counts is None:
        raise Decline("it takes the boxes per image from LoD; export the model with a boxes_num or rois_num input")
    return counts.astype(np.int64).reshape(-1)


def first_rows(g: Builder, counts: Var) -> Var:
    return g.CumSum(counts, np.int64(0), exclusive=1)


def image_of_rows(g: Builder, counts: Var, rows: Var) -> Var:
    """For counts [2, 0, 1], [0, 0, 2]."""
    is_past = g.arange(rows)[:, None] >= g.CumSum(counts, np.int64(0))[:-1]
    return count_true(g, is_past)


def rows_per_image(g: Builder, image: Var, images: Var) -> Var:
    return count_true(g, g.Equal(g.arange(images)[:, None], image))


def count_true(g: Builder, mask: Var) -> Var:
    """Along the last axis."""
    return g.ReduceSum(mask.astype(np.int32), [mask.rank - 1], keepdims=0).astype(np.int64)


def any_true(g: Builder, mask: Var) -> Var:
    return largest(g, mask.astype(np.int32)) > 0


def largest(g: Builder, counts: Var) -> Var:
    """The largest value as a 0-D tensor, and at least 0."""
    return g.ReduceMax(g.Pad(g.Reshape(counts, [-1]), [0, 1]), keepdims=0)


def true_positions(g: Builder, mask: Var) -> Var:
    return g.NonZero(mask)[0]


def stable_order(g: Builder, keys: Var, descending: bool = False) -> Var:
    return g.TopK(keys, keys.sizes(), largest=int(descending), outputs=2)[1]


def best_rows_per_image(g: Builder, image: Var, score: Var, images: Var, limit: int) -> Var:
    """The positions of each image's `limit` best rows (all, if negative), by image and then by falling score."""
    by_score = stable_order(g, score, descending=True)
    order = g.Gather(by_score, stable_order(g, g.Gather(image, by_score)))
    if limit < 0:
        return order
    starts = first_rows(g, rows_per_image(g, image, images))
    place = g.arange(order.size(0)) - g.Gather(starts, g.Gather(image, order))
    return g.Compress(order, place < limit, axis=0)
