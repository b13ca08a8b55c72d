"""A product with a third fewer multiplications, for processors whose adders work beside their multipliers.

Winograd's inner product (1968) gives two terms with one multiplication: a b + a' b' = (a + b')(a' + b) - a a' - b b'.
The last two are summed once for each row and each column. Two terms in three go this way, which keeps both kinds of
unit busy.

A sum of unlike magnitudes would lose digits, so every channel, column and row is first brought to a magnitude near 1,
exactly, by a power of two. Rows never mix. One that cannot be scaled, say for an infinity, is multiplied plainly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    choose,
    convert,
    either,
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
from converters.kernels.layers.product import Part, Product, passes_for, row_pitch
from converters.kernels.layers.reductions import each_piece, over_channels, repeated
from converters.kernels.layers.scaling import evened_out, is_sparse
from converters.kernels.layers.tiles import Panels, Tile

_ROW_CYCLES, _VECTOR_CYCLES = 25, 11  # To scale a row: once, and for each vector of it.
_SQUARES = (1e-30, 1e36)  # The mean squares of a row that have lost nothing to underflow or overflow.
# Each row's notes.
_SCALE, _OWN_PAIRS, _IS_PLAIN = (index * FLOAT_BYTES for index in range(3))
_NOTE_BYTES = 4 * FLOAT_BYTES


def paired_product(call: Call, matrix: np.ndarray, bias: np.ndarray) -> Product | None:
    """None where the plain product is faster, or safer."""
    (depth, columns), lanes = matrix.shape, call.target.lanes
    saved, spent = depth * (columns / lanes) / 6, _ROW_CYCLES + depth / lanes * _VECTOR_CYCLES + columns / lanes * 1.5
    if not call.target.has_spare_adders or saved < spent or not np.isfinite(matrix).all():
        return None
    scaled, by_channel, by_column = evened_out(matrix)
    if is_sparse(scaled, by_channel, by_column):
        return None
    return _PairedProduct(call, scaled, bias, by_channel, by_column)


def in_threes(by_pass: np.ndarray) -> np.ndarray:
    """[pass, channel, ...] as [channel, ...], with the three channels that go together side by side."""
    passes, depth, *rest = by_pass.shape
    groups = by_pass[:, : depth // 3 * 3].reshape(passes, 3, -1, *rest).swapaxes(1, 2).reshape(passes, -1, *rest)
    return np.concatenate([groups, by_pass[:, depth // 3 * 3 :]], axis=1).reshape(-1, *rest)


class _PairedProduct(Product):
    """In each pass, channel k is paired with channel k + third, and channel k + 2 * third goes with them alone."""

    def __init__(
        self, call: Call, matrix: np.ndarray, bias: np.ndarray, by_channel: np.ndarray, by_column: np.ndarray
    ) -> None:
        passes = passes_for(len(matrix))
        self._third = third = len(matrix) // passes // 3
        # Inputs are often all positive. With every other pair's product negative, their sums stay small.
        signs = np.ones((passes, len(matrix) // passes), np.float32)
        signs[:, :third:2] = -1
        by_pass = matrix.reshape(*signs.shape, -1) * signs[..., None]
        firsts, seconds = by_pass[:, :third], by_pass[:, third : 2 * third]
        super().__init__(call, in_threes(by_pass), bias, Panels.for_pairs(matrix.shape[1], call.target), passes)
        call.cycles -= self.depth * self._panels.count * self._panels.vectors / 6 - _ROW_CYCLES
        self._by_channel, self._by_column = call.constant(by_channel * signs.ravel()), call.constant(by_column)
        self._column_pairs = call.constant(-np.einsum("pkj,pkj->j", firsts, seconds, dtype=np.float64))
        self._notes = call.scratch(self.most_rows() * _NOTE_BYTES)

    def write(self, parts: Sequence[Part], count: Int, addresses: Sequence[Int], is_copy: bool = False) -> None:
        pitch = row_pitch(self.depth)
        rows = parts[0][0] if is_copy else self._call.scratch(self.most_rows() * pitch)
        self._has_plain_rows = Variable(0)
        for row in loop(0, count):
            self._scale(
                [(start + row * step, step, n) for start, step, n in parts], rows + row * pitch, self._note(row)
            )
        for row in loop(0, count):
            store(self._note(row) + _OWN_PAIRS, self._own_pairs(rows + row * pitch))
        super().write([(rows, pitch, self.depth)], count, addresses)

    def _note(self, row: Int) -> Int:
        return self._notes + row * _NOTE_BYTES

    def _scale(self, parts: Sequence[Part], target: Int, note: Int) -> None:
        lanes, firsts = self._call.target.lanes, np.cumsum([0, *(n * FLOAT_BYTES for *_, n in parts)]).tolist()

        def balanced(part: int, offset: Int, width: int) -> Value:
            return load(parts[part][0] + offset, width) * load(self._by_channel + firsts[part] + offset, width)

        def total(measure: str) -> Value:
            def of_part(part: int) -> Value:
                def item(offset: Int, width: int) -> Value:
                    x = balanced(part, offset, width)
                    return x * x if measure == "squares" else on_floats("fabs", x)

                return over_channels("sum", parts[part][2], lanes, item)

            return sum(map(of_part, range(1, len(parts))), of_part(0))

        squares = total("squares") * (2 / self.depth)  # Doubled, so that halving its exponent rounds to the nearest.
        exponent = ((convert(squares, "bitcast", "i32") + (127 << 23)) >> 24 & 255) << 23
        scale, inverse = (Variable(convert(bits, "bitcast", "float")) for bits in (exponent, (254 << 23) - exponent))
        store(note + _IS_PLAIN, floats(1, 0))
        with when(~first_lane((squares > _SQUARES[0]) & (squares < _SQUARES[1]))):
            is_zero = first_lane(total("sizes") == 0.0)
            scale.value, inverse.value = choose(is_zero, floats(1, 0), 1.0), 1.0
            store(note + _IS_PLAIN, scale.value)
            self._has_plain_rows.value |= choose(is_zero, 0, 1)
        store(note + _SCALE, scale.value)
        for part, (*_, count) in enumerate(parts):
            for offset, width in each_piece(count, lanes):
                store(target + firsts[part] + offset, balanced(part, offset, width) * repeated(inverse.value, width))

    def _own_pairs(self, row: Int) -> Value:
        total, step, apart = Variable(floats(1, 0)), self.depth // self._passes * FLOAT_BYTES, self._third * FLOAT_BYTES
        for start in loop(0, self.depth * FLOAT_BYTES, step):

            def pair(offset: Int, width: int, first: Int = row + start) -> Value:
                return load(first + offset, width) * load(first + apart + offset, width)

            total.value += over_channels("sum", self._third, self._call.target.lanes, pair)
        return total.value

    def _each_tile(self, count: Int) -> Iterator[tuple[Int, int, Int]]:
        return self._panels.each_tile(count, one_by_one=self._has_plain_rows.value > 0)

    def _is_plain(self, row: Int) -> Value:
        return first_lane(load(self._note(row) + _IS_PLAIN, 1) > 0.0)

    def _start(self, first: Int, height: int, channel: Int) -> Tile:
        lanes = self._panels.lanes
        columns = [load(self._column_pairs + channel + offset, lanes) for offset in self._panels.offsets]
        rows = [load_repeated(self._note(first) + index * _NOTE_BYTES + _OWN_PAIRS, lanes) for index in range(height)]
        sums = [[column - row for column in columns] for row in rows]
        return Tile(sums if height > 1 else [[choose(self._is_plain(first), 0.0, total) for total in sums[0]]])

    def _add(self, tile: Tile, first: Int, lefts: Sequence[Part], weights: Int, upcoming: Int) -> None:
        ((left, pitch, depth),), third, row_bytes = lefts, self._third, self._panels.row_bytes
        for is_plain in either(self._is_plain(first)) if tile.height == 1 else [False]:
            if not is_plain:
                tile.add_paired_product(left, pitch, weights, third, upcoming)
                continue
            for member in loop(0, 3):
                tile.add_product(
                    left + member * (third * FLOAT_BYTES), pitch, weights + member * row_bytes, 3 * row_bytes, third
                )
        done = 3 * third
        tile.add_product(left + done * FLOAT_BYTES, pitch, weights + done * row_bytes, row_bytes, depth - done)

    def _result(self, total: Value, row: Int, offset: Int) -> Value:
        by_row = total * load_repeated(self._note(row) + _SCALE, total.lanes)
        return fma(by_row, load(self._by_column + offset, total.lanes), load(self._bias + offset, total.lanes))
