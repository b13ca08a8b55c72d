"""Rounds both sides of a product to integers: the weights once, and each row of inputs by a scale of its own.

So nothing is calibrated, and rows never affect each other. A row with a NaN or an infinity gives NaN in every result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters.converted import EXACT_INTEGERS
from converters.kernels.arithmetic import WHOLE, Integers, as_bits, packed, safe_scale, sums_as_floats
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    any_lane,
    at_most,
    ceiling,
    choose,
    floats,
    fma,
    fold_each,
    joined,
    load,
    load_repeated,
    loop,
    on_floats,
    repeat,
    shuffle,
    store,
    when,
)
from converters.kernels.layers.layer import Call
from converters.kernels.layers.product import Part
from converters.kernels.layers.reductions import KINDS, each_piece
from converters.kernels.layers.scaling import channel_magnitudes, divided, magnitudes

# Of the words of rows that go in step. For each: a number to note, and whether it must be rounded to half the size.
Review = Callable[[Sequence[Int]], tuple[Value, Value]]
# A kind of `KINDS`, and the new total from the old one, a vector of inputs, their row and their offset in it.
Measure = tuple[str, Callable[[Value, Value, int, Int], Value]]
Rows = Sequence[Sequence[Int]]  # For each row that goes in step, where its parts start.

NOTE_BYTES = 4 * FLOAT_BYTES
_SCALE, _INVERSE, _SHIFT, SPARE_NOTE = range(0, NOTE_BYTES, FLOAT_BYTES)  # A row's notes.
PAIRED_LIMIT = 2**14  # Of inputs and weights that are added to each other.
_PAIRED_DEPTH, _PAIRED_COLUMNS = 64, 64
IN_STEP = 4  # Rows that share their constants, and the steps from their sums to their scales.
_WAITING_FLOATS = 4096  # Measured before any is rounded, so that none waits for its scale while all stay in the cache.
_MAX_DEPTH = 2**15
_MIN_WEIGHTS_FOR_ONE_PIXEL = 2**18  # A gate saves no time, and its errors reach every pixel.
_ROW_CYCLES, _VECTOR_CYCLES, _RESULT_CYCLES = 6, 1.75, 1


@dataclass(frozen=True)
class Grid:
    """Of a product that is quantised already."""

    step: float
    zero: int  # The levels below 0.
    column_steps: np.ndarray


def rounding_for(call: Call, matrices: np.ndarray, counts: Sequence[int], grid: Grid | None = None) -> Rounding | None:
    """`matrices` is [any, depth, columns], and a row comes in parts of `counts` floats. None if float32 is better."""
    _, depth, columns = matrices.shape
    if call.precision == "fp32" and not grid:
        return None
    if columns < call.target.lanes or min(counts) < 4 or depth > _MAX_DEPTH:
        return None
    if not np.isfinite(matrices).all():
        return None
    if call.layer.output.sizes[1:] == (1, 1) and matrices.size < _MIN_WEIGHTS_FOR_ONE_PIXEL:
        return None
    per_word = 4 if call.target.has_vnni and (grid or call.precision == "int8") else 2
    if _cycles(call, counts, columns, per_word) > 0.8 * depth * ceiling(columns, call.target.lanes) / 2:
        return None
    if grid:
        return _OnGrid(call, matrices, counts, per_word, grid)
    return (_Int8 if per_word == 4 else _Int16)(call, matrices, counts, per_word)


def _cycles(call: Call, counts: Sequence[int], columns: int, per_word: int) -> float:
    """For one row, roughly."""
    lengths, vectors = [ceiling(count, per_word) for count in counts], ceiling(columns, call.target.lanes)
    pieces = sum(ceiling(length, _width(length, call.target.lanes)) for length in lengths) * per_word
    product = sum(lengths) * vectors * (0.5 if call.target.has_vnni else 0.65)
    return product + _ROW_CYCLES + pieces * _VECTOR_CYCLES + vectors * _RESULT_CYCLES


class Rounding:
    """Word k of a part holds its channels k, k + length and so on, so rounding takes no shuffles."""

    NAME: str
    is_paired = False

    def __init__(self, call: Call, matrices: np.ndarray, counts: Sequence[int], per_word: int) -> None:
        self._call, self._counts, self._per_word = call, counts, per_word
        self.cycles = _cycles(call, counts, matrices.shape[2], per_word)
        self._firsts = list(itertools.accumulate(counts, initial=0))
        self.arithmetic = Integers(call.target, self._per_word)
        call.precision_used = self.NAME
        by_channel = self._channel_scales(matrices)
        matrices = divided(matrices, by_channel[:, None])
        by_column = self._column_scales(matrices)
        self._weights = np.rint(divided(matrices, by_column[:, None])).astype(f"i{4 // self._per_word}")
        self._by_channel, self._by_column = call.constant(by_channel), call.constant(by_column)
        self._columns_bytes = matrices.shape[2] * FLOAT_BYTES
        self._prepare(matrices, by_channel)

    @property
    def word_count(self) -> int:
        return sum(ceiling(count, self._per_word) for count in self._counts)

    def weights(self) -> np.ndarray:
        """[any, words, columns, the integers of a word]."""
        words = np.zeros(
            (len(self._weights), self.word_count, self._weights.shape[2], self._per_word), self._weights.dtype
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

    def write(
        self, parts: Sequence[Part], count: Int, target: Int, pitch: int, notes: Int, review: Review | None = None
    ) -> None:
        """Rounds `count` rows. `notes` must have room for whole steps."""
        together = IN_STEP * min(4, max(1, _WAITING_FLOATS // (IN_STEP * sum(self._counts))))

        def each_step(first: Int) -> Iterator[tuple[Rows, Int, list[Int]]]:
            for top in loop(first, at_most(first + together, count), IN_STEP):
                rows = [top, *(at_most(top + index, count - 1) for index in range(1, IN_STEP))]
                starts = [[start + row * step for start, step, _ in parts] for row in rows]
                yield starts, notes + top * NOTE_BYTES, [target + row * pitch for row in rows]

        for first in loop(0, count, together):
            for rows, note, _ in each_step(first):
                _write_notes(note, *self._measure(rows))
            for rows, note, words in each_step(first):
                if not review:
                    self._round(rows, note, words)
                    continue
                with repeat() as only_while:
                    self._round(rows, note, words)
                    spare, is_too_large = review(words)
                    for index in range(IN_STEP):
                        store(note + index * NOTE_BYTES + SPARE_NOTE, shuffle(spare, None, [index]))
                    scale, shift = (_read_notes(note, place) for place in (_SCALE, _SHIFT))
                    only_while(any_lane(is_too_large & (scale > 0.0)))  # Not NaN.
                    _write_notes(note, safe_scale(choose(is_too_large, scale * 2, scale)), shift)

    def result(self, total: Value, note: Int, offset: Int, bias: Value, matrix: Int = 0) -> Value:
        """From a vector of sums, `offset` bytes into a row of that matrix's product."""
        offset = offset + matrix * self._columns_bytes
        scale = load_repeated(note + _SCALE, total.lanes) * load(self._by_column + offset, total.lanes)
        return self._restored(as_bits(total), scale, bias, note, offset)

    def _members(self, count: int) -> tuple[int, list[int]]:
        length = ceiling(count, self._per_word)
        return length, [min(member * length, count - length) for member in range(self._per_word)]

    def _evened(self, rows: Rows, part: int, offset: Int, width: int) -> list[Value]:
        factors = load(self._by_channel + self._firsts[part] * FLOAT_BYTES + offset, width)
        return [load(starts[part] + offset, width) * factors for starts in rows]

    def _over_rows(self, rows: Rows, *measures: Measure) -> list[Value]:
        """For each measure, a lane for each row."""
        lanes = min(self._call.target.lanes, 1 << (max(self._counts) - 1).bit_length())
        totals = [[Variable(floats(lanes, KINDS[kind][1])) for _ in rows] for kind, _ in measures]
        for part, count in enumerate(self._counts):
            for offset, width in each_piece(count, lanes):
                pieces, in_row = self._evened(rows, part, offset, width), self._firsts[part] * FLOAT_BYTES + offset
                for (_, add), variables in zip(measures, totals):
                    for row, (total, x) in enumerate(zip(variables, pieces)):
                        total.value = add(total.value, _widened(x, lanes), row, in_row)
        return [fold_each([total.value for total in own], KINDS[kind][0]) for (kind, _), own in zip(measures, totals)]

    def _round(self, rows: Rows, note: Int, targets: Sequence[Int]) -> None:
        done = 0
        for part, count in enumerate(self._counts):
            length, members = self._members(count)
            width = _width(length, self._call.target.lanes)
            notes = [
                [load_repeated(note + row * NOTE_BYTES + place, width) for place in (_INVERSE, _SHIFT)]
                for row in range(len(rows))
            ]
            for start in loop(0, length * FLOAT_BYTES, width * FLOAT_BYTES):
                offset = at_most(start, (length - width) * FLOAT_BYTES) if length % width else start
                rounded = []
                for place in (offset + first * FLOAT_BYTES for first in members):
                    pieces, in_row = self._evened(rows, part, place, width), self._firsts[part] * FLOAT_BYTES + place
                    rounded.append(
                        [self._rounded(x, inverse, shift, in_row) for x, (inverse, shift) in zip(pieces, notes)]
                    )
                for target, items in zip(targets, zip(*rounded)):
                    store(target + done + offset, packed(items))
            done += length * FLOAT_BYTES

    def _resting(self, matrices: np.ndarray) -> np.ndarray:
        return np.resize(self._call.resting, matrices.shape[1]).astype(np.float64)

    def _channel_scales(self, matrices: np.ndarray) -> np.ndarray:
        by_channel = channel_magnitudes(matrices.transpose(1, 0, 2).reshape(matrices.shape[1], -1), magnitudes)
        return divided(by_channel, by_channel.max())

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _prepare(self, matrices: np.ndarray, by_channel: np.ndarray) -> None:
        raise NotImplementedError

    def _measure(self, rows: Rows) -> tuple[Value, Value]:
        """Their scales, which are safe to divide by, and their shifts."""
        raise NotImplementedError

    def _rounded(self, x: Value, inverse: Value, shift: Value, offset: Int) -> Value:
        """Plus WHOLE."""
        raise NotImplementedError

    def _restored(self, total: Value, scale: Value, bias: Value, note: Int, offset: Int) -> Value:
        raise NotImplementedError


class _Int16(Rounding):
    """Rows and columns are scaled by their Euclidean norms, whose product bounds every sum. So none can overflow.

    What a row has along the direction of its resting values is multiplied in float32, which leaves a smaller norm.
    """

    NAME = "int16"
    _ROW_NORM, _COLUMN_NORM = 32600, 65500  # Rounding adds at most 91 to each.
    _SQUARES = (1e-30, 1e36)  # Sums that have lost nothing to underflow or overflow.
    _LEAST_SHARE = 1e-3  # Of a row's squares, since their difference is inexact.

    def __init__(self, call: Call, matrices: np.ndarray, counts: Sequence[int], per_word: int) -> None:
        is_large = matrices.shape[1] >= _PAIRED_DEPTH and matrices.shape[2] >= _PAIRED_COLUMNS
        self.is_paired = call.target.has_spare_adders and len(matrices) == 1 and is_large
        super().__init__(call, matrices, counts, per_word)
        self.cycles *= 0.8 if self.is_paired else 1

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        largest = (PAIRED_LIMIT if self.is_paired else 2**15) - 1
        norms = np.sqrt(np.einsum("mkj,mkj->mj", matrices, matrices, dtype=np.float64))
        return np.maximum(norms / self._COLUMN_NORM, np.abs(matrices).max(axis=1) / largest).astype(np.float32)

    def _prepare(self, matrices: np.ndarray, by_channel: np.ndarray) -> None:
        resting = self._resting(matrices) * by_channel
        self._is_centred = len(matrices) == 1 and 0 < (norm := np.linalg.norm(resting)) < np.inf
        if self._is_centred:
            direction = (resting / norm).astype(np.float32)
            self._direction, self._its_product = map(
                self._call.constant, (np.pad(-direction, (0, self._call.target.lanes)), direction @ matrices[0])
            )

    def _measure(self, rows: Rows) -> tuple[Value, Value]:
        measures: list[Measure] = [("sum", lambda total, x, *_: fma(x, x, total))]
        if self._is_centred:
            measures.append(("sum", lambda total, x, _, at: fma(x, load(self._direction + at, x.lanes), total)))
        squares, *against = self._over_rows(rows, *measures)
        left = squares * (1 + self._LEAST_SHARE) - against[0] * against[0] if against else squares
        scale = Variable(on_floats("sqrt", left) * (1 / self._ROW_NORM))
        shift = Variable(-against[0] if against else floats(IN_STEP, 0))
        is_usual = (squares > self._SQUARES[0]) & (squares < self._SQUARES[1])
        with when(any_lane(~is_usual)):
            factor = choose(is_usual, 1.0, choose(squares < 1.0, floats(IN_STEP, 2.0**100), 2.0**-80))

            def add(total: Value, x: Value, row: int, _: Int) -> Value:
                return fma(y := x * shuffle(factor, None, [row] * x.lanes), y, total)

            (squares,) = self._over_rows(rows, ("sum", add))
            scale.value = choose(is_usual, scale.value, on_floats("sqrt", squares) * (1 / self._ROW_NORM) / factor)
            shift.value = choose(is_usual, shift.value, 0.0)
        return safe_scale(scale.value), shift.value

    def _rounded(self, x: Value, inverse: Value, shift: Value, offset: Int) -> Value:
        return fma(fma(shift, load(self._direction + offset, x.lanes), x) if self._is_centred else x, inverse, WHOLE)

    def _restored(self, total: Value, scale: Value, bias: Value, note: Int, offset: Int) -> Value:
        if self._is_centred:
            bias = fma(load_repeated(note + _SHIFT, total.lanes), load(self._its_product + offset, total.lanes), bias)
        return fma(sums_as_floats(total), scale, bias)


class _Int8(Rounding):
    """Each row's range, widened to include 0, becomes 0 to 255."""

    NAME = "int8"
    _STEPS = 254  # One is left for rounding the zero.

    def _channel_scales(self, matrices: np.ndarray) -> np.ndarray:
        """A channel that is loud at rest would widen every row's range."""
        by_channel = super()._channel_scales(matrices)
        loudness = np.abs(self._resting(matrices)) * by_channel
        return (by_channel / np.sqrt(1 + divided(loudness, np.sqrt(np.mean(loudness**2))))).astype(np.float32)

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        return np.abs(matrices).max(axis=1) / np.float32(127)

    def _prepare(self, matrices: np.ndarray, by_channel: np.ndarray) -> None:
        self._column_sums = self._call.constant(-self._weights.sum(axis=1, dtype=np.int64))

    def _measure(self, rows: Rows) -> tuple[Value, Value]:
        highest, lowest = self._over_rows(rows, _plain("most positive"), _plain("most negative"))
        scale = safe_scale(highest * (1 / self._STEPS) - lowest * (1 / self._STEPS))
        return scale, on_floats("ceil", -lowest * (1 / scale))

    def _rounded(self, x: Value, inverse: Value, shift: Value, offset: Int) -> Value:
        return fma(x, inverse, shift + WHOLE)

    def _restored(self, total: Value, scale: Value, bias: Value, note: Int, offset: Int) -> Value:
        zero = load_repeated(note + _SHIFT, total.lanes)
        return fma(fma(zero, load(self._column_sums + offset, total.lanes), sums_as_floats(total)), scale, bias)


class _OnGrid(Rounding):
    """It only recovers the levels, so the product is exact."""

    NAME = EXACT_INTEGERS

    def __init__(self, call: Call, matrices: np.ndarray, counts: Sequence[int], per_word: int, grid: Grid) -> None:
        self._grid = grid
        super().__init__(call, matrices, counts, per_word)

    def _channel_scales(self, matrices: np.ndarray) -> np.ndarray:
        return np.ones(matrices.shape[1], np.float32)

    def _column_scales(self, matrices: np.ndarray) -> np.ndarray:
        return self._grid.column_steps[None]

    def _prepare(self, matrices: np.ndarray, by_channel: np.ndarray) -> None:
        self._excess = self._call.constant(
            (self._weights.sum(axis=1, dtype=np.int32) * self._grid.zero).view(np.float32)
        )

    def _measure(self, rows: Rows) -> tuple[Value, Value]:
        (sums,) = self._over_rows(rows, _plain("sum"))
        return safe_scale(fma(sums, 0, self._grid.step)), floats(IN_STEP, 0)  # The step, or NaN.

    def _rounded(self, x: Value, inverse: Value, shift: Value, offset: Int) -> Value:
        return fma(x, inverse, WHOLE + self._grid.zero)

    def _restored(self, total: Value, scale: Value, bias: Value, note: Int, offset: Int) -> Value:
        return fma(sums_as_floats(total - as_bits(load(self._excess + offset, total.lanes))), scale, bias)


def _plain(kind: str) -> Measure:
    return kind, lambda total, x, *_: KINDS[kind][0](total, x)


def _widened(x: Value, lanes: int) -> Value:
    """With zeros, which change no measure."""
    return x if x.lanes == lanes else shuffle(x, floats(x.lanes, 0), [min(lane, x.lanes) for lane in range(lanes)])


def _write_notes(notes: Int, scale: Value, shift: Value) -> None:
    by_note = joined([scale, 1 / scale, shift, shift])
    store(notes, shuffle(by_note, None, [note * IN_STEP + row for row in range(IN_STEP) for note in range(4)]))


def _read_notes(notes: Int, place: int) -> Value:
    return shuffle(load(notes, 4 * IN_STEP), None, range(place // FLOAT_BYTES, 4 * IN_STEP, 4))


def _width(length: int, lanes: int) -> int:
    return min(lanes, 1 << (length.bit_length() - 1))
