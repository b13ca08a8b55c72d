"""Repairs for variables whose rank is not the one that a 1.x program counts on."""

from __future__ import annotations

from paddle.base import core

from converters.paddle_model.legacy.editing import blocks, is_tensor, last_to_first, new_variable, operators, variable
from converters.paddle_model.legacy.writing import Tensor, Writer


def joins_scalars(op: core.OpDesc) -> bool:
    """A whole reduction gave [1] in Paddle 1.x. Today it is 0-D, which `concat` rejects."""
    names = op.input("X") if op.type() == "concat" else []
    return any(is_tensor(op.block(), name) and not variable(op.block(), name).shape() for name in names)


def restore_joined_scalars(program: core.ProgramDesc) -> None:
    for block, index, op in last_to_first(program):
        if joins_scalars(op):
            w = Writer(block, index)
            parts = [Tensor(w, name) for name in op.input("X")]
            op.set_input("X", [(part if part.rank else part.reshape(1)).name for part in parts])


def even_out_branches(program: core.ProgramDesc) -> None:
    """Mask R-CNN returns its masks from one branch, and the [[-1]] of no detections from the other.

    Such an output leaves every branch with one rank, beside its true shape, and takes that shape again at the end.
    """
    top = program.block(0)
    for fetch in [op for op in operators(top) if op.type() == "fetch"]:
        output = fetch.input("X")[0]
        last = next((op for op in operators(top) if op.type() == "scale" and op.output("Out") == [output]), None)
        if last and _has_several_ranks(program, name := last.input("X")[0]):
            shape = new_variable(top, core.VarDesc.VarType.INT32, [-1])
            for branch in _writers(top, name):
                branch.set_output("Out", [*branch.output("Out"), shape])
                _even_out(program.block(branch._block_attr_id("sub_block")), name, shape)
            w = Writer(top, [op.id() for op in operators(top)].index(last.id()) + 1)
            rank = Tensor(w, name).rank
            scaled = Tensor(w, new_variable(top, variable(top, name).dtype(), [-1] * rank))
            last.set_output("Out", [scaled.name])
            reshape = w.insert("reshape2")
            reshape.set_input("X", [scaled.name])
            reshape.set_input("Shape", [shape])
            reshape.set_output("Out", [output])
            for each in (name, output):
                Tensor(w, each).declared([-1] * rank)


def _writers(block: core.BlockDesc, name: str) -> list[core.OpDesc]:
    return [op for op in operators(block) if name in op.output_arg_names()]


def _has_several_ranks(program: core.ProgramDesc, name: str) -> bool:
    """Whether nothing but branches set it, each by `assign`; one gives fewer axes; and one operator reads it."""
    top = program.block(0)
    branches = _writers(top, name)
    if not is_tensor(top, name) or any(op.type() != "conditional_block" for op in branches):
        return False
    writes = [op for branch in branches for op in _writers(program.block(branch._block_attr_id("sub_block")), name)]
    if not writes or any(op.type() != "assign" for op in writes):
        return False
    ranks = [len(variable(op.block(), op.input("X")[0]).shape()) for op in writes]
    readers = [op for block in blocks(program) for op in operators(block) if name in op.input_arg_names()]
    return min(ranks) < max(ranks) == len(variable(top, name).shape()) and len(readers) == 1


def _even_out(block: core.BlockDesc, name: str, shape: str) -> None:
    for index, op in reversed(list(enumerate(operators(block)))):
        if name in op.output_arg_names():
            w = Writer(block, index)
            value = Tensor(w, op.input("X")[0])
            w.assign(value.sizes(), shape)
            op.set_input("X", [value.unsqueeze(*range(value.rank, Tensor(w, name).rank)).name])
