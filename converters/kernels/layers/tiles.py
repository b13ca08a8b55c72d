"""Products of matrices, a tile of registers at a time. Every dense layer and attention is built on these."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters.kernels.arithmetic import FLOATS, Floats
from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Value,
    Variable,
    at_most,
    ceiling,
    choose,
    floats,
    load,
    load_repeated,
    load_repeated_pair,
    loop,
    pick,
    prefetch,
    store,
)
from converters.kernels.layers.layer import covering
from converters.runtime.instruction_sets import InstructionSet

_MAX_TILE_ROWS = 12
_MIN_DOUBLED_DEPTH = 24
_PAIRED_PREFETCHES = 2  # Lines, for each three rows of a panel.


@dataclass(frozen=True)
class Panels:
    """The columns of a matrix in panels, each as wide as a tile. The last may overlap the one before."""

    columns: int
    lanes: int
    vectors: int
    rows: int  # Of a tile.
    is_paired: bool = False

    @classmethod
    def for_columns(cls, columns: int, target: InstructionSet) -> Panels:
        lanes = min(columns, target.lanes)
        needed = ceiling(columns, lanes)

        def with_vectors(vectors: int) -> Panels:
            # Besides its sums, a tile needs registers for a row of the panel and for one factor.
            return cls(columns, lanes, vectors, min((target.registers - vectors - 1) // vectors, _MAX_TILE_ROWS))

        def cost(panels: Panels) -> float:
            loads_per_product = 1 / panels.rows + 1 / panels.vectors
            return panels.count * panels.vectors * (1 + loads_per_product / 5)

        return min(map(with_vectors, range(1, min(needed, target.widest_tile) + 1)), key=cost)

    @classmethod
    def for_pairs(cls, columns: int, target: InstructionSet) -> Panels:
        """Such a tile holds three rows of the panel, three factors and two of their sums."""

        choices = (
            cls(columns, target.lanes, vectors, (target.registers - 5) // vectors - 3, True) for vectors in (2, 3)
        )
        return min(choices, key=lambda panels: panels.count * panels.vectors)

    @property
    def width(self) -> int:
        return min(self.vectors * self.lanes, self.columns)

    @property
    def count(self) -> int:
        return ceiling(self.columns, self.width)

    @property
    def offsets(self) -> list[int]:
        """Of a panel's vectors, in a row of the matrix or of its product."""
        return covering(self.width, self.lanes)

    @property
    def row_bytes(self) -> int:
        """Of a packed panel."""
        return self.vectors * self.lanes * FLOAT_BYTES

    def start(self, panel: Int) -> Int:
        return at_most(panel * self.width, self.columns - self.width) * FLOAT_BYTES if self.count > 1 else 0

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """[..., depth, columns] as [panel, ..., depth, the panel's columns]."""
        starts = np.add.outer(covering(self.columns, self.width), self.offsets) // FLOAT_BYTES
        packed = np.empty((self.count, *matrices.shape[:-1], self.vectors, self.lanes), np.float32)
        for (panel, vector), start in np.ndenumerate(starts):
            packed[panel, ..., vector, :] = matrices[..., start : start + self.lanes]
        return packed

    def tile(self, initial: Sequence[Sequence[Value]], arithmetic: Floats = FLOATS) -> Tile:
        return Tile(initial, arithmetic)

    def each_tile(self, count: Int, one_by_one: Value | bool = False) -> Iterator[tuple[Int, int, Int]]:
        """Covers `count` rows. Gives each tile's first row and height, and a first row at which no tiles overlap.

        A last tile overlaps the one before, unless so few rows are left that they are quicker one by one.
        """
        left = count % self.rows
        tiled = choose((count > self.rows) & (left * 3 > self.rows), count, count - left)
        tiled = choose(one_by_one, 0, tiled)
        for first in loop(0, tiled, self.rows):
            yield at_most(first, count - self.rows), self.rows, first
        for first in loop(tiled, count):
            yield first, 1, first


class Tile:
    def __init__(self, initial: Sequence[Sequence[Value]], arithmetic: Floats = FLOATS) -> None:
        self._multiply_add, self._add = arithmetic.multiply_add, arithmetic.add
        self._sums = [[Variable(value) for value in row] for row in initial]
        self._lanes, self.height = initial[0][0].lanes, len(initial)

    @property
    def values(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self._sums]

    def save(self, address: Int, pitch: Int) -> None:
        for index, row in enumerate(self.values):
            for vector, value in enumerate(row):
                store(address + index * pitch + vector * value.lanes * FLOAT_BYTES, value)

    def restore(self, address: Int, pitch: Int) -> None:
        for index, row in enumerate(self._sums):
            for vector, total in enumerate(row):
                total.value = load(address + index * pitch + vector * self._lanes * FLOAT_BYTES, self._lanes)

    def add_product(
        self,
        left: Int,
        left_pitch: Int,
        right: Int,
        right_pitch: Int,
        depth: Int,
        offsets: Sequence[int] | None = None,
        upcoming: Int = None,
    ) -> None:
        """The pitches are the bytes between rows. A line from `upcoming` on is fetched with each row of `right`."""
        offsets = offsets or [index * self._lanes * FLOAT_BYTES for index in range(len(self._sums[0]))]
        rows = [left + index * left_pitch for index in range(len(self._sums))]
        for k in loop(0, depth, is_hot=True):
            vectors = [load(right + k * right_pitch + offset, self._lanes) for offset in offsets]
            if upcoming is not None:
                prefetch(upcoming + k * LINE_BYTES)
            for row, totals in zip(rows, self._sums):
                factor = load_repeated(row + k * FLOAT_BYTES, self._lanes)
                for vector, total in zip(vectors, totals):
                    total.value = self._multiply_add(factor, vector, total.value)

    def add_paired_product(self, left: Int, left_pitch: int, right: Int, third: int, upcoming: Int) -> None:
        """See `paired.py`. The three rows of `right` that go together lie together."""
        size, count = self._lanes * FLOAT_BYTES, len(self._sums[0])
        for k in loop(0, third, is_hot=True):
            group = right + k * (3 * count * size)
            vectors = [
                [load(group + (row * count + at) * size, self._lanes) for row in range(3)] for at in range(count)
            ]
            for line in range(0 if upcoming is None else _PAIRED_PREFETCHES):
                prefetch(upcoming + (_PAIRED_PREFETCHES * k + line) * LINE_BYTES)
            for index, totals in enumerate(self._sums):
                start = left + k * FLOAT_BYTES + index * left_pitch
                one, other, alone = (load_repeated(start + at * third * FLOAT_BYTES, self._lanes) for at in range(3))
                for (for_one, for_other, for_alone), total in zip(vectors, totals):
                    so_far = self._multiply_add(alone, for_alone, total.value)
                    total.value = self._multiply_add(self._add(one, for_other), self._add(other, for_one), so_far)


@dataclass(frozen=True)
class DoubledPanels(Panels):
    """For few columns that fill their last vector by half or less. Two rows of the matrix take turns in the lanes.

    So 24 columns take three vectors of 16 for every two rows, where they would take four.
    """

    whole_lanes: int = 0

    @classmethod
    def if_better(cls, columns: int, counts: Sequence[int], target: InstructionSet) -> DoubledPanels | None:
        """`counts` are the rows of the matrix that each call of `add_product` will take."""
        vectors, doubled = ceiling(columns, target.lanes), ceiling(2 * columns, target.lanes)
        if doubled == 2 * vectors or doubled > target.widest_tile or 2 * columns < target.lanes:
            return None
        if sum(counts) < _MIN_DOUBLED_DEPTH or any(count % 2 for count in counts):
            return None
        rows = min((target.registers - doubled - 1) // doubled, _MAX_TILE_ROWS)
        return cls(columns, min(columns, target.lanes), vectors, rows, whole_lanes=target.lanes)

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        *others, depth, _ = matrices.shape
        packed = np.zeros((1, *others, depth // 2, 2 * self.row_bytes // FLOAT_BYTES), np.float32)
        for member in range(2):
            packed[0, ..., member : 2 * self.columns : 2] = matrices[..., member::2, :]
        return packed

    def tile(self, initial: Sequence[Sequence[Value]], arithmetic: Floats = FLOATS) -> Tile:
        return _DoubledTile(self, initial, arithmetic)


class _DoubledTile(Tile):
    def __init__(self, panels: DoubledPanels, initial: Sequence[Sequence[Value]], arithmetic: Floats) -> None:
        zeros = [floats(panels.whole_lanes, 0)] * ceiling(2 * panels.columns, panels.whole_lanes)
        super().__init__([zeros] * len(initial), arithmetic)
        self._panels, self._initial, self._add_sums = panels, initial, arithmetic.add_sums

    @property
    def values(self) -> list[list[Value]]:
        def members(sums: list[Value], offset: int, member: int) -> Value:
            lanes = (2 * (offset // FLOAT_BYTES + lane) + member for lane in range(self._panels.lanes))
            return pick([(sums[lane // self._lanes], lane % self._lanes) for lane in lanes])

        return [
            [
                self._add_sums(self._add_sums(start, members(sums, offset, 0)), members(sums, offset, 1))
                for start, offset in zip(row, self._panels.offsets)
            ]
            for row, sums in zip(self._initial, super().values)
        ]

    def add_product(
        self,
        left: Int,
        left_pitch: Int,
        right: Int,
        right_pitch: Int,
        depth: Int,
        offsets: Sequence[int] | None = None,
        upcoming: Int = None,
    ) -> None:
        size = self._lanes * FLOAT_BYTES
        for k in loop(0, depth, 2, is_hot=True):
            vectors = [load(right + k * right_pitch + index * size, self._lanes) for index in range(len(self._sums[0]))]
            for index, totals in enumerate(self._sums):
                factors = load_repeated_pair(left + k * FLOAT_BYTES + index * left_pitch, self._lanes)
                for vector, total in zip(vectors, totals):
                    total.value = self._multiply_add(factors, vector, total.value)


def upcoming_weights(panels: Panels, weights: Int, depth: int, first_row: Int, height: int) -> Int:
    """A tile's share of the weights that follow these, so that they are in the cache when their turn comes."""
    size = depth * panels.row_bytes
    if height == 1:
        return None
    share = (depth // 3 * _PAIRED_PREFETCHES if panels.is_paired else depth) * LINE_BYTES
    return weights + size + at_most(first_row // height * share, size - share)
