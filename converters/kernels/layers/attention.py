"""softmax(q k' * scale, masked) v, a few queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from converters.graph.formulas import Size
from converters.kernels.arithmetic import FLOATS, Floats
from converters.kernels.functions import exp_of_negative
from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Value,
    as_floats,
    at_most,
    choose,
    either,
    floats,
    fold_lanes,
    load,
    load_repeated,
    loop,
    round_up,
    stack,
    store,
    when,
)
from converters.kernels.layers.layer import Call, Layer, Read, likely
from converters.kernels.layers.pixels import transposed
from converters.kernels.layers.reductions import combined, repeated
from converters.kernels.layers.tiles import Panels, Tile
from converters.kernels.layers.windows import larger

QUERIES = 48  # At a time, at most.


@dataclass(frozen=True)
class Heads:
    """A tensor's heads lie side by side in each pixel, or else each is a row, whose pixels are the tokens."""

    read: Read
    size: int
    are_rows: bool = False

    @property
    def tokens(self) -> Size:
        tensor = self.read.tensor
        return tensor.width if self.are_rows else tensor.height * tensor.width

    def start(self, call: Call, image: Int, head: Int) -> Int:
        rows = call[self.read]
        return rows.row(image * rows.height) + head * (rows.pitch if self.are_rows else self.size * FLOAT_BYTES)

    def count(self, call: Call) -> Int:
        return call[self.read].width * (1 if self.are_rows else call[self.read].height)


@dataclass(frozen=True)
class Mask:
    """Each head is a row of one channel, which holds [queries, keys]. Any of the three may be 1.

    It is added to the scores, or else they become `filler` where it is not 0.
    """

    read: Read
    queries: Size
    keys: Size
    filler: float | None = None


@dataclass(eq=False)
class FloatAttention(Layer):
    q: Heads
    k: Heads
    v: Heads
    scale: float
    masks: list[Mask]
    IS_ALONE = True

    def sizes_to_check(self) -> Iterator[tuple[Size, Size, bool, str]]:
        queries, reason = self.output.height * self.output.width, "the mask does not fit the attention's scores"
        yield self.q.tokens, queries, False, reason
        yield self.k.tokens, self.v.tokens, False, "there are not as many keys as values"
        for mask in self.masks:
            yield mask.read.tensor.height, self.output.channels // self.v.size, True, reason
            yield mask.queries, queries, True, reason
            yield mask.keys, 1 if mask.keys == 1 else self.k.tokens, False, reason


class AttentionWriter:
    def __init__(self, layer: FloatAttention, call: Call, spare_floats: int = 0) -> None:
        """`spare_floats` is more scratch, for each key."""
        self._layer, self._call, self._lanes = layer, call, call.target.lanes
        vectors = call.target.widest_tile - 1 if likely(layer.k.tokens) > 48 else 2
        self._key_panels = Panels.for_columns(vectors * self._lanes, call.tile_target)
        self._value_panels = Panels.for_columns(layer.v.size, call.tile_target)
        self._keys = layer.k.count(call)
        self._padded = round_up(self._keys, self._key_panels.width)
        self._pitch = self._padded * FLOAT_BYTES + LINE_BYTES  # Of the scores.
        self._factors = stack(QUERIES * FLOAT_BYTES)
        self._lane_numbers = call.constant(np.arange(self._lanes))
        most_keys = layer.k.tokens + self._key_panels.width + LINE_BYTES
        self._packed = call.scratch(most_keys * ((layer.q.size + QUERIES + spare_floats) * FLOAT_BYTES))
        self._scores = self._packed + self._padded * (layer.q.size * FLOAT_BYTES)
        self._spare = self._scores + QUERIES * self._pitch
        call.blocks = layer.output.channels // layer.v.size
        call.cycles = call.blocks * likely(layer.k.tokens) * (layer.q.size + layer.v.size + 30) / self._lanes / 2

    def write(self) -> None:
        call, layer = self._call, self._layer
        for row, count in call.each_stretch([], within_images=True):
            image, first = row // call.output.height, row % call.output.height * call.output.width
            for head in loop(call.first_block, call.block_stop):
                self._pack(layer.k.start(call, image, head), layer.v.start(call, image, head))
                queries, results = (
                    layer.q.start(call, image, head),
                    call.output.row(row) + head * (layer.v.size * FLOAT_BYTES),
                )
                for done in loop(0, count, QUERIES):
                    some = at_most(count - done, QUERIES)
                    self._score(queries + (first + done) * layer.q.read.tensor.pixel_bytes, some)
                    for query in loop(0, some):
                        masks = [self._mask_row(mask, image, head, first + done + query) for mask in layer.masks]
                        total = self._exponentiate(self._scores + query * self._pitch, masks)
                        store(self._factors + query * FLOAT_BYTES, 1.0 / total)
                    self._mix(layer.v.start(call, image, head), some, results + done * layer.output.pixel_bytes)

    def _pack(self, keys: Int, values: Int) -> None:
        """The last key stands in for those that pad the last panel."""
        k = self._layer.k
        for first in loop(0, self._padded, self._lanes):
            places = (at_most(first + index, self._keys - 1) for index in range(self._lanes))
            self._pack_keys(first, [keys + place * k.read.tensor.pixel_bytes for place in places], k.size)

    def _pack_keys(self, first: Int, keys: list[Int], size: int) -> None:
        """A vector's worth of them, into panels of [size, keys]."""
        panels, width = self._key_panels, min(size, self._lanes)
        target = self._packed + first // panels.width * (size * panels.row_bytes) + first % panels.width * FLOAT_BYTES
        for piece in loop(0, size, width):
            channel = at_most(piece, size - width)
            vectors = [load(key + channel * FLOAT_BYTES, width) for key in keys]
            for index, vector in enumerate(transposed(vectors, (self._lanes, width), width)):
                store(target + (channel + index) * panels.row_bytes, vector)

    def _score(self, queries: Int, count: Int) -> None:
        q, panels = self._layer.q, self._key_panels
        pitch = q.read.tensor.pixel_bytes
        for key in loop(0, self._padded, panels.width):
            for first, height, _ in panels.each_tile(count):
                tile = Tile([[floats(panels.lanes, 0)] * panels.vectors] * height)
                right = self._packed + key * (q.size * FLOAT_BYTES)
                tile.add_product(queries + first * pitch, pitch, right, panels.row_bytes, q.size)
                tile.save(self._scores + first * self._pitch + key * FLOAT_BYTES, self._pitch)

    def _mask_row(self, mask: Mask, image: Int, head: Int, query: Int) -> Int:
        rows = self._call[mask.read]
        keys = 1 if mask.keys == 1 else self._keys
        first = rows.row(image * rows.height + at_most(head, rows.height - 1))
        return first + at_most(query * keys, rows.width - keys) * FLOAT_BYTES

    def _exponentiate(self, scores: Int, masks: list[Int]) -> Value:
        """In place, less the largest. Returns their sum."""
        layer, lanes, size = self._layer, self._lanes, self._lanes * FLOAT_BYTES
        whole = self._keys // lanes * size

        def adjusted(offset: Int, width: int) -> Value:
            value = load(scores + offset, width) * layer.scale
            for mask, row in zip(layer.masks, masks):
                given = load_repeated(row, width) if mask.keys == 1 else load(row + offset, width)
                value = value + given if mask.filler is None else choose(given != 0.0, mask.filler, value)
            return value

        def in_place(offset: Int, value: Value) -> Value:
            store(scores + offset, value)
            return value

        # The keys past the last whole vector go first, so that the rest of that vector can then count for nothing.
        with when(whole < self._keys * FLOAT_BYTES):
            for is_long in either(whole > 0):
                if is_long:
                    last = self._keys * FLOAT_BYTES - size
                    store(ending := stack(2 * size), adjusted(last, lanes))
                    store(ending + size, floats(lanes, -np.inf))
                    in_place(whole, load(ending + (whole - last), lanes))
                else:
                    for offset in loop(0, self._keys * FLOAT_BYTES, FLOAT_BYTES):
                        in_place(offset, adjusted(offset, 1))
                    is_key = load(self._lane_numbers, lanes) < as_floats(self._keys, lanes)
                    in_place(0, choose(is_key, load(scores, lanes), -np.inf))
        vectors = (self._keys + lanes - 1) // lanes
        top = combined("max", 0, whole // size, size, lanes, lambda at: in_place(at, adjusted(at, lanes)))
        top = repeated(fold_lanes(larger(top, load(scores + (vectors - 1) * size, lanes)), larger), lanes)
        total = combined(
            "sum", 0, vectors, size, lanes, lambda at: in_place(at, exp_of_negative(load(scores + at, lanes) - top))
        )
        return fold_lanes(total, operator.add)

    def _mix(self, values: Int, count: Int, results: Int) -> None:
        pitch = self._layer.v.read.tensor.pixel_bytes
        self._multiply_values(values, pitch, self._keys, count, results, FLOATS)

    def _multiply_values(
        self, values: Int, pitch: int, depth: Int, count: Int, results: Int, arithmetic: Floats
    ) -> None:
        panels = self._value_panels
        for panel in loop(0, panels.count):
            channel = panels.start(panel)
            for first, height, _ in panels.each_tile(count):
                tile = Tile([[floats(panels.lanes, 0)] * panels.vectors] * height, arithmetic)
                left = self._scores + first * self._pitch
                tile.add_product(left, self._pitch, values + channel, pitch, depth, panels.offsets)
                for index, row in enumerate(tile.values):
                    factor = load_repeated(self._factors + (first + index) * FLOAT_BYTES, panels.lanes)
                    target = results + (first + index) * self._layer.output.pixel_bytes + channel
                    for offset, value in zip(panels.offsets, row):
                        store(target + offset, arithmetic.as_floats(value) * factor)
