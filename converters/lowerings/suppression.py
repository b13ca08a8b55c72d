"""Greedy suppression within groups of boxes. Each group is one row of boxes, already sorted best first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.overlaps import (
    Rectangles,
    are_apart,
    outline_overlap,
    outlines,
    polygon_bounds,
    rectangle_overlap,
    rectangles,
)
from converters.lowerings.ragged import any_true

# Given one position per group and the boxes still in the running, every box's overlap with its group's chosen one.
Measure = Callable[[Var, Var], Var]


@dataclass(frozen=True)
class Rule:
    threshold: float
    eta: float = 1.0  # Scales the threshold after each kept box, while it is above 0.5.
    pixel: int = 0  # Added to widths and heights.
    limit: int = -1  # Boxes kept per group; negative for all.

    @property
    def adapts(self) -> bool:
        return self.eta < 1 and self.threshold > 0.5


def suppress(g: Builder, boxes: Var, alive: Var, rule: Rule) -> list[Var]:
    """The group and the position of each box kept, in order. `alive` marks the boxes that take part."""
    if boxes.shape[2] == 8:
        return suppress_by_loop(g, _polygon_measure(g, boxes), alive, boxes.dtype, rule)
    if boxes.shape[2] != 4:
        raise Decline("its boxes are not known to be rectangles or quadrilaterals")

    def by_loop() -> list[Var]:
        return suppress_by_loop(g, rectangle_measure(g, boxes, rule.pixel), alive, boxes.dtype, rule)

    if rule.adapts or boxes.dtype != np.float32 or not 0 < rule.threshold <= 1:
        return by_loop()
    # ONNX disagrees with Paddle on flat and inverted boxes. With the extra pixel it also sees an overlap across a gap
    # of under a pixel, which can reach the threshold only between boxes that are thinner than this.
    thinnest = rule.pixel * (1 / rule.threshold - 1) / 2
    is_regular = (boxes[..., 2] - boxes[..., 0] > thinnest) & (boxes[..., 3] - boxes[..., 1] > thinnest)
    return g.cond(any_true(g, alive & ~is_regular), by_loop, lambda: suppress_by_kernel(g, boxes, alive, rule))


def suppress_by_kernel(g: Builder, boxes: Var, alive: Var, rule: Rule) -> list[Var]:
    count = boxes.size(1)
    # Ranks stand in for scores, so that the kernel cannot reorder ties.
    ranks = (count - g.arange(count)).astype(np.float32) * alive.astype(np.float32)
    grown = boxes + [0, 0, 1, 1] if rule.pixel else boxes  # noqa: RUF005
    limit = g.ints(count if rule.limit < 0 else rule.limit)
    kept = g.NonMaxSuppression(grown, ranks[:, None], limit, [float(rule.threshold)], [0.5]).hint([None, 3])
    return [kept[:, 0], kept[:, 2]]


def suppress_by_loop(g: Builder, measure: Measure, alive: Var, dtype: np.dtype, rule: Rule) -> list[Var]:
    """Each trip keeps the best remaining box of every group."""
    positions = g.arange(alive.size(1))

    def keep_next(_: Var, running: Var, kept: Var, worst: Var, threshold: Var) -> list[Var]:
        best = g.ArgMax(running.astype(np.int32), axis=1)
        is_best = g.Equal(positions, best)
        kept, running = kept | (running & is_best), running & ~is_best
        worst = measure(best, running) if not rule.adapts else g.Max(worst, measure(best, running))
        if rule.adapts:
            threshold = g.Where(threshold > 0.5, threshold * rule.eta, threshold)
        running = running & (worst <= threshold)
        return [any_true(g, running), running, kept, worst, threshold]

    shape = alive.sizes()
    state = [alive, g.full(shape, False, bool), g.full(shape, -np.inf, dtype), g.const(rule.threshold, dtype)]
    kept = g.loop(keep_next, state, count=None if rule.limit < 0 else rule.limit, while_=any_true(g, alive))[1]
    return list(g.NonZero(kept))


def rectangle_measure(g: Builder, boxes: Var, pixel: int) -> Measure:
    sides = rectangles(g, boxes, pixel)
    return lambda best, _: rectangle_overlap(g, sides, _chosen(g, sides, best), pixel)


def _polygon_measure(g: Builder, polygons: Var) -> Measure:
    bounds, shapes = polygon_bounds(g, polygons), outlines(g, polygons)

    def measure(best: Var, running: Var) -> Var:
        near = g.NonZero(running & ~are_apart(bounds, _chosen(g, bounds, best))).transpose(1, 0)
        chosen = g.Gather(g.GatherND(shapes, best, batch_dims=1), near[:, 0])
        overlaps = outline_overlap(g, g.GatherND(shapes, near), chosen).astype(polygons.dtype)
        return g.ScatterND(g.full(running.sizes(), 0, polygons.dtype), near, overlaps)

    return measure


def _chosen(g: Builder, sides: Rectangles, position: Var) -> Rectangles:
    return Rectangles(*(g.GatherElements(side, position, axis=1) for side in sides))
