"""Walks and edits a legacy program through Paddle's own description of it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from paddle.base import core

_NUMBERS = itertools.count()


def blocks(program: core.ProgramDesc) -> list[core.BlockDesc]:
    return [program.block(index) for index in range(program.num_blocks())]


def operators(block: core.BlockDesc) -> list[core.OpDesc]:
    return [block.op(index) for index in range(block.op_size())]


def last_to_first(program: core.ProgramDesc) -> Iterator[tuple[core.BlockDesc, int, core.OpDesc]]:
    """Each operator with its block and index. Inserting or removing one moves only those already seen."""
    for block in blocks(program):
        for index in reversed(range(block.op_size())):
            yield block, index, block.op(index)


def variable(block: core.BlockDesc, name: str) -> core.VarDesc:
    return block.find_var_recursive(name.encode())


def is_tensor(block: core.BlockDesc, name: str) -> bool:
    var = variable(block, name)
    return var is not None and var.type() == core.VarDesc.VarType.DENSE_TENSOR


def infer_again(op: core.OpDesc) -> None:
    """Declares its results by today's rules. Where those fail, the saved declarations stand."""
    with contextlib.suppress(ValueError, RuntimeError, IndexError, OSError):
        op.infer_shape(op.block())


def new_variable(block: core.BlockDesc, dtype: core.VarDesc.VarType, shape: list[int], name: str = "") -> str:
    made = block.var((name or f"inserted.{next(_NUMBERS)}").encode())
    made.set_type(core.VarDesc.VarType.DENSE_TENSOR)
    made.set_dtype(dtype)
    made.set_shape(shape)
    return made.name()
