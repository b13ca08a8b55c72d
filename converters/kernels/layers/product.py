"""Rows of pixels times a constant matrix, with the layer's bias and epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Value,
    ceiling,
    either,
    load,
    loop,
    prefetch,
    round_up,
    stack,
    when,
)
from converters.kernels.layers.layer import Call
from converters.kernels.layers.tiles import Panels, Tile, upcoming_weights

CHUNK_BYTES = 192 * 1024  # Of pixels that meet every panel in turn, and so should stay in the cache.
_MIN_CHUNK_ROWS = 60
MAX_DEPTH = 512  # A deeper panel would crowd the pixels out of the cache, so it goes in several passes.
_PREFETCHED_BYTES = 128 * 1024
_UNROLLED_INSTRUCTIONS = 8
_PREFETCHING_DEPTH = 32  # From here on, a tile takes long enough to fetch what its epilogue reads.
_IN_STEP = 10  # Vectors whose epilogues go together.

Part = tuple[Int, int, int]  # Of the left matrix: its address, the bytes between its rows, and its columns.


def passes_for(depth: int) -> int:
    fewest = ceiling(depth, MAX_DEPTH)
    return next((count for count in range(fewest, 2 * fewest) if depth % count == 0), 1)


def row_pitch(depth: int) -> int:
    """For a copy of the left matrix. An odd number of lines, so that its rows spread over the cache."""
    return round_up(depth * FLOAT_BYTES, LINE_BYTES) | LINE_BYTES


class Product:
    def __init__(self, call: Call, matrix: np.ndarray, bias: np.ndarray, panels: Panels, passes: int) -> None:
        self._call, self._panels, self._passes, self.depth = call, panels, passes, len(matrix)
        self._bias, self._weights = call.constant(bias), call.constant(panels.pack(matrix))
        self._prefetches = matrix.nbytes >= _PREFETCHED_BYTES
        call.blocks = panels.count
        call.cycles += self.depth * panels.count * panels.vectors / 2

    def most_rows(self, budget: int | None = None) -> int:
        budget = CHUNK_BYTES if budget is None else min(budget, CHUNK_BYTES)
        rows = max(budget // (self.depth * FLOAT_BYTES), _MIN_CHUNK_ROWS)
        return rows - rows % self._panels.rows

    def chunk(self, pixels: Int, budget: int | None = None) -> Int:
        """How many pixels to take at a time: whole tiles, and about as many each time."""
        return round_up(ceiling(pixels, ceiling(pixels, self.most_rows(budget))), self._panels.rows)

    def write(self, parts: Sequence[Part], count: Int, addresses: Sequence[Int], is_copy: bool = False) -> None:
        """`is_copy` says that the one part is scratch, with rows `row_pitch` apart."""
        call, panels, passes = self._call, self._panels, self._passes
        depth = self.depth // passes
        partial = call.scratch(self.most_rows() * panels.row_bytes if passes > 1 else 0)
        for panel in loop(call.first_block, call.block_stop) if panels.count > 1 else [0]:
            channel = panels.start(panel)
            for turn in loop(0, passes):
                weights = self._weights + (panel * passes + turn) * (depth * panels.row_bytes)
                for first, height, place in self._each_tile(count):
                    tile, sums = self._start(first, height, channel), partial + place * panels.row_bytes
                    if passes > 1:
                        with when(turn > 0):
                            tile.restore(sums, panels.row_bytes)
                    upcoming = upcoming_weights(panels, weights, depth, place, height) if self._prefetches else None
                    lefts = [
                        (at + first * pitch + turn * (depth * FLOAT_BYTES), pitch, n // passes)
                        for at, pitch, n in parts
                    ]
                    if height > 1 and depth >= _PREFETCHING_DEPTH:
                        self._prefetch_operands(call.moved(addresses, first), channel)
                    self._add(tile, first, lefts, weights, upcoming)
                    for is_last in either(turn == passes - 1) if passes > 1 else [True]:
                        if is_last:
                            self._finish(tile, first, call.moved(addresses, first), channel)
                        else:
                            tile.save(sums, panels.row_bytes)

    def _prefetch_operands(self, addresses: Sequence[Int], channel: Int) -> None:
        for row in range(self._panels.rows):
            for address, offset in itertools.product(self._call.moved(addresses, row)[1:], self._panels.offsets):
                prefetch(address + channel + offset)

    def _each_tile(self, count: Int) -> Iterator[tuple[Int, int, Int]]:
        return self._panels.each_tile(count)

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        panels = self._panels
        return panels.tile([[load(self._bias + channel + offset, panels.lanes) for offset in panels.offsets]] * height)

    def _add(self, tile: Tile, first: Int, lefts: Sequence[Part], weights: Int, upcoming: Int) -> None:
        done, row_bytes = 0, self._panels.row_bytes
        for left, pitch, columns in lefts:
            ahead = None if upcoming is None else upcoming + done * LINE_BYTES
            tile.add_product(left, pitch, weights + done * row_bytes, row_bytes, columns, upcoming=ahead)
            done += columns

    def _result(self, total: Value, row: Int, offset: Int) -> Value:
        return total

    def _finish(self, tile: Tile, first: Int, addresses: Sequence[Int], channel: Int) -> None:
        call, panels = self._call, self._panels
        if tile.height == 1 or call.layer.epilogue.instructions <= _UNROLLED_INSTRUCTIONS:
            rows = [call.moved(addresses, row) for row in range(tile.height)]
            for offset, column in zip(panels.offsets, zip(*tile.values)):
                at = channel + offset
                for index, (total, row) in enumerate(zip(column, rows)):
                    call.store_result(self._result(total, first + index, at), row, at)
            return
        # A long epilogue is written once for a row, which keeps the code small and quick to compile.
        tile.save(saved := stack(tile.height * panels.row_bytes), panels.row_bytes)
        most = _IN_STEP * call.target.registers // 32
        whole = (rows for rows in range(2, tile.height) if not tile.height % rows and rows * panels.vectors <= most)
        together = max(whole, default=1) if panels.lanes == call.target.lanes else 1
        for start in loop(0, tile.height, together):
            results = []
            for index in (start + row for row in range(together)):
                row = call.moved(addresses, index)
                for vector, offset in enumerate(panels.offsets):
                    total = load(saved + index * panels.row_bytes + vector * panels.lanes * FLOAT_BYTES, panels.lanes)
                    results.append((self._result(total, first + index, channel + offset), row, channel + offset))
            call.store_results(results)
