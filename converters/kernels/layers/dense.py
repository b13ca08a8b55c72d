"""Dense convolutions and linear layers: each pixel's window, times a matrix."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Variable,
    at_most,
    ceiling,
    choose,
    either,
    load,
    loop,
    repeat,
    round_up,
    stack,
    when,
)
from converters.kernels.layers.layer import Call, Layer, Slide, copy
from converters.kernels.layers.products import Panels, Tile, upcoming_weights

_CHUNK_BYTES = 192 * 1024  # Of pixels that meet every panel in turn, and so should stay in the cache.
_COPIED_BYTES = 16 * 1024  # Of windows, where the weights are few enough to be read again for each such chunk.
_MIN_CHUNK_TILES = 10
_MAX_DEPTH = 1024  # A deeper panel would crowd the pixels out of the cache, so it goes in several passes.
_PREFETCHED_BYTES = 128 * 1024
_UNROLLED_INSTRUCTIONS = 8

Part = tuple[Int, int, int]  # Of the left matrix: its address, the bytes between its rows, and its columns.


@dataclass(eq=False)
class Dense(Layer):
    """`kernel` is [height, width, the channels of all the sources, outputs]."""

    kernel: np.ndarray
    bias: np.ndarray
    columns: Slide
    TAKES_EPILOGUE = True

    @property
    def is_pointwise(self) -> bool:
        return self.columns == self.sources[0].rows == Slide() and self.output.sizes == self.sources[0].tensor.sizes

    def write(self, call: Call) -> None:
        product = _Product(call, self.kernel.reshape(-1, self.kernel.shape[-1]), self.bias)
        if self.is_pointwise:
            self._write_in_place(call, product)
        else:
            self._write_with_copied_windows(call, product)

    def _write_in_place(self, call: Call, product: _Product) -> None:
        for row, pixels in call.each_stretch(self.reads):
            starts, addresses = [call[read].row(row) for read in self.sources], call.pixel_addresses(row)
            step = product.chunk(pixels, _CHUNK_BYTES)
            for first in loop(0, pixels, step):
                pitches = [read.tensor.pixel_bytes for read in self.sources]
                parts = [
                    (start + first * pitch, pitch, read.count)
                    for start, pitch, read in zip(starts, pitches, self.sources)
                ]
                product.write(parts, at_most(step, pixels - first), call.moved(addresses, first))

    def _write_with_copied_windows(self, call: Call, product: _Product) -> None:
        budget = _COPIED_BYTES if self.kernel.nbytes <= _COPIED_BYTES else _CHUNK_BYTES
        pitch = round_up(product.depth * FLOAT_BYTES, LINE_BYTES) | LINE_BYTES  # An odd number of lines.
        windows = call.scratch(product.most_rows(budget) * pitch)
        zeros = call.constant(np.zeros(max(read.count for read in self.sources)))
        call.cycles += product.depth / call.target.lanes + self.kernel.shape[0]
        for row, pixels in call.each_stretch(call.epilogue_reads):
            addresses, step = call.pixel_addresses(row), product.chunk(pixels, budget)
            for first in loop(0, pixels, step):
                count, done = at_most(step, pixels - first), Variable(0)
                with repeat() as only_while:
                    only_while(done.value < count)
                    width, pixel = call.output.width, first + done.value
                    run = at_most(count - done.value, width - pixel % width)
                    target = windows + done.value * pitch
                    self._copy_windows(call, row + pixel // width, pixel % width, run, target, pitch, zeros)
                    done.value += run
                product.write([(windows, pitch, product.depth)], count, call.moved(addresses, first))

    def _copy_windows(self, call: Call, row: Int, x: Int, count: Int, target: Int, pitch: int, zeros: Int) -> None:
        """For `count` pixels of one row."""
        rows, columns, channels = self.sources[0].rows, self.columns, self.kernel.shape[2]
        assert rows is not None
        height, width = call[self.sources[0]].height, call[self.sources[0]].width
        image, top = row // call.output.height, row % call.output.height * rows.stride - rows.before
        firsts = list(itertools.accumulate((read.count * FLOAT_BYTES for read in self.sources), initial=0))
        is_one_run = columns.dilation == 1 and [read.tensor.pixel_bytes for read in self.sources] == firsts[-1:]
        for tap_row in loop(0, rows.size):
            y = top + tap_row * rows.dilation
            is_inside = (y >= 0) & (y < height)
            starts = [call[read].row(image * height + y) for read in self.sources]
            for index in loop(0, count):
                window = target + index * pitch + tap_row * (columns.size * channels * FLOAT_BYTES)
                left = (x + index) * columns.stride - columns.before
                is_whole = is_inside & (left >= 0) & (left + columns.reach <= width)
                for at_once in either(is_whole) if is_one_run else [False]:
                    if at_once:
                        source = starts[0] + left * firsts[1]
                        copy(window, source, columns.size * channels, call.target.lanes)
                        continue
                    for tap in loop(0, columns.size):
                        column = left + tap * columns.dilation
                        is_pixel = is_inside & (column >= 0) & (column < width)
                        for read, start, first in zip(self.sources, starts, firsts):
                            source = choose(is_pixel, start + column * read.tensor.pixel_bytes, zeros)
                            copy(window + tap * firsts[-1] + first, source, read.count, call.target.lanes)


class _Product:
    def __init__(self, call: Call, matrix: np.ndarray, bias: np.ndarray) -> None:
        self._call, self.depth = call, len(matrix)
        self._panels = panels = Panels.for_columns(matrix.shape[1], call.target)
        self._bias, self._weights = call.constant(bias), call.constant(panels.pack(matrix))
        self._prefetches = matrix.nbytes >= _PREFETCHED_BYTES
        call.blocks = panels.count
        call.cycles += self.depth * panels.count * panels.vectors / 2

    def most_rows(self, budget: int) -> int:
        tiles = budget // (self.depth * FLOAT_BYTES * self._panels.rows)
        return max(tiles, _MIN_CHUNK_TILES) * self._panels.rows

    def chunk(self, pixels: Int, budget: int) -> Int:
        """How many pixels to take at a time: whole tiles, and about as many each time."""
        return round_up(ceiling(pixels, ceiling(pixels, self.most_rows(budget))), self._panels.rows)

    def write(self, parts: Sequence[Part], count: Int, addresses: Sequence[Int]) -> None:
        call, panels = self._call, self._panels
        fewest = ceiling(self.depth, _MAX_DEPTH)
        passes = next((n for n in range(fewest, 2 * fewest) if self.depth % n == 0), 1) if len(parts) == 1 else 1
        depth = self.depth // passes
        partial = call.scratch(self.most_rows(_CHUNK_BYTES) * panels.row_bytes if passes > 1 else 0)
        for panel in loop(call.first_block, call.block_stop) if panels.count > 1 else [0]:
            channel = panels.start(panel)
            for turn in loop(0, passes):
                weights = self._weights + (panel * passes + turn) * (depth * panels.row_bytes)
                for first, height, place in panels.each_tile(count):
                    tile = Tile(
                        [[load(self._bias + channel + offset, panels.lanes) for offset in panels.offsets]] * height
                    )
                    sums = partial + place * panels.row_bytes
                    if passes > 1:
                        with when(turn > 0):
                            tile.restore(sums, panels.row_bytes)
                    upcoming = upcoming_weights(panels, weights, depth, place, height) if self._prefetches else None
                    done = 0
                    for address, pitch, columns in parts:
                        left = address + first * pitch + turn * (depth * FLOAT_BYTES)
                        ahead = None if upcoming is None else upcoming + done * LINE_BYTES
                        right = weights + done * panels.row_bytes
                        tile.add_product(left, pitch, right, panels.row_bytes, columns // passes, upcoming=ahead)
                        done += columns
                    for is_last in either(turn == passes - 1) if passes > 1 else [True]:
                        if is_last:
                            self._finish(tile, height, call.moved(addresses, first), channel)
                        else:
                            tile.save(sums, panels.row_bytes)

    def _finish(self, tile: Tile, height: int, addresses: Sequence[Int], channel: Int) -> None:
        call, panels = self._call, self._panels
        if height == 1 or call.layer.epilogue.instructions <= _UNROLLED_INSTRUCTIONS:
            rows = [call.moved(addresses, row) for row in range(height)]
            for offset, column in zip(panels.offsets, zip(*tile.values)):
                for value, row in zip(column, rows):
                    call.store_result(value, row, channel + offset)
            return
        # A long epilogue is written once for a row, which keeps the code small and quick to compile.
        tile.save(saved := stack(height * panels.row_bytes), panels.row_bytes)
        for index in loop(0, height):
            row = call.moved(addresses, index)
            for vector, offset in enumerate(panels.offsets):
                value = load(saved + index * panels.row_bytes + vector * panels.lanes * FLOAT_BYTES, panels.lanes)
                call.store_result(value, row, channel + offset)
