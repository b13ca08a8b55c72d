"""Layers that combine a pixel's channels, or an image's pixels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from converters.kernels.arithmetic import as_bits, from_bits
from converters.kernels.functions import exp_of_negative
from converters.kernels.language import (
    FLOAT_BYTES,
    Int,
    Value,
    Variable,
    as_floats,
    choose,
    floats,
    fold_lanes,
    intrinsic,
    load,
    loop,
    on_floats,
    shuffle,
    store,
)
from converters.kernels.layers.layer import Call, Layer, likely
from converters.kernels.layers.windows import LOWEST, larger

Combine = Callable[[Value, Value], Value]
_SIDE_BY_SIDE = 4  # Sums that do not wait for each other.


def _by_bits(name: str, one: Value, other: Value) -> Value:
    return from_bits(intrinsic(f"{name}.v{one.lanes}i32", f"<{one.lanes} x i32>", as_bits(one), as_bits(other)))


# How each kind combines two values, and what it starts from.
KINDS: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0),
    "mean": (operator.add, 0),
    "max": (larger, LOWEST),
    # Comparing the bits of floats costs no more, and finds a NaN of that sign too.
    "most positive": (functools.partial(_by_bits, "smax"), 0.0),
    "most negative": (functools.partial(_by_bits, "umax"), -0.0),
}


def combined(kind: str, start: Int, count: Int, step: Int, lanes: int, item: Callable[[Int], Value]) -> Value:
    """Of `item(start + i * step)` for each i below `count`."""
    combine, initial = KINDS[kind]
    totals = [Variable(floats(lanes, initial)) for _ in range(_SIDE_BY_SIDE)]
    together = count - count % _SIDE_BY_SIDE
    for index in loop(0, together, _SIDE_BY_SIDE):
        for k, total in enumerate(totals):
            total.value = combine(total.value, item(start + (index + k) * step))
    for index in loop(together, count):
        totals[0].value = combine(totals[0].value, item(start + index * step))
    return combine(combine(totals[0].value, totals[1].value), combine(totals[2].value, totals[3].value))


def over_channels(kind: str, channels: int, lanes: int, item: Callable[[Int, int], Value]) -> Value:
    """One lane, from `item(offset, lanes)` for pieces that cover each channel once."""
    combine, lanes = KINDS[kind][0], min(lanes, channels)
    total = fold_lanes(
        combined(kind, 0, channels // lanes, lanes * FLOAT_BYTES, lanes, lambda at: item(at, lanes)), combine
    )
    if left := channels % lanes:
        total = combine(total, fold_lanes(item((channels - left) * FLOAT_BYTES, left), combine))
    return total / float(channels) if kind == "mean" else total


def each_piece(channels: int, lanes: int) -> Iterator[tuple[Int, int]]:
    """The offset and the lanes of pieces that cover each channel once."""
    whole = channels - channels % lanes
    yield from ((offset, lanes) for offset in loop(0, whole * FLOAT_BYTES, lanes * FLOAT_BYTES))
    if whole < channels:
        yield whole * FLOAT_BYTES, channels - whole


def _piece(pixel: Int, offset: Int, lanes: int) -> Value:
    return load(pixel + offset, lanes)


def repeated(single: Value, lanes: int) -> Value:
    return shuffle(single, None, [0] * lanes)


@dataclass(eq=False)
class _PerPixel(Layer):
    TAKES_EPILOGUE = True

    def each_pixel(self, call: Call) -> Iterator[tuple[Int, list[Int]]]:
        """Its address in the source, and those of its result."""
        (read,) = self.sources
        call.cycles += 3 * read.count / call.target.lanes + 30
        for row, count in call.each_stretch(self.reads):
            start, results = call[read].row(row), call.pixel_addresses(row)
            for index in loop(0, count):
                yield start + index * read.tensor.pixel_bytes, call.moved(results, index)

    def each_offset(self, call: Call) -> Iterator[Int]:
        offsets = call.vector_offsets()
        yield from loop(0, offsets[-1], call.lanes * FLOAT_BYTES)
        yield offsets[-1]


@dataclass(eq=False)
class ChannelReduction(_PerPixel):
    kind: str

    def write(self, call: Call) -> None:
        for pixel, results in self.each_pixel(call):
            self._write_pixel(call, pixel, results)

    def _write_pixel(self, call: Call, pixel: Int, results: list[Int]) -> None:
        total = over_channels(self.kind, self.sources[0].count, call.target.lanes, functools.partial(_piece, pixel))
        call.store_result(total, results, 0)


@dataclass(eq=False)
class BestChannel(_PerPixel):
    """The first of the largest, as a float."""

    def write(self, call: Call) -> None:
        countdown = call.constant(np.arange(self.sources[0].count, 0, -1))
        for pixel, results in self.each_pixel(call):
            call.store_result(self._search(call, pixel, countdown), results, 0)

    def _search(self, call: Call, pixel: Int, countdown: Int) -> Value:
        channels = self.sources[0].count
        lanes = min(channels, call.target.lanes)

        def largest(initial: float, item: Callable[[Int], Value]) -> Value:
            best, last = Variable(floats(lanes, initial)), (channels - lanes) * FLOAT_BYTES
            for offset in loop(0, last, lanes * FLOAT_BYTES):
                best.value = larger(item(offset), best.value)  # In this order, NaN loses.
            return fold_lanes(larger(item(last), best.value), larger)

        top = repeated(largest(-np.inf, lambda at: load(pixel + at, lanes)), lanes)
        return channels - largest(1, lambda at: choose(load(pixel + at, lanes) == top, load(countdown + at, lanes), 1))


@dataclass(eq=False)
class LayerNorm(_PerPixel):
    """Its scale and shift are in the epilogue."""

    epsilon: float

    def write(self, call: Call) -> None:
        for pixel, results in self.each_pixel(call):
            self._write_pixel(call, pixel, results)

    def _write_pixel(self, call: Call, pixel: Int, results: list[Int]) -> None:
        channels, lanes = self.output.channels, call.lanes
        mean = over_channels("mean", channels, lanes, functools.partial(_piece, pixel))

        def centred(at: Int, n: int) -> Value:
            return load(pixel + at, n) - repeated(mean, n)

        variance = over_channels("mean", channels, lanes, lambda at, n: (x := centred(at, n)) * x)
        factor = repeated(1.0 / on_floats("sqrt", variance + self.epsilon), lanes)
        for offset in self.each_offset(call):
            call.store_result(centred(offset, lanes) * factor, results, offset)


@dataclass(eq=False)
class Softmax(_PerPixel):
    def write(self, call: Call) -> None:
        powers = call.scratch(self.output.channels * FLOAT_BYTES)
        call.cycles += 8 * len(call.vector_offsets())
        for pixel, results in self.each_pixel(call):
            self._write_pixel(call, pixel, powers, results)

    def _write_pixel(self, call: Call, pixel: Int, powers: Int, results: list[Int]) -> None:
        channels, lanes = self.output.channels, call.lanes
        top = over_channels("max", channels, lanes, functools.partial(_piece, pixel))

        def power(at: Int, n: int) -> Value:
            store(powers + at, value := exp_of_negative(load(pixel + at, n) - repeated(top, n)))
            return value

        factor = repeated(1.0 / over_channels("sum", channels, lanes, power), lanes)
        for offset in self.each_offset(call):
            call.store_result(load(powers + offset, lanes) * factor, results, offset)


@dataclass(eq=False)
class PixelReduction(Layer):
    """Over each row, or over a whole image if the source's rows are None. Two in turn keep a large sum accurate."""

    kind: str
    TAKES_EPILOGUE = True

    def write(self, call: Call) -> None:
        (read,) = self.sources
        source = call[read]
        count = source.width if read.rows else source.width * source.height
        call.cycles *= likely(read.tensor.width if read.rows else read.tensor.height)
        for row, image, _ in call.each_row():
            start, results = source.row(row if read.rows else image * source.height), call.pixel_addresses(row)
            for offset in call.each_vector():
                pitch = read.tensor.pixel_bytes
                total = combined(self.kind, start + offset, count, pitch, call.lanes, lambda at: load(at, call.lanes))
                call.store_result(
                    total / as_floats(count, call.lanes) if self.kind == "mean" else total, results, offset
                )
