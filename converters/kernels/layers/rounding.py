"""Rounds both sides of a product to integers: the weights once, and each row of inputs by a scale of its own.

So nothing is calibrated, and rows never affect each other. A row with a NaN or an infinity gives NaN in every result.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from converters.kernels.arithmetic import Integers, as_bits
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    at_least,
    at_most,
    ceiling,
    choose,
    convert,
    first_lane,
    floats,
    fma,
    load,
    load_repeated,
    loop,
    on_floats,
    store,
    when,
)
from converters.kernels.layers.layer import Call
from converters.kernels.layers.product import Part
from converters.kernels.layers.reductions import KINDS, over_channels, repeated
from converters.kernels.layers.scaling import divided, evened_out

NOTE_BYTES = 4 * FLOAT_BYTES
_SCALE, _INVERSE, _ZERO, SPARE = range(0, NOTE_BYTES, FLOAT_BYTES)  # A row's notes.
_WHOLE = 1.5 * 2**23  # Adding this rounds a float to a whole number, and leaves that in its last bits.
_LEAST_SCALE = 2.0**-126
_ROWS_AT_A_TIME = 8  # Measured together, so that none waits for its square root, and then rounded while in the cache.
_MAX_DEPTH = 2**15
_ROW_CYCLES, _VECTOR_CYCLES, _RESULT_CYCLES = 14, 2.5, 1


def rounding_for(call: Call, matrices: np.ndarray, counts: Sequence[int]) -> Rounding | None:
    """`matrices` is [any, depth, columns], and a row comes in parts of `counts` floats. None if float32 is better."""
    _, depth, columns = matrices.shape
    if call.precision == "fp32" or columns < call.target.lanes:
        return None
    if depth > _MAX_DEPTH or min(counts) < Int8.PER_WORD or not np.isfinite(matrices).all():
        return None
    kind = Int8 if call.precision == "int8" and call.target.has_vnni else Int16
    if kind.cycles(call, counts, columns) > 0.8 * depth * ceiling(columns, call.target.lanes) / 2:
        return None
    return kind(call, matrices, counts)


class Rounding:
    """Word k of a part holds its channels k, k + length and so on, so rounding takes no shuffles."""

    NAME: str
    PER_WORD: int

    def __init__(self, call: Call, matrices: np.ndarray, counts: Sequence[int]) -> None:
        self._call, self._counts = call, counts
        self._firsts = list(itertools.accumulate(counts, initial=0))
        self.arithmetic = Integers(call.target, self.PER_WORD)
        call.precision_used = self.NAME
        _, by_channel, _ = evened_out(matrices.transpose(1, 0, 2).reshape(matrices.shape[1], -1))
        by_channel = divided(by_channel, by_channel.max())
        matrices = divided(matrices, by_channel[:, None])
        by_column = self._column_scales(matrices)
        self._weights = np.rint(divided(matrices, by_column[:, None])).astype(f"i{4 // self.PER_WORD}")
        self._by_channel, self._by_column = call.constant(by_channel), call.constant(by_column)
        self._columns_bytes = matrices.shape[2] * FLOAT_BYTES

    @classmethod
    def cycles(cls, call: Call, counts: Sequence[int], columns: int) -> float:
        """For one row, roughly."""
        lengths, vectors = [ceiling(count, cls.PER_WORD) for count in counts], ceiling(columns, call.target.lanes)
        pieces = sum(ceiling(length, _width(length, call.target.lanes)) for length in lengths) * cls.PER_WORD
        product = sum(lengths) * vectors * (0.5 if call.target.has_vnni else 0.65)
        return product + _ROW_CYCLES + pieces * _VECTOR_CYCLES + vectors * _RESULT_CYCLES

    @property
    def word_count(self) -> int:
        return sum(ceiling(count, self.PER_WORD) for count in self._counts)

    def weights(self) -> np.ndarray:
        """[any, words, columns, the integers of a word]."""
        words = np.zeros(
            (len(self._weights), self.word_count, self._weights.shape[2], self.PER_WORD), self._weights.dtype
        )
        stop = 0
        for first, count in zip(self._firsts, self._counts):
            length, starts = self._members(count)
            stop += length
            for member, start in enumerate(starts):
                if member * length < count:  # The last may overlap the one before, and then has no weights there.
                    own = self._weights[:, first + member * length : first + start + length]
                    words[:, stop - own.shape[1] : stop, :, member] = own
        return words

    def write(self, parts: Sequence[Part], count: Int, target: Int, pitch: int, notes: Int, note_pitch: int) -> None:
        """Rounds `count` rows."""
        for first in loop(0, count, _ROWS_AT_A_TIME):
            stop = at_most(first + _ROWS_AT_A_TIME, count)
            for row in loop(first, stop):
                self._measure([start + row * step for start, step, _ in parts], notes + row * note_pitch)
            for row in loop(first, stop):
                starts = [start + row * step for start, step, _ in parts]
                self._round(starts, notes + row * note_pitch, target + row * pitch)

    def result(self, total: Value, note: Int, offset: Int, bias: Value, matrix: Int = 0) -> Value:
        """From a vector of sums, `offset` bytes into a row of that matrix's product."""
        offset = offset + matrix * self._columns_bytes
        scale = load_repeated(note + _SCALE, total.lanes) * load(self._by_column + offset, total.lanes)
        return fma(self._corrected(convert(as_bits(total), "sitofp", "float"), note, offset), scale, bias)

    def _members(self, count: int) -> tuple[int, list[int]]:
        length = ceiling(count, self.PER_WORD)
        return length, [min(member * length, count - length) for member in range(self.PER_WORD)]

    def _evened(self, starts: Sequence[Int], part: int, offset: Int, width: int) -> Value:
        factors = load(self._by_channel + self._firsts[part] * FLOAT_BYTES + offset, width)
        return load(starts[part] + offset, width) * factors

    def _over_row(self, kind: str, starts: Sequence[Int], measure: Callable[[Value], Value]) -> list[Value]:
        """For each part."""

        def item(part: int, offset: Int, width: int) -> Value:
            return measure(self._evened(starts, part, offset, width))

        lanes = self._call.target.lanes
        return [over_channels(kind, n, lanes, functools.partial(item, part)) for part, n in enumerate(self._counts)]

    def _round(self, starts: Sequence[Int], note: Int, target: Int) -> None:
        bits = 32 // self.PER_WORD
        for part, count in enumerate(self._counts):
            length, members = self._members(count)
            width = _width(length, self._call.target.lanes)
            inverse, zero = load_repeated(note + _INVERSE, width), self._zero(note, width)
            for start in loop(0, length * FLOAT_BYTES, width * FLOAT_BYTES):
                offset = at_most(start, (length - width) * FLOAT_BYTES) if length % width else start
                items = [self._evened(starts, part, offset + first * FLOAT_BYTES, width) for first in members]
                rounded = [as_bits(fma(item, inverse, zero)) & (2**bits - 1) for item in items]
                word = functools.reduce(operator.or_, (item << index * bits for index, item in enumerate(rounded)))
                store(target + offset, word)
            target += length * FLOAT_BYTES

    def _note_scale(self, note: Int, scale: Value) -> Value:
        scale = at_least(fma(scale, 0, scale), _LEAST_SCALE)  # An infinity becomes NaN.
        store(note + _SCALE, scale)
        store(note + _INVERSE, inverse := 1 / scale)
        return inverse

    def _zero(self, note: Int, width: int) -> Value:
        return floats(width, _WHOLE)

    def _corrected(self, total: Value, note: Int, offset: Int) -> Value:
        return total

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _measure(self, starts: Sequence[Int], note: Int) -> None:
        raise NotImplementedError


class Int16(Rounding):
    """Rows and columns are scaled by their Euclidean norms, whose product bounds every sum. So none can overflow."""

    NAME, PER_WORD = "int16", 2
    # Rounding adds at most 91 to a norm. An input plus a weight must fit an int16 too, for paired products.
    _ROW_NORM, _COLUMN_NORM, _MAX_WEIGHT = 22000, 96000, 10000
    _SQUARES = (1e-30, 1e36)  # Sums that have lost nothing to underflow or overflow.

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        norms = np.sqrt(np.einsum("mkj,mkj->mj", matrices, matrices, dtype=np.float64))
        return np.maximum(norms / self._COLUMN_NORM, np.abs(matrices).max(axis=1) / self._MAX_WEIGHT).astype(np.float32)

    def _measure(self, starts: Sequence[Int], note: Int) -> None:
        squares = functools.reduce(operator.add, self._over_row("sum", starts, lambda x: x * x))
        scale = Variable(on_floats("sqrt", squares) * (1 / self._ROW_NORM))
        with when(~first_lane((squares > self._SQUARES[0]) & (squares < self._SQUARES[1]))):
            factor = choose(squares < 1.0, floats(1, 2.0**100), 2.0**-80)

            def square(x: Value) -> Value:
                return (y := x * repeated(factor, x.lanes)) * y

            squares = functools.reduce(operator.add, self._over_row("sum", starts, square))
            scale.value = on_floats("sqrt", squares) * (1 / self._ROW_NORM) / factor
        self._note_scale(note, scale.value)


class Int8(Rounding):
    """Each row's range, widened to include 0, becomes 0 to 255."""

    NAME, PER_WORD = "int8", 4
    _STEPS = 254  # One is left for rounding the zero.

    def __init__(self, call: Call, matrices: np.ndarray, counts: Sequence[int]) -> None:
        super().__init__(call, matrices, counts)
        self._column_sums = call.constant(-self._weights.sum(axis=1, dtype=np.int64))

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        return np.abs(matrices).max(axis=1) / np.float32(127)

    def _measure(self, starts: Sequence[Int], note: Int) -> None:
        highest, lowest = (
            functools.reduce(KINDS[kind][0], self._over_row(kind, starts, lambda x: x)) * (1 / self._STEPS)
            for kind in ("most positive", "most negative")
        )
        inverse = self._note_scale(note, highest - lowest)
        store(note + _ZERO, on_floats("ceil", lowest * inverse * -self._STEPS))

    def _zero(self, note: Int, width: int) -> Value:
        return load_repeated(note + _ZERO, width) + _WHOLE

    def _corrected(self, total: Value, note: Int, offset: Int) -> Value:
        return fma(load_repeated(note + _ZERO, total.lanes), load(self._column_sums + offset, total.lanes), total)


def _width(length: int, lanes: int) -> int:
    return min(lanes, 1 << (length.bit_length() - 1))
