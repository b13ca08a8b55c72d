"""Runs a GPU kernel on the CPU, so that it is checked like any other before a GPU sees it.

Each of a block's threads has its own stack. They take turns, and each runs until its next barrier.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from converters.kernels.gpu.blocks import Kernel
from converters.kernels.language import (
    LINE_BYTES,
    WORD_BYTES,
    Function,
    Int,
    Value,
    call_address,
    load_word,
    loop,
    module,
    perform,
    repeat,
    stack,
    store,
)
from converters.kernels.records import Record

# Writes a kernel, given its block's index, its thread's, its shared memory and its own arguments; and a barrier.
Body = Callable[[Sequence[Int], Callable[[], None]], None]

_STACK_BYTES = 32 * 1024 + LINE_BYTES
_MOST_THREADS = 512
WORKSPACE_BYTES = _MOST_THREADS * _STACK_BYTES
_SWAP = "push %rbp; lea 1f(%rip), %rax; push %rax; mov %rsp, (%rdi); mov (%rsi), %rsp; pop %rax; jmp *%rax; 1: pop %rbp"
_CHANGED = ("rax", "rbx", "r12", "r13", "r14", "r15", "memory")  # Callers save the rest.


class _Thread(Record):
    """At the low end of its stack's memory."""

    own_stack: Int
    callers_stack: Int
    is_done: Int
    block: Int
    number: Int
    shared: Int
    arguments: Int
    body: Int


def emulated(kernel: Kernel, body: Body, argument_count: int) -> Callable[[Int, Int, Int], object]:
    """What launches it, given the number of blocks, the address of the arguments, and WORKSPACE_BYTES of memory."""
    assert kernel.THREADS <= _MOST_THREADS

    def write_thread(address: Int) -> None:
        thread = _Thread(address)
        words = [load_word(thread.arguments + index * WORD_BYTES) for index in range(argument_count)]
        body([thread.block, thread.number, thread.shared, *words], functools.partial(_pause, thread))

    code = module().function(write_thread, 1)
    grid = module().function(functools.partial(_write_grid, kernel.THREADS, kernel.shared_bytes), 4)
    return functools.partial(grid, code.address)


def _write_grid(threads: int, shared_bytes: int, code: Int, blocks: Int, arguments: Int, workspace: Int) -> None:
    shared = stack(shared_bytes + 1)
    for block in loop(0, blocks):
        for offset in loop(0, shared_bytes, WORD_BYTES):
            store(shared + offset, -1)  # NaNs, so that a read which lacks its barrier shows.
        for number in loop(0, threads):
            thread = _Thread(workspace + (number * _STACK_BYTES if shared_bytes else 0))
            thread.set(is_done=0, block=block, number=number, shared=shared, arguments=arguments, body=code)
            if shared_bytes:
                thread.own_stack = top = thread.address + (_STACK_BYTES - 2 * WORD_BYTES)
                store(top, module().function(_write_start, 2).address)
            else:
                call_address(code, thread.address)
        if shared_bytes:
            _take_turns(threads, workspace)


def _take_turns(threads: int, workspace: Int) -> None:
    with repeat() as only_while:
        only_while(_Thread(workspace).is_done == 0)
        for address in loop(workspace, workspace + threads * _STACK_BYTES, _STACK_BYTES):
            _swap()(address + WORD_BYTES, address)


def _write_start(_: Int, address: Int) -> None:
    """A thread's first turn jumps here, with the swap's arguments still in place."""
    thread = _Thread(address)
    call_address(thread.body, address)
    thread.is_done = 1
    _pause(thread)


def _pause(thread: _Thread) -> None:
    _swap()(thread.address, thread.address + WORD_BYTES)


def _swap() -> Function:
    """Leaves the stack pointer at its first argument, and goes on from the one at its second."""

    def write(here: Value, there: Value) -> None:
        changed = ",".join(f"~{{{name}}}" for name in _CHANGED)
        perform(f'call void asm sideeffect "{_SWAP}", "{{rdi}},{{rsi}},{changed}"({here}, {there})')

    return module().function(write, 2)
