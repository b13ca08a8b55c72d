"""Intersection over union of rectangles and of quadrilaterals, as Paddle's suppression operators measure it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from converters.graph.builder import Builder, Var


class Rectangles(NamedTuple):
    """One tensor per field, so that pairwise arithmetic runs over contiguous memory."""

    left: Var
    top: Var
    right: Var
    bottom: Var
    area: Var


def rectangles(g: Builder, boxes: Var, pixel: int) -> Rectangles:
    """`pixel` is 1 where coordinates name the last pixel inside the box, else 0. An inverted box has no area."""
    left, top, right, bottom = (boxes[..., k] for k in range(4))
    area = _extent(left, right, pixel) * _extent(top, bottom, pixel)
    return Rectangles(left, top, right, bottom, g.Where((right < left) | (bottom < top), 0, area))


def rectangle_overlap(g: Builder, a: Rectangles, b: Rectangles, pixel: int) -> Var:
    """NaN for two touching boxes without area."""
    width = _extent(g.Max(a.left, b.left), g.Min(a.right, b.right), pixel)
    shared = width * _extent(g.Max(a.top, b.top), g.Min(a.bottom, b.bottom), pixel)
    return g.Where(are_apart(a, b), 0, shared / (a.area + b.area - shared))


def are_apart(a: Rectangles, b: Rectangles) -> Var:
    return (b.left > a.right) | (b.right < a.left) | (b.top > a.bottom) | (b.bottom < a.top)


def polygon_bounds(g: Builder, polygons: Var) -> Rectangles:
    axes = (polygons[..., 0::2], polygons[..., 1::2])
    sides = [g.emit(reduce, axis, [polygons.rank - 1]) for reduce in ("ReduceMin", "ReduceMax") for axis in axes]
    return rectangles(g, g.Concat(*sides, axis=-1), 0)


def outlines(g: Builder, quadrilaterals: Var) -> Var:
    """[group, box, 8] as float64 [group, box, 13]: six corners that wind one way, then the area that Paddle assigns.

    An outline that crosses itself has two lobes. Paddle intersects both, but takes their difference for the area.
    """
    a, b, c, d = (quadrilaterals[..., k : k + 2].astype(np.float64) for k in range(0, 8, 2))
    corners = g.Concat(a, a, b, c, c, d, axis=-1)
    for p, q, r, s in ((a, b, c, d), (b, c, d, a)):
        along, other = (_cross(r - p, side) / _cross(q - p, s - r) for side in (s - r, q - p))
        crosses, point = (along > 0) & (along < 1) & (other > 0) & (other < 1), p + along * (q - p)
        corners = g.Where(crosses, g.Concat(p, point, r, q, point, s, axis=-1), corners)
    return g.Concat(corners, g.Abs(_cross(c - a, d - b)) / 2, axis=-1)


def _cross(u: Var, v: Var) -> Var:
    return u[..., :1] * v[..., 1:] - u[..., 1:] * v[..., :1]


def outline_overlap(g: Builder, a: Var, b: Var) -> Var:
    """For rows of `outlines`, which need not be convex."""
    areas = a[:, -1], b[:, -1]
    shared = _shared_area(g, _edges(g, a[:, :-1, None]), _edges(g, b[:, None, :-1], axis=2))
    is_noise = shared <= (areas[0] + areas[1]) * 1e-10
    is_flat = g.Equal(areas[0] * areas[1], 0)
    return g.Where(is_noise | is_flat, 0, shared / (areas[0] + areas[1] - shared))


class _Edges(NamedTuple):
    x0: Var
    y0: Var
    x1: Var
    y1: Var


def _edges(g: Builder, corners: Var, axis: int = 1) -> _Edges:
    return _Edges(*(g.Gather(corners, (np.arange(0, 12, 2) + k) % 12, axis=axis) for k in range(4)))


def _shared_area(g: Builder, a: _Edges, b: _Edges) -> Var:
    """A polygon is a signed sum of the regions below its edges, so an intersection is a sum over pairs of edges.

    Of min(u, v) = (u + v - |u - v|) / 2, only the gap between the two edges survives that sum.
    """
    start = g.Max(g.Min(a.x0, a.x1), g.Min(b.x0, b.x1))
    stop = g.Min(g.Max(a.x0, a.x1), g.Max(b.x0, b.x1))
    first, last = (_height_at(a, x) - _height_at(b, x) for x in (start, stop))
    ends = g.Abs(first) + g.Abs(last)
    mean_gap = g.Where(first * last < 0, (first * first + last * last) / ends, ends) / 2
    signed = g.Sign(a.x1 - a.x0) * g.Sign(b.x1 - b.x0) * mean_gap * (stop - start)
    return g.Abs(g.ReduceSum(g.Where(stop > start, signed, 0), [1, 2], keepdims=0)) / 2


def _height_at(edges: _Edges, x: Var) -> Var:
    return edges.y0 + (x - edges.x0) * ((edges.y1 - edges.y0) / (edges.x1 - edges.x0))


def _extent(start: Var, stop: Var, pixel: int) -> Var:
    return stop - start + pixel if pixel else stop - start
