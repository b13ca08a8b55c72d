"""Repairs around Paddle's translator, which loses some of what a legacy program means to Paddle's own executor."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator

from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

from converters.paddle_model.legacy.editing import (
    blocks,
    infer_again,
    is_tensor,
    last_to_first,
    new_variable,
    operators,
    variable,
)
from converters.paddle_model.legacy.writing import Tensor, Writer
from converters.paddle_model.program import Json, tagged, top_block
from converters.paddle_model.weights import DTYPES

_BROADCAST_BY_AXIS = {
    f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "min", "max", "pow", "mod", "floordiv")
}
_INSISTED_ON = {"norm": ["Norm"], "flatten2": ["XShape"], "gru": ["BatchGate", "BatchResetHiddenPrev", "BatchHidden"]}
_FINER_THAN_FLOAT32 = (core.VarDesc.VarType.INT32, core.VarDesc.VarType.INT64, core.VarDesc.VarType.FP64)


def update_ranks(program: core.ProgramDesc) -> None:
    """Before Paddle had 0-D tensors, scalars were declared [1]. Today's kernels return them as 0-D all the same.

    So operators with such a result, and those that a changed rank reaches, are inferred again by today's rules.
    """
    ops = [(block, op) for block in blocks(program) for op in operators(block)]
    writers = collections.Counter(name for _, op in ops for name in op.output_arg_names())
    changed: set[str] = set()
    for block, op in ops:
        if op.type() in ("feed", "fetch") or op.has_attr("sub_block"):
            continue
        outputs = {name: variable(block, name) for name in op.output_arg_names()}
        if not all(is_tensor(block, name) for name in outputs):
            continue
        before = {name: var.shape() for name, var in outputs.items()}
        if [1] not in before.values() and changed.isdisjoint(op.input_arg_names()):
            continue
        infer_again(op)
        for name, var in outputs.items():
            if len(var.shape()) < len(before[name]) and writers[name] == 1 and not var.persistable():
                changed.add(name)
            else:
                var.set_shape(before[name])


def forget_zero_sizes(program: core.ProgramDesc) -> None:
    """Paddle 1.x had no empty tensors. Where it declares a size of 0, it did arithmetic on the -1 of an unknown one."""
    for block in blocks(program):
        for var in block.all_vars():
            if is_tensor(block, var.name()) and 0 in var.shape()[1:]:  # An XShape starts with 0 by design.
                var.set_shape([var.shape()[0], *(size or -1 for size in var.shape()[1:])])


def lacking_outputs(op: core.OpDesc) -> list[str]:
    """Exports drop outputs that only training reads. Paddle's translator, or a kernel, still insists on these."""
    return [slot for slot in _INSISTED_ON.get(op.type(), ()) if not op.outputs().get(slot)]


def restore_outputs(program: core.ProgramDesc) -> None:
    for block, _, op in last_to_first(program):
        for slot in lacking_outputs(op):
            result = variable(block, op.output_arg_names()[0])
            op.set_output(slot, [new_variable(block, result.dtype(), result.shape())])


def spell_out_whole_reductions(program: core.ProgramDesc) -> None:
    """Old exporters set `reduce_all` beside a dummy axis of 0. The translator reads only the axis."""
    for block in blocks(program):
        for op in operators(block):
            name = "dim" if op.has_attr("dim") else "axis"
            if op.has_attr("reduce_all") and op.attr("reduce_all") and op.has_attr(name) and op.attr(name):
                rank = len(variable(block, op.input("X")[0]).shape())
                if len(op.attr(name)) < rank:
                    op._set_attr(name, list(range(rank)))


def align_broadcasts(program: core.ProgramDesc) -> None:
    """An `axis` lines the shorter operand up from that axis on. The translator honours it for only some operators."""
    for block, index, op in last_to_first(program):
        if op.type() not in _BROADCAST_BY_AXIS or not op.has_attr("axis") or op.attr("axis") < 0:
            continue
        operands = {slot: variable(block, op.input(slot)[0]) for slot in ("X", "Y")}
        (short, slot), (long, _) = sorted((len(var.shape()), slot) for slot, var in operands.items())
        missing = long - short - op.attr("axis")
        if short and missing > 0:
            source = Tensor(Writer(block, index), operands[slot].name())
            op.set_input(slot, [source.unsqueeze(*range(short, short + missing)).name])
        if not short or missing >= 0:
            op._set_int32_attr("axis", -1)


def keep_exact_constants(program: core.ProgramDesc) -> None:
    """`fill_constant` saves its value as text and as a float32. The executor reads the text; the translator does not.

    It matters most for INT_MAX, the open end of a slice, which as a float32 overflows to INT_MIN.
    """
    for block, index, op in last_to_first(program):
        if op.type() != "fill_constant" or not op.has_attr("str_value") or not op.attr("str_value"):
            continue
        dtype = core.VarDesc.VarType(op.attr("dtype"))
        if dtype not in _FINER_THAN_FLOAT32 or op.inputs().get("ValueTensor"):
            continue
        number = float(op.attr("str_value"))  # As a double, even for int64.
        if math.isfinite(number) and number != op.attr("value"):
            exact = number if dtype == core.VarDesc.VarType.FP64 else min(int(number), 2**63 - 1)
            op.set_input("ValueTensor", [Writer(block, index).const(exact, DTYPES[int(dtype)]).name])


def unwrap_appends_in_branches(program: core.ProgramDesc) -> None:
    """The translator cannot return a list from a branch. One that the branch changes in place needs no returning."""
    for block, index, op in last_to_first(program):
        if op.type() == "select_input" and len(set(op.input("X"))) == 1 and _is_array(block, op.input("X")[0]):
            _unwrap_append(program, block, index, op.input("X")[0], op.output("Out")[0])


def _unwrap_append(program: core.ProgramDesc, block: core.BlockDesc, selection: int, array: str, alias: str) -> None:
    for index in reversed(range(block.op_size())):
        op = block.op(index)
        if index == selection or (op.type() == "assign" and (op.input("X"), op.output("Out")) == ([alias], [array])):
            block._remove_op(index, index + 1)
        elif op.type() == "conditional_block":
            op.set_output("Out", [name for name in op.output("Out") if name != array])
    for inner in blocks(program):
        for index in range(inner.op_size()):
            inner.op(index)._rename_input(alias, array)
            inner.op(index)._rename_output(alias, array)


def _is_array(block: core.BlockDesc, name: str) -> bool:
    return variable(block, name).type() == core.VarDesc.VarType.DENSE_TENSOR_ARRAY


def restore_decreased_axes(description: pb.ProgramDesc, document: Json) -> None:
    """The translator forgets which axes a strided slice drops, as in x[1, ::2]."""
    saved = [op for op in _saved_ops(description, 0) if op.type == "strided_slice"]
    translated = [op for op in _translated_ops(top_block(document)) if op["#"] == "1.strided_slice"]
    if len(saved) != len(translated):  # The slice's rank then differs from the declared one, which is refused.
        return
    for old, new in zip(saved, translated):
        axes = [axis for attr in old.attrs if attr.name == "decrease_axis" for axis in attr.ints]
        new["A"].append({"N": "decrease_axis", "AT": tagged("0.a_i64", axes)})


def _saved_ops(description: pb.ProgramDesc, block: int) -> Iterator[pb.OpDesc]:
    for op in description.blocks[block].ops:
        yield op
        for attr in op.attrs:
            if attr.name == "sub_block":
                yield from _saved_ops(description, attr.block_idx)


def _translated_ops(block: Json) -> Iterator[Json]:
    for op in block["ops"]:
        yield op
        for region in op.get("regions", []):
            for inner in region["blocks"]:
                yield from _translated_ops(inner)
