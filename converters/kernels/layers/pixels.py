"""Layers that treat each pixel alone, or only move pixels and channels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from converters.graph.formulas import Size
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    at_most,
    choose,
    clamp,
    fma,
    load,
    load_repeated,
    loop,
    on_floats,
    pick,
    shuffle,
    store,
    whole_part,
)
from converters.kernels.layers.layer import Call, Layer, Read, copy


@dataclass(eq=False)
class Elementwise(Layer):
    """Only an epilogue. Its tensors may have one row, one column or one channel, or be spread over several pixels.

    A read of more channels than the output has is spread as by DepthToSpace, and any other by repeating its pixels.
    """

    def sizes_to_check(self) -> Iterator[tuple[Size, Size, bool, str]]:
        for read in self.reads:
            for size, other in zip(read.tensor.sizes[1:], self.output.sizes[1:]):
                yield size * _spread(read), other, True, "the operands' sizes do not broadcast"

    def write(self, call: Call) -> None:
        for row, image, y in call.each_row():
            target = call.output.row(row)
            starts = {read: self._row_start(call, read, image, y) for read in self.reads}
            steps = {read: choose(call[read].width > 1, read.tensor.pixel_bytes, 0) for read in self.reads}
            for x in loop(0, call.output.width):
                pixels = {read: starts[read] + self._column(read, x, steps[read]) for read in self.reads}
                self._write_pixel(call, pixels, target + x * self.output.pixel_bytes)

    def _write_pixel(self, call: Call, pixels: dict[Read, Int], target: Int) -> None:
        for offset in call.each_vector():

            def operand(read: Read, offset: Int = offset) -> Value:
                if read.count == 1:
                    return load_repeated(pixels[read], call.lanes)
                return load(pixels[read] + offset, call.lanes)

            store(target + offset, call.finish(None, [offset], operand))

    def _row_start(self, call: Call, read: Read, image: Int, y: Int) -> Int:
        rows, spread = call[read], _spread(read)
        start = rows.row(image * rows.height + at_most(y // spread, rows.height - 1))
        return start + y % spread * (spread * self._cell_bytes(read)) if self._cell_bytes(read) else start

    def _column(self, read: Read, x: Int, step: Int) -> Int:
        offset = x // _spread(read) * step
        return offset + x % _spread(read) * self._cell_bytes(read) if self._cell_bytes(read) else offset

    def _cell_bytes(self, read: Read) -> int:
        return self.output.channels * FLOAT_BYTES if read.count > self.output.channels else 0


def _spread(read: Read) -> int:
    assert read.rows is not None
    return read.rows.spread


@dataclass(eq=False)
class Arrange(Layer):
    """Puts channels of any tensors in any order: for each, the index of its source and its place there.

    A source whose rows are None has the same pixels in another height and width.
    """

    origins: list[tuple[int, int]]

    def sizes_to_check(self) -> Iterator[tuple[Size, Size, bool, str]]:
        yield from super().sizes_to_check()
        source = self.sources[0].tensor
        yield (
            source.height * source.width,
            self.output.height * self.output.width,
            False,
            "the new shape has another size",
        )

    def write(self, call: Call) -> None:
        for row, image, y in call.each_row():
            target, width = call.output.row(row), call.output.width
            starts = [
                call[read].row(row)
                if read.rows
                else call[read].row(image * call[read].height) + y * width * read.tensor.pixel_bytes
                for read in self.sources
            ]
            for x in loop(0, width):
                pixels = [start + x * read.tensor.pixel_bytes for start, read in zip(starts, self.sources)]
                self._write_pixel(call, pixels, target + x * self.output.pixel_bytes)

    def _write_pixel(self, call: Call, pixels: list[Int], target: Int) -> None:
        runs = itertools.groupby(enumerate(self.origins), lambda item: (item[1][0], item[1][1] - item[0]))
        runs_found = [(source, shift, [index for index, _ in members]) for (source, shift), members in runs]
        if len(runs_found) <= 2 * len(call.vector_offsets()):
            for source, shift, members in runs_found:
                address = pixels[source] + (members[0] + shift) * FLOAT_BYTES
                copy(target + members[0] * FLOAT_BYTES, address, len(members), call.target.lanes)
            return
        for offset in call.vector_offsets():
            loaded: dict[tuple[int, int], Value] = {}
            lanes = []
            for source, channel in self.origins[offset // FLOAT_BYTES :][: call.lanes]:
                width = min(self.sources[source].count, call.target.lanes)
                start = min(channel - channel % width, self.sources[source].count - width)
                if (source, start) not in loaded:
                    loaded[source, start] = load(pixels[source] + start * FLOAT_BYTES, width)
                lanes.append((loaded[source, start], channel - start))
            store(target + offset, pick(lanes))


@dataclass(eq=False)
class Transpose(Layer):
    """Between pixels and planes. The side in planes is [batch, channels, height, width], outside the region."""

    to_planes: bool

    def write(self, call: Call) -> None:
        (read,) = self.sources
        planes, pixels = (call.output, call[read]) if self.to_planes else (call[read], call.output)
        pitch = (read.tensor if self.to_planes else self.output).pixel_bytes
        plane_bytes, group = planes.height * planes.width * FLOAT_BYTES, call.target.lanes
        call.cycles *= 3
        for row, count in call.each_stretch([read], within_images=True):
            image, y = planes.slot(row) // planes.height, row % planes.height
            first_plane = planes.base + image * (read.count * plane_bytes) + y * planes.width * FLOAT_BYTES
            first_pixel, grouped = pixels.row(row), choose(count < group, 0, count)
            for offset in call.each_vector():
                plane = first_plane + offset // FLOAT_BYTES * plane_bytes
                for start, stop, size in ((0, grouped, group), (grouped, count, 1)):
                    for index in loop(start, stop, size):
                        first = at_most(index, count - size)
                        in_planes = [plane + first * FLOAT_BYTES + k * plane_bytes for k in range(call.lanes)]
                        self._move(in_planes, first_pixel + first * pitch + offset, pitch, size)

    def _move(self, planes: list[Int], pixel: Int, pitch: int, count: int) -> None:
        channels = len(planes)
        # Pixels that touch are moved in whole vectors.
        width, step = (
            (count, count * FLOAT_BYTES) if pitch == channels * FLOAT_BYTES and channels < 5 else (channels, pitch)
        )
        pixels = [pixel + index * step for index in range(count * channels // width)]
        sources, targets = (pixels, planes) if self.to_planes else (planes, pixels)
        vectors = [load(address, width if self.to_planes else count) for address in sources]
        shape = (count, channels) if self.to_planes else (channels, count)
        for address, vector in zip(targets, transposed(vectors, shape, len(targets))):
            store(address, vector)


def transposed(vectors: list[Value], shape: tuple[int, int], count: int) -> list[Value]:
    """The vectors hold a matrix row by row. Its transpose comes back in `count` vectors."""
    side = 1 << (max(shape) - 1).bit_length()
    if min(shape) < 5:
        order = np.arange(shape[0] * shape[1]).reshape(shape).T.reshape(count, -1)
        return [pick([(vectors[k // vectors[0].lanes], k % vectors[0].lanes) for k in row]) for row in order]
    # Zipping the first half of the rows with the second, once for each bit of the side, transposes a square.
    rows = [shuffle(vectors[k % shape[0]], None, [lane % shape[1] for lane in range(side)]) for k in range(side)]
    zipped = [lane // 2 + lane % 2 * side for lane in range(2 * side)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :])
        rows = [shuffle(one, other, zipped[start : start + side]) for one, other in pairs for start in (0, side)]
    return [shuffle(row, None, range(shape[0])) for row in rows[:count]]


@dataclass(eq=False)
class Blend(Layer):
    """Bilinear resizing. The second source says where each row samples the first, and the third each column."""

    TAKES_EPILOGUE = True

    def sizes_to_check(self) -> Iterator[tuple[Size, Size, bool, str]]:
        return iter(())

    def write(self, call: Call) -> None:
        read, *positions = self.sources
        source, pitch = call[read], read.tensor.pixel_bytes
        call.cycles = 2 * call.cycles + 8

        def around(axis: int, index: Int, size: Int) -> tuple[Int, Int, Value]:
            return neighbours(load(call[positions[axis]].base + index * FLOAT_BYTES, 1), size, call.lanes)

        for row, image, y in call.each_row():
            *ys, down = around(0, y, source.height)
            starts, results = [source.row(image * source.height + k) for k in ys], call.pixel_addresses(row)
            for x in loop(0, call.output.width):
                *xs, right = around(1, x, source.width)
                corners, addresses = [[start + k * pitch for k in xs] for start in starts], call.moved(results, x)
                for offset in call.each_vector():
                    sides = [mixed([load(at + offset, call.lanes) for at in pair], right) for pair in corners]
                    call.store_result(mixed(sides, down), addresses, offset)


def neighbours(position: Value, size: Int, lanes: int) -> tuple[Int, Int, Value]:
    """The two pixels around a position, and the second one's share."""
    position = choose(position > 0.0, at_most(position, 2.0**40), 0.0)
    below = on_floats("floor", position)
    first = clamp(whole_part(below), 0, size - 1)
    return first, at_most(first + 1, size - 1), shuffle(position - below, None, [0] * lanes)


def mixed(pair: list[Value], share: Value) -> Value:
    return fma(pair[1], share, pair[0] * (1.0 - share))
