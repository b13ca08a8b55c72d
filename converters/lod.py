"""Paddle's LoD ("level of detail"): offsets that group a tensor's rows into sequences, or boxes into images."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

LoD = list[list[int]]
LOD_SUFFIX = "@lod"  # A graph gives the offsets of its output NAME as a further output, NAME@lod.


class LoDArray(np.ndarray):
    """An array with LoD. Sequence `i` of the last level is `array[lod[-1][i] : lod[-1][i + 1]]`.

    A copy or a pickle keeps the LoD. Slices and arithmetic give plain arrays.
    """

    lod: LoD

    def __new__(cls, array: Any, lod: Iterable[Iterable[int]]) -> LoDArray:
        self = np.asarray(array).view(cls)
        self.lod = as_lod(lod)
        return self

    def __array_finalize__(self, _: Any) -> None:
        self.lod = []

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:  # As in `x += 1`.
            return self
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def copy(self, order: Any = "C") -> LoDArray:
        return LoDArray(np.asarray(self).copy(order), self.lod)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> LoDArray:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return LoDArray, (np.asarray(self), self.lod)

    def __repr__(self) -> str:
        return f"LoDArray({np.asarray(self)!r}, lod={self.lod})"


def as_lod(lod: Iterable[Iterable[int]]) -> LoD:
    try:
        return [list(map(operator.index, level)) for level in lod]
    except TypeError:
        raise TypeError("LoD is a list of lists of whole numbers, such as [[0, 2, 5]].") from None


def lod_of(value: Any) -> LoD:
    return value.lod if type(value) is LoDArray else []


def with_lod(array: np.ndarray, lod: LoD) -> np.ndarray:
    """A plain array if `lod` is empty."""
    return LoDArray(array, lod) if lod else np.asarray(array)


def misfit(lod: LoD, shape: tuple[int, ...]) -> str:
    """Why a tensor of that shape cannot have that LoD, if it cannot. Paddle's kernels would read past its end."""
    if not shape:
        return "a scalar has no rows"
    counts = [len(level) - 1 for level in lod[1:]] + [shape[0]]
    for index, (level, count) in enumerate(zip(lod, counts)):
        if level[:1] != [0]:
            return f"level {index} must start at 0"
        if any(after < before for before, after in itertools.pairwise(level)):
            return f"level {index} must never decrease"
        if level[-1] != count:
            items = "rows" if index == len(lod) - 1 else f"sequences in level {index + 1}"
            return f"level {index} must end at {count}, the number of {items}, not at {level[-1]}"
    return ""
