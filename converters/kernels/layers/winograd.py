"""3x3 convolutions by Winograd's F(2x2, 3x3): 16 products for four pixels, where the direct way takes 36.

Larger tiles would save more, but only in this one does no pixel take part in a result that its window does not reach.
So an outlier, or a NaN, spoils no more than it does in Paddle.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from converters.kernels.arithmetic import FLOATS
from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    WORD_BYTES,
    Int,
    Value,
    Variable,
    at_most,
    ceiling,
    choose,
    floats,
    load,
    load_word,
    loop,
    repeat,
    round_up,
    store,
    when,
)
from converters.kernels.layers.layer import Call, Layer
from converters.kernels.layers.product import row_pitch
from converters.kernels.layers.rounding import NOTE_BYTES, rounding_for
from converters.kernels.layers.tiles import DoubledPanels, Panels, upcoming_weights

_KERNEL_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_PRODUCTS = 16
_CHUNK_BYTES = 256 * 1024
_FEW_WEIGHTS_BYTES = 320 * 1024  # These stay in the cache, so a small chunk costs nothing.
_SMALL_CHUNK_TILES, _LARGE_CHUNK_TILES = 2, 9


def _transformed(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _restored(m: Sequence[Value]) -> list[Value]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


@dataclass(eq=False)
class Winograd(Layer):
    """`kernel` is [3, 3, the channels of all the sources, outputs]. Stride and dilation are 1."""

    kernel: np.ndarray
    bias: np.ndarray
    left_padding: int
    TAKES_EPILOGUE = HAS_INTEGER_FORMS = True
    ROW_STEP = 2

    def write(self, call: Call) -> None:
        _Writer(self, call).write()


class _Writer:
    """Works through chunks of 2x2 cells. Their transforms, and then their products, lie in 16 matrices."""

    def __init__(self, layer: Winograd, call: Call) -> None:
        self._layer, self._call, self._depth = layer, call, layer.kernel.shape[2]
        matrices = np.tensordot(
            np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM), layer.kernel.reshape(9, self._depth, -1), 1
        ).astype(np.float32)
        # In int8 the transforms would lose too many digits, and leave little time to save.
        call.precision = call.precision.replace("int8", "int16")
        self._rounding = rounding_for(call, matrices, [self._depth])
        if self._rounding:
            matrices = self._rounding.weights().view(np.float32)[..., 0]
        self._words = matrices.shape[1]
        doubled = DoubledPanels.if_better(len(layer.bias), [self._words], call.tile_target)
        self._panels = panels = doubled or Panels.for_columns(len(layer.bias), call.tile_target)
        self._bias, self._weights = call.constant(layer.bias), call.constant(panels.pack(matrices))
        self._zeros = call.constant(np.zeros(self._depth))
        self._has_few_weights = matrices.nbytes <= _FEW_WEIGHTS_BYTES
        self._pitch = round_up(self._words * FLOAT_BYTES, LINE_BYTES)
        tiles = max(_CHUNK_BYTES // (_PRODUCTS * self._pitch * panels.rows), _LARGE_CHUNK_TILES)
        self._most = (_SMALL_CHUNK_TILES if self._has_few_weights else tiles) * panels.rows
        # An odd number of lines apart, or the 16 would compete for one set of the cache.
        self._inputs_apart = self._most * self._pitch | LINE_BYTES
        self._products_apart = round_up(self._most * panels.row_bytes, LINE_BYTES) | LINE_BYTES
        self._inputs, self._products = (
            call.scratch(_PRODUCTS * size) for size in (self._inputs_apart, self._products_apart)
        )
        # For each of a cell's rows: how many of its pixels are wanted, and their addresses.
        self._note_bytes = (2 + len(call.epilogue_reads)) * WORD_BYTES
        self._notes = call.scratch(self._most * 2 * self._note_bytes)
        call.blocks = panels.count
        call.cycles += self._depth * 8 / call.target.lanes
        if self._rounding:
            self._cell = call.scratch(_PRODUCTS * row_pitch(self._depth))
            self._scales = call.scratch(self._most * _PRODUCTS * NOTE_BYTES)
            call.cycles += 4 * self._rounding.cycles
        else:
            call.cycles += 2 * self._depth * panels.count * panels.vectors

    def write(self) -> None:
        call, panels = self._call, self._panels
        height, across = call.output.height, ceiling(call.output.width, 2)

        def pair_of(row: Int) -> Int:
            return row // height * ceiling(height, 2) + row % height // 2

        first_cell, cell_stop = pair_of(call.first_row) * across, (pair_of(call.row_stop - 1) + 1) * across
        cells = cell_stop - first_cell
        step = round_up(ceiling(cells, ceiling(cells, self._most)), panels.rows)
        for start in loop(first_cell, cell_stop, step):
            # A last chunk of most of a tile starts early, since a whole tile is quicker than its rows one by one.
            is_worth_a_tile = (cells >= panels.rows) & ((cell_stop - start) * 3 > panels.rows)
            first = choose(is_worth_a_tile, at_most(start, cell_stop - panels.rows), start)
            count, done = at_most(step, cell_stop - first), Variable(0)
            with repeat() as only_while:
                only_while(done.value < count)
                pair, cell = (first + done.value) // across, (first + done.value) % across
                run = at_most(count - done.value, across - cell)
                self._transform(pair // ceiling(height, 2), pair % ceiling(height, 2) * 2, cell, run, done.value)
                done.value += run
            for panel in loop(call.first_block, call.block_stop) if panels.count > 1 else [0]:
                self._multiply(panel, count)
                self._restore(panels.start(panel), count)

    def _transform(self, image: Int, y: Int, first_cell: Int, count: Int, place: Int) -> None:
        """A row that this call does not want may read stale rows, but no other row's result uses them."""
        call, sources = self._call, self._layer.sources
        assert sources[0].rows is not None
        height, width = call[sources[0]].height, call[sources[0]].width
        top, row = y - sources[0].rows.before, image * call.output.height + y
        starts = [[call[read].row(image * height + top + k) for k in range(4)] for read in sources]
        has_row = [(top + k >= 0) & (top + k < height) for k in range(4)]
        is_wanted = [row >= call.first_row, (row + 1 < call.row_stop) & (y + 1 < call.output.height)]
        results = [call.pixel_addresses(row + k) for k in range(2)]
        for index in loop(0, count):
            x, note = (first_cell + index) * 2, self._notes + (place + index) * (2 * self._note_bytes)
            for k in range(2):
                words = [choose(is_wanted[k], call.output.width - x, 0), *call.moved(results[k], x)]
                for position, word in enumerate(words):
                    store(note + k * self._note_bytes + position * WORD_BYTES, word)
            columns = [x + (k - self._layer.left_padding) for k in range(4)]
            has_column = [(column >= 0) & (column < width) for column in columns]
            inputs = self._inputs + (place + index) * self._pitch
            target, apart = (self._cell, row_pitch(self._depth)) if self._rounding else (inputs, self._inputs_apart)
            for read, rows in zip(sources, starts):
                pixels = [
                    [
                        choose(a & b, start + column * read.tensor.pixel_bytes, self._zeros)
                        for column, b in zip(columns, has_column)
                    ]
                    for start, a in zip(rows, has_row)
                ]
                self._transform_cell(pixels, read.count, target, apart)
                target += read.count * FLOAT_BYTES
            if self._rounding:
                parts, scales = [(self._cell, apart, self._depth)], self._scale_of(place + index, 0)
                self._rounding.write(parts, _PRODUCTS, inputs, self._inputs_apart, scales)

    def _scale_of(self, cell: Int, matrix: Int) -> Int:
        return self._scales + (cell * _PRODUCTS + matrix) * NOTE_BYTES

    def _transform_cell(self, pixels: list[list[Int]], channels: int, target: Int, apart: int) -> None:
        lanes = min(channels, self._call.target.lanes)
        for start in loop(0, channels * FLOAT_BYTES, lanes * FLOAT_BYTES):
            offset = at_most(start, (channels - lanes) * FLOAT_BYTES) if channels % lanes else start
            along_rows = [_transformed([load(pixel + offset, lanes) for pixel in row]) for row in pixels]
            for column, values in enumerate(zip(*along_rows)):
                for row, value in enumerate(_transformed(values)):
                    store(target + offset + (4 * row + column) * apart, value)

    def _multiply(self, panel: Int, count: Int) -> None:
        panels = self._panels
        for matrix in loop(0, _PRODUCTS):
            weights = self._weights + (panel * _PRODUCTS + matrix) * (self._words * panels.row_bytes)
            for first, height, place in panels.each_tile(count):
                zeros = [[floats(panels.lanes, 0)] * panels.vectors] * height
                tile = panels.tile(zeros, self._rounding.arithmetic if self._rounding else FLOATS)
                upcoming = (
                    None if self._has_few_weights else upcoming_weights(panels, weights, self._words, place, height)
                )
                left = self._inputs + matrix * self._inputs_apart + first * self._pitch
                tile.add_product(left, self._pitch, weights, panels.row_bytes, self._words, upcoming=upcoming)
                products = self._products + matrix * self._products_apart + first * panels.row_bytes
                for row, totals in enumerate(tile.values):
                    for vector, (total, offset) in enumerate(zip(totals, panels.offsets)):
                        if self._rounding:
                            note, column = self._scale_of(first + row, matrix), panels.start(panel) + offset
                            total = self._rounding.result(total, note, column, floats(panels.lanes, 0), matrix)
                        store(products + row * panels.row_bytes + vector * panels.lanes * FLOAT_BYTES, total)

    def _restore(self, channel: Int, count: Int) -> None:
        call, panels = self._call, self._panels
        for cell in loop(0, count):
            notes = [self._notes + (cell * 2 + k) * self._note_bytes for k in range(2)]
            words = [[load_word(note + at) for at in range(0, self._note_bytes, WORD_BYTES)] for note in notes]
            for vector in loop(0, panels.row_bytes, panels.lanes * FLOAT_BYTES):
                offset = channel + at_most(vector, panels.offsets[-1])
                source, bias = (
                    self._products + cell * panels.row_bytes + vector,
                    load(self._bias + offset, panels.lanes),
                )
                products = [
                    [load(source + (4 * row + column) * self._products_apart, panels.lanes) for row in range(4)]
                    for column in range(4)
                ]
                for (wanted, *addresses), values in zip(words, zip(*map(_restored, products))):
                    for x, value in enumerate(_restored(values)):
                        with when(wanted > x):
                            call.store_result(value + bias, call.moved(addresses, x), offset)
