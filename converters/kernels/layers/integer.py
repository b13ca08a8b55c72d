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


def _passes(rounding: Rounding) -> int:
    return ceiling(rounding.word_count, MAX_DEPTH)


def integer_product(call: Call, rounding: Rounding, bias: np.ndarray) -> Product:
    (words,), passes = rounding.weights(), _passes(rounding)
    words = np.pad(words, [(0, -len(words) % passes), (0, 0), (0, 0)])  # What lies after a row's words meets zeros.
    if rounding.is_paired:
        return _PairedProduct(call, rounding, words, bias, passes)
    doubled = DoubledPanels.if_better(len(bias), [len(words)], call.tile_target) if passes == 1 else None
    return _IntegerProduct(
        call, rounding, words, bias, doubled or Panels.for_columns(len(bias), call.tile_target), passes
    )


class _IntegerProduct(Product):
    def __init__(
        self, call: Call, rounding: Rounding, words: np.ndarray, bias: np.ndarray, panels: Panels, passes: int
    ) -> None:
        super().__init__(call, words.view(np.float32)[..., 0], bias, panels, passes)
        call.cycles += rounding.cycles - self.depth * panels.count * panels.vectors / 2
        self._rounding = rounding

    def write(self, parts: Sequence[Part], count: Int, addresses: Sequence[Int], is_copy: bool = False) -> None:
        call = self._call
        if call.layer.sources[0].tensor.narrow_bytes:
            ((rows, pitch, _),) = parts
            self._notes, self._note_pitch = rows + self._rounding.word_count * FLOAT_BYTES, pitch
        else:
            rows = call.scratch(self.most_rows() * (pitch := row_pitch(self.depth)))
            self._notes, self._note_pitch = call.scratch(round_up(self.most_rows(), IN_STEP) * NOTE_BYTES), NOTE_BYTES
            self._rounding.write(parts, count, rows, pitch, self._notes, review_for(call, self._rounding))
        super().write([(rows, pitch, self.depth)], count, addresses)

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        panels = self._panels
        return panels.tile([[floats(panels.lanes, 0)] * panels.vectors] * height, self._rounding.arithmetic)

    def _result(self, total: Value, row: Int, offset: Int) -> Value:
        bias = load(self._bias + offset, total.lanes)
        return self._rounding.result(total, self._notes + row * self._note_pitch, offset, bias)


class _PairedProduct(_IntegerProduct):
    """As in `paired.py`, but exact: int32 sums may wrap around on the way, since the last one fits."""

    def __init__(self, call: Call, rounding: Rounding, words: np.ndarray, bias: np.ndarray, passes: int) -> None:
        by_pass = words.reshape(passes, -1, *words.shape[1:])
        self._third = third = by_pass.shape[1] // 3
        super().__init__(call, rounding, in_threes(by_pass), bias, Panels.for_pairs(len(bias), call.target), passes)
        pairs = np.einsum("pkjh,pkjh->j", by_pass[:, :third], by_pass[:, third : 2 * third], dtype=np.int32)
        self._column_pairs = call.constant((-pairs).view(np.float32))

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        lanes, notes = self._panels.lanes, self._notes + first * self._note_pitch + SPARE_NOTE
        columns = [as_bits(load(self._column_pairs + channel + offset, lanes)) for offset in self._panels.offsets]
        rows = [as_bits(load_repeated(notes + index * self._note_pitch, lanes)) for index in range(height)]
        return Tile([[from_bits(column - row) for column in columns] for row in rows], self._rounding.arithmetic)

    def _add(self, tile: Tile, first: Int, lefts: Sequence[Part], weights: Int, upcoming: Int) -> None:
        ((left, pitch, depth),), done, row_bytes = lefts, 3 * self._third, self._panels.row_bytes
        tile.add_paired_product(left, pitch, weights, self._third, upcoming)
        tile.add_product(left + done * FLOAT_BYTES, pitch, weights + done * row_bytes, row_bytes, depth - done)


def review_for(call: Call, rounding: Rounding) -> Review | None:
    """For a paired product: the sum of each row's own pairs, and whether a value is too large to add a weight to."""
    if not rounding.is_paired:
        return None
    passes, lanes, arithmetic = _passes(rounding), call.target.lanes, rounding.arithmetic
    depth = ceiling(rounding.word_count, passes)
    apart, whole = depth // 3 * FLOAT_BYTES, depth // 3 // lanes * lanes * FLOAT_BYTES
    in_last = call.constant(np.where(np.arange(lanes) < depth // 3 % lanes, -1, 0).astype(np.int32).view(np.float32))

    def review(rows: Sequence[Int]) -> tuple[Value, Value]:
        zeros = floats(lanes, 0)
        totals, excesses = [Variable(zeros) for _ in rows], [Variable(as_bits(zeros)) for _ in rows]
        limit = from_bits(as_bits(zeros) + PAIRED_LIMIT * _BOTH_HALVES)

        def add(offset: Int, wanted: Value | int) -> None:
            for words, total, excess in zip(rows, totals, excesses):
                one, other = (from_bits(as_bits(load(words + offset + at, lanes)) & wanted) for at in (0, apart))
                total.value = arithmetic.multiply_add(one, other, total.value)
                excess.value |= as_bits(arithmetic.add(one, limit)) | as_bits(arithmetic.add(other, limit))

        for start in loop(0, passes * depth * FLOAT_BYTES, depth * FLOAT_BYTES):
            for offset in loop(0, whole, lanes * FLOAT_BYTES):
                add(start + offset, -1)
            if whole < apart:
                add(start + whole, as_bits(load(in_last, lanes)))
        sums = fold_each([as_bits(total.value) for total in totals], operator.add)
        excess = fold_each([excess.value for excess in excesses], operator.or_)
        return sums, (excess & 2 * PAIRED_LIMIT * _BOTH_HALVES) != 0

    return review
