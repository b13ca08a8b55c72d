"""Turns one sound input of a model into many at the edges."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from converters.options import Feeds

Axis = tuple[str, int]  # An input's name, and one of its axes.


def mutations(feeds: Feeds, free_axes: Sequence[Axis]) -> dict[str, Feeds]:
    """By name: "x.shape[1]=0" resizes an axis, "x[i]=nan" sets one element and "x[:]=nan" sets all."""
    return {"unchanged": feeds} | dict(_resizings(feeds, free_axes)) | dict(_refillings(feeds))


def _resizings(feeds: Feeds, free_axes: Sequence[Axis]) -> Iterator[tuple[str, Feeds]]:
    """Each axis alone, so that inputs disagree; then all those of one size together, so that they may not."""
    by_size = collections.defaultdict(list)
    for name, axis in free_axes:
        by_size[feeds[name].shape[axis]].append((name, axis))
    for size, axes in by_size.items():
        for group in [[axis] for axis in axes] + [axes]:
            for new_size in sorted({0, 1, 2, size + 1} - {size}) if size else ():
                changed = dict(feeds)
                for name, axis in group:
                    changed[name] = _resized(changed[name], axis, new_size)
                yield "".join(f"{name}.shape[{axis}]=" for name, axis in group) + str(new_size), changed
    ones = dict(feeds)
    for name, axis in free_axes:
        ones[name] = _resized(ones[name], axis, min(1, ones[name].shape[axis]))
    if len(by_size) > 1:
        yield "shapes=1", ones


def _resized(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    result = np.take(array, range(size), axis, mode="wrap")
    if array.dtype.kind == "f":  # Or the repeats would tie.
        result.swapaxes(0, axis)[array.shape[axis] :] *= 0.93
    return result


def _refillings(feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
    for name, array in feeds.items():
        if not array.size:
            continue
        for_one, for_all = _edge_values(array)
        position = np.random.default_rng(array.shape).integers(array.size)
        for label, value in for_one.items():
            changed = array.copy()
            changed.flat[position] = value
            yield f"{name}[i]={label}", feeds | {name: changed}
        for label, value in for_all.items() if array.size > 1 or not for_one else ():
            yield f"{name}[:]={label}", feeds | {name: np.full_like(array, value)}
    signed = [name for name, array in feeds.items() if array.dtype.kind == "i"]
    if len(signed) > 1:  # The one quotient that overflows.
        first, *others = signed
        changed = {name: np.full_like(feeds[name], -1) for name in others}
        yield "min/-1", feeds | changed | {first: np.full_like(feeds[first], np.iinfo(feeds[first].dtype).min)}


def _edge_values(array: np.ndarray) -> tuple[Mapping[str, object], Mapping[str, object]]:
    """Values for one element, and values for all."""
    if array.dtype.kind == "b":
        return {}, {"false": False, "true": True}
    if array.dtype.kind in "iu":
        limits, largest = np.iinfo(array.dtype), int(array.max())
        # An index that is cut to 32 bits turns 2**32 into 0.
        values = {"-1": -1, "-100": -100, "0": 0, "next": largest + 1, "100": 100, "2**32": 2**32}
        values |= {"min": limits.min, "max": limits.max}
        fitting = {label: value for label, value in values.items() if limits.min <= value <= limits.max}
        return fitting, {label: fitting[label] for label in ("0", "-1") if label in fitting}
    huge, tiny = (6e4, 1e-4) if array.dtype == np.float16 else (1e30, 1e-30)
    values = {"nan": np.nan, "inf": np.inf, "-inf": -np.inf, "huge": huge, "-huge": -huge, "0": 0, "tiny": tiny}
    return values, {label: values[label] for label in ("nan", "-inf", "0", "tiny")}
