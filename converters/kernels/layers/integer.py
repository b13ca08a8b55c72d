"""The product of a dense layer in int16 or int8."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from converters.kernels.language import Int, Value, ceiling, floats, load
from converters.kernels.layers.layer import Call
from converters.kernels.layers.product import MAX_DEPTH, Part, Product, row_pitch
from converters.kernels.layers.rounding import NOTE_BYTES, Rounding
from converters.kernels.layers.tiles import Panels, Tile


class IntegerProduct(Product):
    def __init__(self, call: Call, rounding: Rounding, bias: np.ndarray) -> None:
        (words,), self._rounding = rounding.weights(), rounding
        passes = ceiling(len(words), MAX_DEPTH)
        # Whatever lies after a row's own words meets zeros.
        words = np.pad(words, [(0, -len(words) % passes), (0, 0), (0, 0)])
        panels = Panels.for_columns(len(bias), call.target)
        super().__init__(call, words.view(np.float32)[..., 0], bias, panels, passes)
        call.cycles += rounding.cycles - self.depth * panels.count * panels.vectors / 2
        self._pitch = row_pitch(self.depth)
        self._rows, self._notes = (call.scratch(self.most_rows() * size) for size in (self._pitch, NOTE_BYTES))

    def write(self, parts: Sequence[Part], count: Int, addresses: Sequence[Int], is_copy: bool = False) -> None:
        self._rounding.write(parts, count, self._rows, self._pitch, self._notes, NOTE_BYTES)
        super().write([(self._rows, self._pitch, self.depth)], count, addresses)

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        return Tile([[floats(self._panels.lanes, 0)] * self._panels.vectors] * height, self._rounding.arithmetic)

    def _result(self, total: Value, row: Int, offset: Int) -> Value:
        return self._rounding.result(
            total, self._notes + row * NOTE_BYTES, offset, load(self._bias + offset, total.lanes)
        )
