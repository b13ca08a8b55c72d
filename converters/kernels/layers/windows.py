"""Depthwise convolutions and pools: each channel has its own window."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from converters.kernels.language import (
    FLOAT_BYTES,
    WORD_BYTES,
    Int,
    Value,
    Variable,
    as_floats,
    at_least,
    at_most,
    ceiling,
    choose,
    either,
    floats,
    fma,
    load,
    load_word,
    loop,
    shuffle,
    stack,
    store,
    when,
)
from converters.kernels.layers.layer import Call, Layer, Slide, likely

LOWEST = float(np.finfo(np.float32).min)
_MAX_SPAN = 12
_ROWS_TOGETHER = 4  # Their windows overlap, so what one fetches is in the nearest cache for the next.


@dataclass(eq=False)
class Window(Layer):
    """Makes a span of neighbouring pixels at a time, which share most of what they read."""

    columns: Slide
    TAKES_EPILOGUE = True

    def write(self, call: Call) -> None:
        (read,), columns = self.sources, self.columns
        source, rows, span = call[read], read.rows, self._span(call)
        assert rows is not None
        self._prepare(call)
        zeros = call.constant(np.zeros(read.count))
        call.cycles += len(call.vector_offsets()) * rows.size * columns.size * 0.6
        # For each row: its window's first row inside the image, its last, their addresses, and the results' addresses.
        note_bytes = (2 + rows.size + 1 + len(call.epilogue_reads)) * WORD_BYTES
        notes = stack(_ROWS_TOGETHER * note_bytes)
        for first_row in loop(call.first_row, call.row_stop, _ROWS_TOGETHER):
            count = at_most(call.row_stop - first_row, _ROWS_TOGETHER)
            for index in loop(0, count):
                self._note_row(call, first_row + index, notes + index * note_bytes)
            for x in loop(0, call.output.width, span):
                left, wanted = x * columns.stride - columns.before, call.output.width - x
                is_inside = (left >= 0) & (left + ((span - 1) * columns.stride + columns.reach) <= source.width)
                for is_plain in either(is_inside & (wanted >= span)):
                    edge = None if is_plain else _Edge(source.width, wanted, zeros)
                    for offset in call.each_vector():
                        for note in loop(notes, notes + count * note_bytes, note_bytes):
                            self._write_span(call, span, note, x, offset, edge)

    def _note_row(self, call: Call, row: Int, note: Int) -> None:
        source, rows = call[self.sources[0]], self.sources[0].rows
        assert rows is not None
        image, top = row // call.output.height, row % call.output.height * rows.stride - rows.before
        first = ceiling(at_least(-top, 0), rows.dilation)
        stop = at_most(ceiling(at_least(source.height - top, 0), rows.dilation), rows.size)
        for index, word in enumerate([first, stop, *(results := call.pixel_addresses(row))]):
            store(note + index * WORD_BYTES, word)
        for tap_row in loop(first, stop):
            start = source.row(image * source.height + top + tap_row * rows.dilation)
            store(note + (2 + len(results) + tap_row) * WORD_BYTES, start)

    def _write_span(self, call: Call, span: int, note: Int, x: Int, offset: Int, edge: _Edge | None) -> None:
        columns, pitch = self.columns, self.sources[0].tensor.pixel_bytes
        readers: dict[int, list[tuple[int, int]]] = {}  # For each column, the results and the taps that read it.
        for result, tap in np.ndindex(span, columns.size):
            readers.setdefault(result * columns.stride + tap * columns.dilation, []).append((result, tap))
        first, stop, *results = (load_word(note + at * WORD_BYTES) for at in range(3 + len(call.epilogue_reads)))
        starts, left = note + (2 + len(results)) * WORD_BYTES, x * columns.stride - columns.before
        totals = [Variable(initial) for initial in [self._initial(call, offset)] * span]
        for tap_row in loop(first, stop):
            start = load_word(starts + tap_row * WORD_BYTES) + (left * pitch + offset)
            for turn in self._turns():
                weights = self._weights(call, offset, tap_row, turn)
                for column in sorted(readers):
                    has_pixel = True if edge is None else (left + column >= 0) & (left + column < edge.width)
                    address = choose(has_pixel, start + column * pitch, edge and edge.zeros)
                    pixel = self._arranged(load(address, call.lanes), turn)
                    for result, tap in readers[column]:
                        totals[result].value = self._add(totals[result].value, pixel, weights[tap], has_pixel)
        addresses = call.moved(results, x)
        for index, total in enumerate(totals):
            with when(True if edge is None or not index else edge.wanted > index):
                column = left + index * columns.stride
                seen = (
                    columns.size if edge is None else at_most(column + columns.size, edge.width) - at_least(column, 0)
                )
                call.store_result(self._result(total.value, seen, stop - first), call.moved(addresses, index), offset)

    def _span(self, call: Call) -> int:
        width = likely(self.output.width)
        longest = min(_MAX_SPAN, max(call.target.registers - self.columns.size - 3, 4))
        if isinstance(self.output.width, int):
            return min(range(1, min(width, longest) + 1), key=lambda span: ceiling(width, span) * (span + 2))
        return min(8, longest)

    def _prepare(self, call: Call) -> None:
        pass

    def _turns(self) -> range:
        return range(1)

    def _initial(self, call: Call, offset: Int) -> Value:
        raise NotImplementedError

    def _weights(self, call: Call, offset: Int, tap_row: Int, turn: int) -> list[Value | None]:
        return [None] * self.columns.size

    def _arranged(self, pixel: Value, turn: int) -> Value:
        return pixel

    def _add(self, total: Value, pixel: Value, weight: Value | None, has_pixel: Value | bool) -> Value:
        raise NotImplementedError

    def _result(self, total: Value, columns_seen: Int, rows_seen: Int) -> Value:
        return total


@dataclass(frozen=True)
class _Edge:
    """What a span needs to know when it reaches past the image."""

    width: Int
    wanted: Int
    zeros: Int


@dataclass(eq=False)
class Depthwise(Window):
    """`kernel` is [height, width, members, channels]: each channel reads the members of its group.

    A group is narrower than a vector, and divides it.
    """

    kernel: np.ndarray
    bias: np.ndarray

    def _prepare(self, call: Call) -> None:
        # A vector's weights lie together, at a place in proportion to its offset. The last may need its own.
        starts = [offset // FLOAT_BYTES for offset in call.vector_offsets()]
        packed = np.stack([self.kernel[..., start : start + call.lanes] for start in starts]).swapaxes(2, 3)
        self._bias, self._packed = call.constant(self.bias), call.constant(packed)
        call.cycles += len(starts) * self.kernel[:, :, 1:, 0].size / 2

    def _turns(self) -> range:
        return range(self.kernel.shape[2])

    def _initial(self, call: Call, offset: Int) -> Value:
        return load(self._bias + offset, call.lanes)

    def _weights(self, call: Call, offset: Int, tap_row: Int, turn: int) -> list[Value | None]:
        (height, width, members, _), size = self.kernel.shape, call.lanes * FLOAT_BYTES
        row = self._packed + (ceiling(offset, size) * height + tap_row) * (members * width * size)
        return [load(row + (turn * width + tap) * size, call.lanes) for tap in range(width)]

    def _arranged(self, pixel: Value, turn: int) -> Value:
        members = self.kernel.shape[2]
        return (
            shuffle(pixel, None, [lane - lane % members + turn for lane in range(pixel.lanes)])
            if members > 1
            else pixel
        )

    def _add(self, total: Value, pixel: Value, weight: Value | None, has_pixel: Value | bool) -> Value:
        assert weight is not None
        return fma(pixel, weight, total)


@dataclass(eq=False)
class MaxPool(Window):
    def _initial(self, call: Call, offset: Int) -> Value:
        return floats(call.lanes, LOWEST)

    def _add(self, total: Value, pixel: Value, weight: Value | None, has_pixel: Value | bool) -> Value:
        return choose(has_pixel, larger(total, pixel), total)


@dataclass(eq=False)
class AveragePool(Window):
    counts_padding: bool

    def _initial(self, call: Call, offset: Int) -> Value:
        return floats(call.lanes, 0)

    def _add(self, total: Value, pixel: Value, weight: Value | None, has_pixel: Value | bool) -> Value:
        return total + pixel

    def _result(self, total: Value, columns_seen: Int, rows_seen: Int) -> Value:
        assert self.sources[0].rows is not None
        count = self.columns.size * self.sources[0].rows.size if self.counts_padding else columns_seen * rows_seen
        return total / as_floats(count, total.lanes)


def larger(so_far: Value, new: Value) -> Value:
    """As Paddle's pools have it, NaN and all."""
    return choose(so_far > new, so_far, new)
