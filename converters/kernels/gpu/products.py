"""Dense convolutions and linear layers: each pixel's window, times a matrix. No window is ever copied out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from converters.kernels.gpu.blocks import (
    GLOBAL,
    LANES,
    SHARED,
    VECTOR_BYTES,
    Block,
    Kernel,
    Launch,
    Place,
    gathered,
    is_aligned,
    lane_of,
    load_from,
    store_to,
)
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    at_most,
    ceiling,
    choose,
    floats,
    fma,
    integer,
    loop,
    repeat,
    when,
)
from converters.kernels.layers.dense import Dense
from converters.kernels.layers.layer import Read
from converters.kernels.layers.reductions import combined

Sums = list[list[Variable]]  # A thread's, by pixel and then by vector.


def kernels_for(layer: Dense) -> list[Kernel]:
    """In the order in which they are tried."""
    return [*([StagedProduct(layer)] if StagedProduct.can_do(layer) else []), DirectProduct(layer)]


@dataclass(frozen=True)
class _Window:
    """A result's first tap: its row, its column, and the number that its pixel would have in the sources."""

    top: Int
    left: Int
    pixel: Int


class _Product(Kernel[Dense]):
    """A block makes a tile of pixels and channels. Neighbouring threads take neighbouring vectors."""

    across: int  # Threads along the channels.
    tile_vectors: int

    @property
    def _panels(self) -> int:
        return ceiling(self.vectors, self.tile_vectors)

    @property
    def _row_bytes(self) -> int:
        return self.vectors * VECTOR_BYTES

    def _weights(self, block: Block, vector: Int) -> Int:
        """The address of that vector in the matrix's first row. The last stands in for any past it."""
        return block.constant("kernel", self.layer.kernel) + at_most(vector, self.vectors - 1) * VECTOR_BYTES

    def _window(self, block: Block, pixel: Int) -> _Window:
        """The last pixel stands in for any past it."""
        pixel, rows, columns = at_most(pixel, block.output.pixels - 1), self.layer.sources[0].rows, self.layer.columns
        assert rows is not None
        if self.layer.is_pointwise:
            return _Window(0, 0, pixel)
        image, y, x = block.output.position(pixel)
        top, left = y * rows.stride - rows.before, x * columns.stride - columns.before
        return _Window(top, left, block[self.layer.sources[0]].number(image, top, left))

    def _tap(self, block: Block, window: _Window, i: Int, k: Int, base: Int, pitch: Int) -> Int:
        """The address of a source's pixel under a tap, or of zeros in the padding."""
        layer = self.layer
        if layer.is_pointwise:
            return base + window.pixel * pitch
        source, rows = block[layer.sources[0]], layer.sources[0].rows
        assert rows is not None
        down, right = i * rows.dilation, k * layer.columns.dilation
        y, x = window.top + down, window.left + right
        is_inside = (y >= 0) & (y < source.height) & (x >= 0) & (x < source.width)
        zeros = block.constant("zeros", np.zeros(layer.kernel.shape[2]))
        return choose(is_inside, base + (window.pixel + (down * source.width + right)) * pitch, zeros)

    def _finish(self, block: Block, sums: Sums, own_row: Int, down: Int, part: Int = 0, parts: Int = 1) -> None:
        """The sums go by way of shared memory, where the parts of the depth meet and one epilogue serves for all.

        A thread's pixels are `down` apart, from `own_row` on.
        """
        items, column = down * len(sums) * self.tile_vectors, block.thread % self.across
        for (i, row), k in itertools.product(enumerate(sums), range(len(sums[0]))):
            item = part * items + (own_row + i * down) * self.tile_vectors + column + k * self.across
            store_to(SHARED, block.shared + item * VECTOR_BYTES, row[k].value)
        block.barrier()
        for item in loop(block.thread, items, self.THREADS):
            pixel = block.index // self._panels * (down * len(sums)) + item // self.tile_vectors
            vector = block.index % self._panels * self.tile_vectors + item % self.tile_vectors
            with when((pixel < block.output.pixels) & (vector < self.vectors)):
                start, load = block.shared + item * VECTOR_BYTES, functools.partial(load_from, SHARED)
                total = (
                    load(start)
                    if isinstance(parts, int)
                    else combined("sum", start, parts, items * VECTOR_BYTES, LANES, load)
                )
                bias = block.constant_channels("bias", self.layer.bias, vector * LANES)
                block.finish(total + bias, pixel, vector * LANES)


def _zero_sums(pixels: int, vectors: int) -> Sums:
    return [[Variable(floats(LANES, 0)) for _ in range(vectors)] for _ in range(pixels)]


def _add(sums: Sums, pixels: Sequence[Value], lane: int, weights: Sequence[Value]) -> None:
    """One channel of the pixels, times its row of the matrix."""
    for row, pixel in zip(sums, pixels):
        for total, weight in zip(row, weights):
            total.value = fma(lane_of(pixel, lane), weight, total.value)


class DirectProduct(_Product):
    """For few pixels. Threads read straight from the cache, and share out the depth until the GPU is full."""

    IN_FLIGHT = 2  # Steps whose loads go out together.
    FULL = 4  # Blocks for each processor, as measured on an H100. Fewer leave it waiting for memory.
    DEEP = 1024  # From this depth on, a narrower tile leaves more threads to share it.

    def __init__(self, layer: Dense) -> None:
        super().__init__(layer)
        widest = 4 if layer.kernel[..., 0].size >= self.DEEP else 8
        self.across = self.tile_vectors = min(widest, 1 << (self.vectors - 1).bit_length())
        self._pixels = 1 if layer.output.sizes[1:] == (1, 1) else 4  # For each thread.
        self.shared_bytes = self.THREADS * self._pixels * VECTOR_BYTES

    def launch(self, output: Place, processors: Int) -> Launch:
        """Its setting is how often the depth is halved."""

        def blocks(halvings: Int) -> Int:
            return (
                ceiling(integer(output.pixels) << halvings, self.THREADS // self.across * self._pixels) * self._panels
            )

        most = min(self.THREADS // self.across, max(read.count // self._step(read) for read in self.layer.sources))
        halvings = Variable(0)
        with repeat() as only_while:
            has_room = blocks(halvings.value) * 100 < processors * int(100 * self.FULL)
            only_while(has_room & (halvings.value < most.bit_length() - 1))
            halvings.value += 1
        return Launch(blocks(halvings.value), halvings.value)

    def write(self, block: Block) -> None:
        layer, parts = self.layer, integer(1) << block.setting
        down, line = integer(self.THREADS // self.across) >> block.setting, block.thread // self.across
        part, own_row = line & (parts - 1), line >> block.setting
        first = block.index // self._panels * (down * self._pixels) + own_row
        windows = [self._window(block, first + i * down) for i in range(self._pixels)]
        weights = self._weights(block, block.index % self._panels * self.across + block.thread % self.across)
        sums, (height, width, depth, _) = _zero_sums(self._pixels, 1), layer.kernel.shape
        for i in loop(0, height):
            for k in range(width) if depth <= LANES and width < 8 else loop(0, width):
                rows = weights + (i * width + k) * (depth * self._row_bytes)
                for read in layer.sources:
                    pixels = [self._tap(block, window, i, k, block[read].base, block[read].pitch) for window in windows]
                    self._add_channels(sums, read, pixels, rows, part, parts)
                    rows += read.count * self._row_bytes
        self._finish(block, sums, own_row, down, part, parts)

    def _step(self, read: Read) -> int:
        """Channels at a time."""
        return LANES if is_aligned(read) else max(n for n in range(1, LANES + 1) if read.count % n == 0)

    def _add_channels(self, sums: Sums, read: Read, pixels: list[Int], rows: Int, part: Int, parts: Int) -> None:
        step = self._step(read)

        def loaded(channel: Int) -> tuple[list[Value], list[Value]]:
            starts = [pixel + channel * FLOAT_BYTES for pixel in pixels]
            return (
                [
                    load_from(GLOBAL, at) if is_aligned(read) else gathered([at + k * FLOAT_BYTES for k in range(step)])
                    for at in starts
                ],
                [load_from(GLOBAL, rows + channel * self._row_bytes + k * self._row_bytes) for k in range(step)],
            )

        def add(channels: Sequence[Int]) -> None:
            for values, weights in list(map(loaded, channels)):
                for lane, weight in enumerate(weights):
                    _add(sums, values, lane, [weight])

        if read.count == step:
            with when(part == 0):
                add([0])
            return
        channel, stride = Variable(part * step), parts * step
        for count in (self.IN_FLIGHT, 1):
            with repeat() as only_while:
                only_while(channel.value + stride * (count - 1) < read.count)
                add([channel.value + stride * index for index in range(count)])
                channel.value += stride * count


class StagedProduct(_Product):
    """For many pixels. A slice of the depth goes through shared memory, while the next is on its way."""

    THREADS = 128
    FULL = 0.55  # Blocks for each processor, from which on it beats the direct way.
    across = 8
    _DOWN, _PIXELS, _TILE_PIXELS = 16, 8, 128  # Threads along the pixels, each one's pixels, and all of those.

    @staticmethod
    def can_do(layer: Dense) -> bool:
        if not all(is_aligned(read) and read.count % 8 == 0 for read in layer.sources):
            return False
        if isinstance(area := layer.output.height * layer.output.width, int) and area == 1:
            return False
        return layer.kernel[..., 0].size >= 32 and layer.output.channels >= 24

    def __init__(self, layer: Dense) -> None:
        super().__init__(layer)
        # The wider tile is a fifth quicker, unless much of it is wasted.
        self.tile_vectors = 16 if ceiling(self.vectors, 16) * 2 <= ceiling(self.vectors, 8) * 1.2 else 8
        self._slice = math.gcd(16, *(read.count for read in layer.sources))
        self._pixel_bytes = (self._slice + LANES) * FLOAT_BYTES  # With a gap, so that pixels lie in different banks.
        self._pixels_bytes = self._TILE_PIXELS * self._pixel_bytes
        self._stage_bytes = self._pixels_bytes + self._slice * self.tile_vectors * VECTOR_BYTES
        self.shared_bytes = max(2 * self._stage_bytes, self._TILE_PIXELS * self.tile_vectors * VECTOR_BYTES)

    def launch(self, output: Place, processors: Int) -> Launch:
        blocks = ceiling(output.pixels, self._TILE_PIXELS) * self._panels
        return Launch(blocks, suits=blocks * 100 >= processors * int(100 * self.FULL))

    def write(self, block: Block) -> None:
        slices, per_pixel = self.layer.kernel[..., 0].size // self._slice, self._slice // LANES
        carried = [(block.thread + turn * self.THREADS) // per_pixel for turn in range(per_pixel)]
        windows = [self._window(block, block.index // self._panels * self._TILE_PIXELS + row) for row in carried]
        weight_vectors = self._slice * self.tile_vectors
        items = [(block.thread + start) % weight_vectors for start in range(0, weight_vectors, self.THREADS)]
        weights = self._weights(
            block, block.index % self._panels * self.tile_vectors + block.thread % self.tile_vectors
        )
        channel_offset = block.thread % per_pixel * VECTOR_BYTES

        def fetch(index: Int) -> list[Value]:
            pixels = [load_from(GLOBAL, at + channel_offset) for at in self._slice_starts(block, windows, index)]
            rows = [index * self._slice + item // self.tile_vectors for item in items]
            return pixels + [load_from(GLOBAL, weights + row * self._row_bytes) for row in rows]

        def stage(index: Int, values: list[Value]) -> None:
            offsets = [row * self._pixel_bytes + channel_offset for row in carried]
            offsets += [self._pixels_bytes + item * VECTOR_BYTES for item in items]
            for offset, value in zip(offsets, values):
                store_to(SHARED, block.shared + index % 2 * self._stage_bytes + offset, value)
            block.barrier()

        sums = _zero_sums(self._PIXELS, self.tile_vectors // self.across)
        stage(0, fetch(0))
        for index in loop(0, slices):
            upcoming = fetch(at_most(index + 1, slices - 1))
            self._add_slice(block, sums, block.shared + index % 2 * self._stage_bytes)
            stage(index + 1, upcoming)
        self._finish(block, sums, block.thread // self.across, self._DOWN)

    def _slice_starts(self, block: Block, windows: list[_Window], index: Int) -> list[Int]:
        """For each window, the address of that slice's first channel."""
        _, width, depth, _ = self.layer.kernel.shape
        tap, channel = index * self._slice // depth, index * self._slice % depth
        base, pitch, own, start = 0, 0, channel, 0
        for read in self.layer.sources:
            is_reached = channel >= start if start else True
            base, pitch = choose(is_reached, block[read].base, base), choose(is_reached, block[read].pitch, pitch)
            own, start = choose(is_reached, channel - start, own), start + read.count
        return [
            self._tap(block, window, tap // width, tap % width, base, pitch) + own * FLOAT_BYTES for window in windows
        ]

    def _add_slice(self, block: Block, sums: Sums, stage: Int) -> None:
        first_pixel = stage + block.thread // self.across * self._pixel_bytes
        first_weight = stage + self._pixels_bytes + block.thread % self.across * VECTOR_BYTES
        for start in range(0, self._slice, LANES):
            offsets = [i * self._DOWN * self._pixel_bytes + start * FLOAT_BYTES for i in range(self._PIXELS)]
            pixels = [load_from(SHARED, first_pixel + offset) for offset in offsets]
            for lane in range(LANES):
                vectors = [(start + lane) * self.tile_vectors + k for k in range(0, self.tile_vectors, self.across)]
                _add(sums, pixels, lane, [load_from(SHARED, first_weight + k * VECTOR_BYTES) for k in vectors])
