"""The product of a dense layer in int16 or int8."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from converters.kernels.arithmetic import as_bits, from_bits
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    ceiling,
    floats,
    fold_each,
    load,
    load_repeated,
    loop,
    round_up,
)
from converters.kernels.layers.layer import Call
from converters.kernels.layers.paired import in_threes
from converters.kernels.layers.product import MAX_DEPTH, Part, Product, row_pitch
from converters.kernels.layers.rounding import IN_STEP, NOTE_BYTES, PAIRED_LIMIT, SPARE_NOTE, Review, Rounding
from converters.kernels.layers.tiles import DoubledPanels, Panels, Tile

_BOTH_HALVES = 0x10001


def integer_product(call: Call, rounding: Rounding, bias: np.ndarray) -> Product:
    (words,) = rounding.weights()
    passes = ceiling(len(words), MAX_DEPTH)
    words = np.pad(words, [(0, -len(words) % passes), (0, 0), (0, 0)])  # What lies after a row's words meets zeros.
    if rounding.is_paired:
        return _PairedProduct(call, rounding, words, bias, passes)
    doubled = DoubledPanels.if_better(len(bias), [len(words)], call.tile_target) if passes == 1 else None
    return _IntegerProduct(
        call, rounding, words, bias, doubled or Panels.for_columns(len(bias), call.tile_target), passes
    )


class _IntegerProduct(Product):
    _review: Review | None = None

    def __init__(
        self, call: Call, rounding: Rounding, words: np.ndarray, bias: np.ndarray, panels: Panels, passes: int
    ) -> None:
        super().__init__(call, words.view(np.float32)[..., 0], bias, panels, passes)
        call.cycles += rounding.cycles - self.depth * panels.count * panels.vectors / 2
        self._rounding, self._pitch = rounding, row_pitch(self.depth)
        self._rows = call.scratch(self.most_rows() * self._pitch)
        self._notes = call.scratch(round_up(self.most_rows(), IN_STEP) * NOTE_BYTES)

    def write(self, parts: Sequence[Part], count: Int, addresses: Sequence[Int], is_copy: bool = False) -> None:
        self._rounding.write(parts, count, self._rows, self._pitch, self._notes, self._review)
        super().write([(self._rows, self._pitch, self.depth)], count, addresses)

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        panels = self._panels
        return panels.tile([[floats(panels.lanes, 0)] * panels.vectors] * height, self._rounding.arithmetic)

    def _result(self, total: Value, row: Int, offset: Int) -> Value:
        bias = load(self._bias + offset, total.lanes)
        return self._rounding.result(total, self._notes + row * NOTE_BYTES, offset, bias)


class _PairedProduct(_IntegerProduct):
    """As in `paired.py`, but exact: int32 sums may wrap around on the way, since the last one fits."""

    def __init__(self, call: Call, rounding: Rounding, words: np.ndarray, bias: np.ndarray, passes: int) -> None:
        by_pass = words.reshape(passes, -1, *words.shape[1:])
        self._third = third = by_pass.shape[1] // 3
        super().__init__(call, rounding, in_threes(by_pass), bias, Panels.for_pairs(len(bias), call.target), passes)
        self._review = self._sum_pairs
        pairs = np.einsum("pkjh,pkjh->j", by_pass[:, :third], by_pass[:, third : 2 * third], dtype=np.int32)
        self._column_pairs, lanes = call.constant((-pairs).view(np.float32)), call.target.lanes
        self._in_last = call.constant(
            np.where(np.arange(lanes) < third % lanes, -1, 0).astype(np.int32).view(np.float32)
        )

    def _sum_pairs(self, rows: Sequence[Int]) -> tuple[Value, Value]:
        """The sum of each row's own pairs, and whether it has a value too large to have a weight added to it."""
        lanes, apart = self._call.target.lanes, self._third * FLOAT_BYTES
        zeros, arithmetic = floats(lanes, 0), self._rounding.arithmetic
        totals, excesses = [Variable(zeros) for _ in rows], [Variable(as_bits(zeros)) for _ in rows]
        whole, limit = (
            self._third // lanes * lanes * FLOAT_BYTES,
            from_bits(as_bits(zeros) + PAIRED_LIMIT * _BOTH_HALVES),
        )

        def add(offset: Int, wanted: Value | int) -> None:
            for words, total, excess in zip(rows, totals, excesses):
                one, other = (from_bits(as_bits(load(words + offset + at, lanes)) & wanted) for at in (0, apart))
                total.value = arithmetic.multiply_add(one, other, total.value)
                excess.value |= as_bits(arithmetic.add(one, limit)) | as_bits(arithmetic.add(other, limit))

        for start in loop(0, self.depth * FLOAT_BYTES, self.depth // self._passes * FLOAT_BYTES):
            for offset in loop(0, whole, lanes * FLOAT_BYTES):
                add(start + offset, -1)
            if whole < apart:
                add(start + whole, as_bits(load(self._in_last, lanes)))
        sums = fold_each([as_bits(total.value) for total in totals], operator.add)
        excess = fold_each([excess.value for excess in excesses], operator.or_)
        return sums, (excess & 2 * PAIRED_LIMIT * _BOTH_HALVES) != 0

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        lanes, notes = self._panels.lanes, self._notes + first * NOTE_BYTES + SPARE_NOTE
        columns = [as_bits(load(self._column_pairs + channel + offset, lanes)) for offset in self._panels.offsets]
        rows = [as_bits(load_repeated(notes + index * NOTE_BYTES, lanes)) for index in range(height)]
        return Tile([[from_bits(column - row) for column in columns] for row in rows], self._rounding.arithmetic)

    def _add(self, tile: Tile, first: Int, lefts: Sequence[Part], weights: Int, upcoming: Int) -> None:
        ((left, pitch, depth),), done, row_bytes = lefts, 3 * self._third, self._panels.row_bytes
        tile.add_paired_product(left, pitch, weights, self._third, upcoming)
        tile.add_product(left + done * FLOAT_BYTES, pitch, weights + done * row_bytes, row_bytes, depth - done)
