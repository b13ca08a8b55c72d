"""The part of the kernels' language with which threads share work."""

from __future__ import annotations

from converters.kernels.language import INTEGER, TRUTH, Int, Value, emit, integer, intrinsic, pointer


def load_shared(address: Int) -> Value:
    return emit(INTEGER, f"load atomic i64, {pointer(address)} acquire, align 8")


def add_shared(address: Int, amount: Int) -> Value:
    """Returns the value before."""
    return emit(INTEGER, f"atomicrmw add {pointer(address)}, {integer(amount)} acq_rel, align 8")


def replace_shared(address: Int, expected: Int, new: Int) -> Value:
    """Whether the word was as expected, and so was replaced."""
    text = f"cmpxchg {pointer(address)}, {integer(expected)}, {integer(new)} acq_rel acquire, align 8"
    return emit(TRUTH, f"extractvalue {emit('{ i64, i1 }', text)}, 1")


def pause() -> None:
    intrinsic("x86.sse2.pause", "void")


def yield_to_other_threads() -> None:
    """Linux's sched_yield, since the library imports nothing."""
    emit(INTEGER, 'call i64 asm sideeffect "syscall", "={rax},{rax},~{rcx},~{r11},~{memory}"(i64 24)')


def clock() -> Value:
    return intrinsic("readcyclecounter", INTEGER)
