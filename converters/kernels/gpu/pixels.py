"""Kernels in which each thread works alone: elementwise work, copies, resizing, pools and depthwise convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from converters.kernels.gpu.blocks import (
    GLOBAL,
    LANES,
    Block,
    VectorKernel,
    gathered,
    lane_of,
    load_channels,
    load_from,
    store_to,
)
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    as_floats,
    at_most,
    choose,
    floats,
    fma,
    loop,
    shuffle,
    when,
    whole_part,
)
from converters.kernels.layers.layer import Read, Slide
from converters.kernels.layers.pixels import Arrange, Blend, Elementwise, Transpose, mixed, neighbours
from converters.kernels.layers.windows import LOWEST, AveragePool, Depthwise, MaxPool, larger

_UNROLLED_TAPS = 25


class ElementwiseKernel(VectorKernel[Elementwise]):
    def write_vector(self, block: Block, pixel: Int, channel: Int) -> None:
        (image, y, x), channels = block.output.position(pixel), self.layer.output.channels

        def operand(read: Read) -> Value:
            assert read.rows is not None
            source, spread = block[read], read.rows.spread
            if read.tensor.sizes == self.layer.output.sizes and spread == 1:
                return load_channels(read, source.at(pixel), channel)
            row, column = at_most(y // spread, source.height - 1), at_most(x // spread, source.width - 1)
            address = source.at(source.number(image, row, column))
            if read.count <= channels:
                return load_channels(read, address, channel)
            cell = y % spread * spread + x % spread
            return load_channels(
                Read(read.tensor, read.first, channels), address + cell * (channels * FLOAT_BYTES), channel
            )

        block.finish(None, pixel, channel, operand)


class ArrangeKernel(VectorKernel[Arrange]):
    def write_vector(self, block: Block, pixel: Int, channel: Int) -> None:
        """A table says where each channel is. Floats hold its numbers exactly."""
        sources, places = (
            block.constant_channels(key, row, channel) for key, row in enumerate(np.array(self.layer.origins).T)
        )
        starts = [block[read].at(pixel) for read in self.layer.sources]

        def address(lane: int) -> Int:
            source, start = whole_part(lane_of(sources, lane, 1)), starts[0]
            for index, other in enumerate(starts[1:], 1):
                start = choose(source == index, other, start)
            return start + whole_part(lane_of(places, lane, 1)) * FLOAT_BYTES

        block.finish(gathered([address(lane) for lane in range(LANES)]), pixel, channel)


class TransposeKernel(VectorKernel[Transpose]):
    def pixel_and_channel(self, block: Block, item: Int) -> tuple[Int, Int]:
        """Neighbouring threads take neighbouring pixels, which lie together in the planes."""
        return item % block.output.pixels, item // block.output.pixels * LANES

    def write_vector(self, block: Block, pixel: Int, channel: Int) -> None:
        (read,) = self.layer.sources
        planes = block.output if self.layer.to_planes else block[read]
        area = planes.height * planes.width
        start = planes.base + (pixel // area * (read.count - 1) * area + pixel) * FLOAT_BYTES
        addresses = [start + at_most(channel + lane, read.count - 1) * area * FLOAT_BYTES for lane in range(LANES)]
        if not self.layer.to_planes:
            block.finish(gathered(addresses), pixel, channel)
            return
        vector = load_channels(read, block[read].at(pixel), channel)
        for lane, address in enumerate(addresses):
            with when(channel + lane < read.count):
                store_to(GLOBAL, address, lane_of(vector, lane, 1))


class BlendKernel(VectorKernel[Blend]):
    def write_vector(self, block: Block, pixel: Int, channel: Int) -> None:
        (read, rows, columns), (image, y, x) = self.layer.sources, block.output.position(pixel)
        source = block[read]
        *ys, down = neighbours(load_from(GLOBAL, block[rows].at(y), 1), source.height, LANES)
        *xs, right = neighbours(load_from(GLOBAL, block[columns].at(x), 1), source.width, LANES)
        corners = [[load_channels(read, source.at(source.number(image, i, k)), channel) for k in xs] for i in ys]
        block.finish(mixed([mixed(pair, right) for pair in corners], down), pixel, channel)


class WindowKernel(VectorKernel[Depthwise | MaxPool | AveragePool]):
    def write_vector(self, block: Block, pixel: Int, channel: Int) -> None:
        layer, (read,) = self.layer, self.layer.sources
        assert read.rows is not None
        if isinstance(layer, Depthwise):
            total = Variable(block.constant_channels("bias", layer.bias, channel))
        else:
            total = Variable(floats(LANES, LOWEST if isinstance(layer, MaxPool) else 0))
        seen = Variable(0)
        for tap, is_inside, address in self._each_tap(block, pixel, read.rows):
            if isinstance(layer, Depthwise):
                weights = block.constant("kernel", layer.kernel) + channel * FLOAT_BYTES
                members = self._members(layer, address, channel)
                for turn, member in enumerate(members):
                    weight = load_from(
                        GLOBAL, weights + (tap * len(members) + turn) * (self.vectors * LANES * FLOAT_BYTES)
                    )
                    total.value = fma(choose(is_inside, member, 0.0), weight, total.value)
                continue
            value = load_channels(read, address, channel)
            combined = larger(total.value, value) if isinstance(layer, MaxPool) else total.value + value
            total.value, seen.value = choose(is_inside, combined, total.value), seen.value + choose(is_inside, 1, 0)
        if isinstance(layer, AveragePool):
            total.value /= as_floats(read.rows.size * layer.columns.size if layer.counts_padding else seen.value, LANES)
        block.finish(total.value, pixel, channel)

    def _each_tap(self, block: Block, pixel: Int, rows: Slide) -> Iterator[tuple[Int, Value, Int]]:
        """Its number, whether it is inside the image, and an address that is safe to read either way."""
        source, columns, (image, y, x) = block[self.layer.sources[0]], self.layer.columns, block.output.position(pixel)
        top, left = y * rows.stride - rows.before, x * columns.stride - columns.before
        corner = source.at(source.number(image, top, left))
        for i in range(rows.size) if rows.size * columns.size <= _UNROLLED_TAPS else loop(0, rows.size):
            has_row = (top + i * rows.dilation >= 0) & (top + i * rows.dilation < source.height)
            start = corner + i * rows.dilation * source.width * source.pitch
            for k in range(columns.size):
                is_inside = has_row & (left + k * columns.dilation >= 0) & (left + k * columns.dilation < source.width)
                address = choose(is_inside, start + k * columns.dilation * source.pitch, source.base)
                yield i * columns.size + k, is_inside, address

    def _members(self, layer: Depthwise, pixel: Int, channel: Int) -> list[Value]:
        """For each turn, the member of its group that each of the four channels reads."""
        (read,), count = layer.sources, layer.kernel.shape[2]
        if count <= LANES:
            vector = load_channels(read, pixel, channel)
            return [shuffle(vector, None, [k - k % count + turn for k in range(LANES)]) for turn in range(count)]
        vectors = [load_channels(read, pixel, channel - channel % count + start) for start in range(0, count, LANES)]
        return list(itertools.starmap(lane_of, itertools.product(vectors, range(LANES))))
