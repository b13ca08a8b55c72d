"""What a product multiplies: words of four bytes, each one float or several integers.

Integers travel in vectors that are typed as floats, so that one kernel serves all three precisions.
"""

from __future__ import annotations

from dataclasses import dataclass

from converters.kernels.language import Value, convert, emit, fma, intrinsic
from converters.runtime.instruction_sets import InstructionSet


class Floats:
    per_word = 1

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return fma(left, right, total)

    def add(self, one: Value, other: Value) -> Value:
        return one + other


@dataclass(frozen=True)
class Integers(Floats):
    """Sums are int32. Of bytes, the left ones are unsigned."""

    target: InstructionSet
    per_word: int

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        sums, operands, bits = as_bits(total), (self._items(left), self._items(right)), 32 * total.lanes
        if self.target.has_vnni:
            name = "vpdpwssd" if self.per_word == 2 else "vpdpbusd"
            return from_bits(intrinsic(f"x86.avx512.{name}.{bits}", sums.type, sums, *operands))
        name = "avx512.pmaddw.d.512" if bits == 512 else "avx2.pmadd.wd"
        return from_bits(sums + intrinsic(f"x86.{name}", sums.type, *operands))

    def add(self, one: Value, other: Value) -> Value:
        return emit(one.type, f"bitcast {self._items(one) + self._items(other)} to {one.type}")

    def _items(self, words: Value) -> Value:
        kind = f"<{words.lanes * self.per_word} x i{32 // self.per_word}>"
        return emit(kind, f"bitcast {words} to {kind}")


FLOATS = Floats()


def as_bits(x: Value) -> Value:
    return convert(x, "bitcast", "i32")


def from_bits(bits: Value) -> Value:
    return convert(bits, "bitcast", "float")
