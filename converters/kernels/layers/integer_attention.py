"""Attention's two products in int16. Each query, key and value has a scale of its own."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from converters.kernels.arithmetic import WHOLE, Integers, packed, safe_scale
from converters.kernels.language import (
    FLOAT_BYTES,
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
    fold_lanes,
    load,
    load_repeated,
    loop,
    on_floats,
    stack,
    store,
)
from converters.kernels.layers.attention import QUERIES, AttentionWriter, FloatAttention
from converters.kernels.layers.layer import Call, covering, likely
from converters.kernels.layers.reductions import over_channels, repeated
from converters.kernels.layers.tiles import Tile
from converters.kernels.layers.windows import larger

_FEW_TOKENS, _MAX_KEYS = 48, 2**16  # With fewer, rounding the keys and values costs more than it saves.
_MIN_SIZE = 32
_VALUE_LEVELS, _WEIGHT_LEVELS = 2**13 - 1, 2**18  # The second is for all of a query's weights together.


@dataclass(eq=False)
class Attention(FloatAttention):
    HAS_INTEGER_FORMS = True

    def write(self, call: Call) -> None:
        is_wide = min(self.q.size, self.v.size) >= _MIN_SIZE and self.q.size % 2 == 0
        is_long = min(likely(self.q.tokens), likely(self.k.tokens)) >= _FEW_TOKENS
        writer = _IntegerWriter if call.precision != "fp32" and is_wide and is_long else AttentionWriter
        writer(self, call).write()


class _IntegerWriter(AttentionWriter):
    """Short sequences take the plain way."""

    def __init__(self, layer: FloatAttention, call: Call) -> None:
        self._arithmetic, call.precision_used = Integers(call.target, 2), "int16"
        self._words = layer.q.size // 2
        self._queries = call.scratch(QUERIES * (self._words + 1) * FLOAT_BYTES)  # Each one's words, and its scale.
        super().__init__(layer, call, spare_floats=2 + layer.v.size)
        self._key_scales, self._value_scales, self._values = (
            self._spare + n * self._padded * FLOAT_BYTES for n in range(3)
        )
        self._is_long = (layer.q.count(call) >= _FEW_TOKENS) & (self._keys >= _FEW_TOKENS) & (self._keys <= _MAX_KEYS)

    def _pack(self, keys: Int, values: Int) -> None:
        for is_long in either(self._is_long):
            if not is_long:
                super()._pack(keys, values)
                continue
            pitch, rounded = self._words * FLOAT_BYTES, stack(self._lanes * self._words * FLOAT_BYTES)
            for first in loop(0, self._padded, self._lanes):
                for index in loop(0, self._lanes):
                    key = keys + at_most(first + index, self._keys - 1) * self._layer.k.read.tensor.pixel_bytes
                    store(self._key_scales + (first + index) * FLOAT_BYTES, self._round(key, rounded + index * pitch))
                self._pack_keys(first, [rounded + index * pitch for index in range(self._lanes)], self._words)
            self._pack_values(values)

    def _round(self, row: Int, target: Int) -> Value:
        """A query or a key, so that no sum of their products can overflow. Returns its scale."""
        size, width = self._layer.q.size, min(self._words, self._lanes)
        scale = self._scale_of(row, size, math.isqrt(2**31 // size) - 1)
        inverse = repeated(1 / scale, width)
        for offset in covering(self._words, width):
            halves = (load(row + offset + at, width) for at in (0, self._words * FLOAT_BYTES))
            store(target + offset, packed([fma(half, inverse, WHOLE) for half in halves]))
        return scale

    def _scale_of(self, row: Int, size: int, levels: int) -> Value:
        largest = over_channels("most positive", size, self._lanes, lambda at, n: on_floats("fabs", load(row + at, n)))
        return safe_scale(largest * (1 / levels))

    def _pack_values(self, values: Int) -> None:
        """A word holds one channel of two values that are a vector apart."""
        v, lanes = self._layer.v, self._lanes

        def value(index: Int) -> Int:
            return values + at_most(index, self._keys - 1) * v.read.tensor.pixel_bytes

        for index in loop(0, 2 * self._key_words):
            store(self._value_scales + index * FLOAT_BYTES, self._scale_of(value(index), v.size, _VALUE_LEVELS))
        for word in loop(0, self._key_words):
            pair = [word + word // lanes * lanes + at for at in (0, lanes)]
            inverses = [repeated(1 / load(self._value_scales + index * FLOAT_BYTES, 1), lanes) for index in pair]
            for offset in covering(v.size, lanes):
                halves = [fma(load(value(index) + offset, lanes), by, WHOLE) for index, by in zip(pair, inverses)]
                store(self._values + word * (v.size * FLOAT_BYTES) + offset, packed(halves))

    @property
    def _key_words(self) -> Int:
        return ceiling(self._keys, 2 * self._lanes) * self._lanes

    def _score(self, queries: Int, count: Int) -> None:
        for is_long in either(self._is_long):
            if not is_long:
                super()._score(queries, count)
                continue
            panels, pitch = self._key_panels, (self._words + 1) * FLOAT_BYTES
            scales = self._queries + self._words * FLOAT_BYTES
            for index in loop(0, count):
                query = queries + index * self._layer.q.read.tensor.pixel_bytes
                store(scales + index * pitch, self._round(query, self._queries + index * pitch))
            for key in loop(0, self._padded, panels.width):
                for first, height, _ in panels.each_tile(count):
                    tile = Tile([[floats(panels.lanes, 0)] * panels.vectors] * height, self._arithmetic)
                    right = self._packed + key * (self._words * FLOAT_BYTES)
                    tile.add_product(self._queries + first * pitch, pitch, right, panels.row_bytes, self._words)
                    for index, row in enumerate(tile.values):
                        scale = load_repeated(scales + (first + index) * pitch, panels.lanes)
                        for offset, total in zip(panels.offsets, row):
                            place = key * FLOAT_BYTES + offset
                            score = self._arithmetic.as_floats(total) * (
                                scale * load(self._key_scales + place, panels.lanes)
                            )
                            store(self._scores + (first + index) * self._pitch + place, score)

    def _mix(self, values: Int, count: Int, results: Int) -> None:
        for is_long in either(self._is_long):
            if not is_long:
                super()._mix(values, count, results)
                continue
            for index in loop(0, count):
                self._round_weights(self._scores + index * self._pitch, self._factors + index * FLOAT_BYTES)
            right = self._values, self._layer.v.size * FLOAT_BYTES, self._key_words
            self._multiply_values(*right, count, results, self._arithmetic)

    def _round_weights(self, weights: Int, factor: Int) -> None:
        """In place, with the values' scales. So a masked value, however large, costs the others no digits."""
        lanes, size = self._lanes, self._lanes * FLOAT_BYTES
        largest, total = Variable(floats(lanes, 0)), Variable(floats(lanes, 0))

        def scaled(offset: Int) -> Value:
            weight = choose(offset < self._keys * FLOAT_BYTES, load(weights + offset, lanes), 0.0)
            return weight * load(self._value_scales + offset, lanes)

        for offset in loop(0, self._key_words * FLOAT_BYTES, size):
            one, other = scaled(2 * offset), scaled(2 * offset + size)
            largest.value, total.value = larger(largest.value, larger(one, other)), total.value + (one + other)
        for_all = fold_lanes(total.value, operator.add) / (_WEIGHT_LEVELS - as_floats(self._keys, 1))
        step = safe_scale(at_least(for_all, fold_lanes(largest.value, larger) * (1 / (2**15 - 1))))
        store(factor, load(factor, 1) * step)
        inverse = repeated(1 / step, lanes)
        for offset in loop(0, self._key_words * FLOAT_BYTES, size):
            store(weights + offset, packed([fma(scaled(2 * offset + at), inverse, WHOLE) for at in (0, size)]))
