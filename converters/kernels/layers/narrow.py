"""Tensors that lie as integers. A window layer rounds a few pixels at a time, while they are in the nearest cache.

The one reader of such a tensor multiplies it in place. A pixel holds its words and then its notes, just as that reader
would have rounded them itself.
"""

from __future__ import annotations

import copy

import numpy as np

from converters.kernels.language import FLOAT_BYTES, Int, load, loop, round_up, store
from converters.kernels.layers.dense import Dense
from converters.kernels.layers.integer import review_for
from converters.kernels.layers.layer import Call
from converters.kernels.layers.product import row_pitch
from converters.kernels.layers.rounding import IN_STEP, NOTE_BYTES


class NarrowOutput:
    """Results go to `address`, and from there to the output. There is room for `rows` rows of `span` pixels."""

    def __init__(self, call: Call, reader: Dense, precision: str, resting: np.ndarray, rows: int, span: int) -> None:
        for_reader = copy.copy(call)  # Its constants join this call's.
        for_reader.layer, for_reader.precision, for_reader.resting = reader, precision, resting
        rounding, self._output = reader.rounding(for_reader), call.layer.output
        assert rounding is not None
        self._rounding, self._review = rounding, review_for(for_reader, rounding)
        self._span, self._pitch = span, row_pitch(self._output.channels)
        self._floats = call.scratch(rows * span * self._pitch)
        self._notes = call.scratch(round_up(span, IN_STEP) * NOTE_BYTES)

    def address(self, row: Int, pixel: int = 0) -> Int:
        return self._floats + row * (self._span * self._pitch) + pixel * self._pitch

    def write(self, row: Int, count: Int, target: Int) -> None:
        parts, pitch = [(self.address(row), self._pitch, self._output.channels)], self._output.pixel_bytes
        self._rounding.write(parts, count, target, pitch, self._notes, self._review)
        for index in loop(0, count):
            note = load(self._notes + index * NOTE_BYTES, NOTE_BYTES // FLOAT_BYTES)
            store(target + index * pitch + self._rounding.word_count * FLOAT_BYTES, note)
