"""What a product multiplies: words of four bytes, each one float or several integers.

Integers travel in vectors that are typed as floats, so that one kernel serves all three precisions.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from converters.kernels.language import Value, at_least, convert, emit, fma, intrinsic, shuffle
from converters.runtime.instruction_sets import InstructionSet

WHOLE = 1.5 * 2**23  # Adding this rounds a float to a whole number, and leaves that in its last bits.
_LEAST_SCALE = 2.0**-126


class Floats:
    per_word = 1

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return fma(left, right, total)

    def add(self, one: Value, other: Value) -> Value:
        return one + other

    def add_sums(self, one: Value, other: Value) -> Value:
        return one + other

    def as_floats(self, total: Value) -> Value:
        return total


@dataclass(frozen=True)
class Integers(Floats):
    """Sums are int32. Of bytes, the left ones are unsigned."""

    target: InstructionSet
    per_word: int

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        sums, operands, bits = as_bits(total), (self._items(left), self._items(right)), 32 * total.lanes
        if self.target.is_emulated:
            widened = map(convert, operands, ("sext" if self.per_word == 2 else "zext", "sext"), ("i32", "i32"))
            products, step = operator.mul(*widened), self.per_word
            parts = (shuffle(products, None, range(first, products.lanes, step)) for first in range(step))
            return from_bits(sum(parts, sums))
        if self.target.has_vnni:
            name = "vpdpwssd" if self.per_word == 2 else "vpdpbusd"
            return from_bits(intrinsic(f"x86.avx512.{name}.{bits}", sums.type, sums, *operands))
        name = "avx512.pmaddw.d.512" if bits == 512 else "avx2.pmadd.wd"
        return from_bits(sums + intrinsic(f"x86.{name}", sums.type, *operands))

    def add(self, one: Value, other: Value) -> Value:
        return emit(one.type, f"bitcast {self._items(one) + self._items(other)} to {one.type}")

    def add_sums(self, one: Value, other: Value) -> Value:
        return from_bits(as_bits(one) + as_bits(other))

    def as_floats(self, total: Value) -> Value:
        return sums_as_floats(as_bits(total))

    def _items(self, words: Value) -> Value:
        kind = f"<{words.lanes * self.per_word} x i{32 // self.per_word}>"
        return emit(kind, f"bitcast {words} to {kind}")


FLOATS = Floats()


def safe_scale(scale: Value) -> Value:
    """One that can be divided by. An infinity becomes NaN, so that no result of its row looks like a number."""
    return at_least(fma(scale, 0, scale), _LEAST_SCALE)


def packed(items: Sequence[Value]) -> Value:
    """Words, from floats to which WHOLE was added."""
    bits = 32 // len(items)
    parts = ((as_bits(item) & (2**bits - 1)) << index * bits for index, item in enumerate(items))
    return functools.reduce(operator.or_, parts)


def sums_as_floats(sums: Value) -> Value:
    return convert(sums, "sitofp", "float")


def as_bits(x: Value) -> Value:
    return convert(x, "bitcast", "i32")


def from_bits(bits: Value) -> Value:
    return convert(bits, "bitcast", "float")
