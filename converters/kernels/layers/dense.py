"""Dense convolutions and linear layers: each pixel's window, times a matrix."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Variable,
    at_most,
    choose,
    clamp,
    either,
    loop,
    repeat,
    round_up,
)
from converters.kernels.layers.integer import integer_product
from converters.kernels.layers.layer import Call, Layer, Slide, copy, fill, likely
from converters.kernels.layers.paired import paired_product
from converters.kernels.layers.product import CHUNK_BYTES, Product, passes_for, row_pitch
from converters.kernels.layers.rounding import Grid, rounding_for
from converters.kernels.layers.tiles import DoubledPanels, Panels

_COPIED_BYTES = 16 * 1024  # Of windows, where the weights are few enough to be read again for each such chunk.
_FEW_WEIGHTS_BYTES = 48 * 1024
_MIN_PADDED_WIDTH = 40


@dataclass(eq=False)
class Dense(Layer):
    """`kernel` is [height, width, the channels of all the sources, outputs]."""

    kernel: np.ndarray
    bias: np.ndarray
    columns: Slide
    grid: Grid | None = None
    TAKES_EPILOGUE = HAS_INTEGER_FORMS = True

    @property
    def is_pointwise(self) -> bool:
        return self.columns == self.sources[0].rows == Slide() and self.output.sizes == self.sources[0].tensor.sizes

    @property
    def _depth(self) -> int:
        return self.kernel[..., 0].size

    def write(self, call: Call) -> None:
        matrix = self.kernel.reshape(-1, self.kernel.shape[-1])
        if self.is_pointwise:
            write, counts = self._write_in_place, [read.count for read in self.sources]
        elif self._suits_padded_rows():
            write, counts = self._write_with_padded_rows, [len(matrix) // len(self.kernel)] * len(self.kernel)
        else:
            write, counts = self._write_with_copied_windows, [len(matrix)]
        if rounding := rounding_for(call, matrix[None], counts, self.grid):
            write(call, integer_product(call, rounding, self.bias))
        elif paired := paired_product(call, matrix, self.bias):
            (write if self.is_pointwise else self._write_with_copied_windows)(call, paired)
        else:
            passes = 1 if counts[1:] else passes_for(len(matrix))
            doubled = DoubledPanels.if_better(len(self.bias), counts, call.target) if passes == 1 else None
            panels = doubled or Panels.for_columns(len(self.bias), call.target)
            write(call, Product(call, matrix, self.bias, panels, passes))

    def _suits_padded_rows(self) -> bool:
        """Each row meets all the weights, and ends in a tile that is partly wasted."""
        is_wide = likely(self.output.width) >= _MIN_PADDED_WIDTH
        return is_wide and self.kernel.nbytes <= _FEW_WEIGHTS_BYTES and self.columns.dilation == 1 < self.columns.size

    def _write_with_padded_rows(self, call: Call, product: Product) -> None:
        """In a padded copy of a row, each window's pixels lie together, so the windows need no copies of their own."""
        rows, columns, pixel_bytes = self.sources[0].rows, self.columns, self.kernel.shape[2] * FLOAT_BYTES
        assert rows is not None
        source = call[self.sources[0]]
        budget = _COPIED_BYTES * columns.size // columns.stride * product.depth // self._depth
        pitch = round_up((product.most_rows(budget) * columns.stride + columns.size) * pixel_bytes, LINE_BYTES)
        padded, step = call.scratch(rows.size * pitch), product.chunk(call.output.width, budget)
        call.cycles += rows.size * columns.stride * pixel_bytes / LINE_BYTES
        for row, image, y in call.each_row():
            for first in loop(0, call.output.width, step):
                count, left = at_most(step, call.output.width - first), first * columns.stride - columns.before
                length = (count - 1) * columns.stride + columns.size
                for tap_row in loop(0, rows.size):
                    above = y * rows.stride - rows.before + tap_row * rows.dilation
                    start = choose((above >= 0) & (above < source.height), clamp(-left, 0, length), length)
                    stop, target = clamp(source.width - left, start, length), padded + tap_row * pitch
                    fill(target, start * pixel_bytes, call.target.lanes)
                    self._copy_pixels(
                        call, image * source.height + above, left + start, stop - start, target + start * pixel_bytes
                    )
                    fill(target + stop * pixel_bytes, (length - stop) * pixel_bytes, call.target.lanes)
                depth = self._depth // rows.size
                parts = [(padded + index * pitch, columns.stride * pixel_bytes, depth) for index in range(rows.size)]
                product.write(parts, count, call.moved(call.pixel_addresses(row), first))

    def _copy_pixels(self, call: Call, row: Int, x: Int, count: Int, target: Int) -> None:
        """All the sources' channels, with no gaps."""
        pixel_bytes = self.kernel.shape[2] * FLOAT_BYTES
        starts = [call[read].row(row) + x * read.tensor.pixel_bytes for read in self.sources]
        if [read.tensor.pixel_bytes for read in self.sources] == [pixel_bytes]:
            fill(target, count * pixel_bytes, call.target.lanes, starts[0])
            return
        for index in loop(0, count):
            place = target + index * pixel_bytes
            for read, start in zip(self.sources, starts):
                copy(place, start + index * read.tensor.pixel_bytes, read.count, call.target.lanes)
                place += read.count * FLOAT_BYTES

    def _write_in_place(self, call: Call, product: Product) -> None:
        for row, pixels in call.each_stretch(self.reads):
            starts, addresses = [call[read].row(row) for read in self.sources], call.pixel_addresses(row)
            step = product.chunk(pixels)
            for first in loop(0, pixels, step):
                pitches = [read.tensor.pixel_bytes for read in self.sources]
                parts = [
                    (start + first * pitch, pitch, read.count)
                    for start, pitch, read in zip(starts, pitches, self.sources)
                ]
                product.write(parts, at_most(step, pixels - first), call.moved(addresses, first))

    def _write_with_copied_windows(self, call: Call, product: Product) -> None:
        budget = _COPIED_BYTES if self.kernel.nbytes <= _COPIED_BYTES else CHUNK_BYTES
        budget, pitch = budget * product.depth // self._depth, row_pitch(self._depth)
        windows = call.scratch(product.most_rows(budget) * pitch)
        zeros = call.constant(np.zeros(max(read.count for read in self.sources)))
        call.cycles += self._depth / call.target.lanes + self.kernel.shape[0]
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
                product.write([(windows, pitch, self._depth)], count, call.moved(addresses, first), is_copy=True)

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
