"""Respells legacy operators that Paddle's translator gets wrong as ones that it gets right."""

from __future__ import annotations

from paddle.base import core

_REDUCTIONS = {f"reduce_{name}" for name in ("sum", "mean", "max", "min", "prod", "all", "any")}


def respell_operators(program: core.ProgramDesc) -> None:
    for block in map(program.block, range(program.num_blocks())):
        for index in reversed(range(block.op_size())):
            op = block.op(index)
            if op.type() in _REDUCTIONS and op.has_attr("reduce_all") and op.attr("reduce_all"):
                op._set_attr("dim", [])  # The translator reads only `dim`, which old exporters left at [0].
            elif op.type() == "mul":
                _respell_mul(block, index)


def _respell_mul(block: core.BlockDesc, index: int) -> None:
    """The translator's reshapes around `mul` misdeclare its rank and cannot take two unknown sizes."""
    op = block.op(index)
    x, y = (block.find_var_recursive(op.input(slot)[0].encode()) for slot in ("X", "Y"))
    kept = op.attr("x_num_col_dims") if op.has_attr("x_num_col_dims") else 1
    if len(y.shape()) != 2:
        return
    op.set_type("matmul_v2")
    op._set_attr("trans_x", False)
    op._set_attr("trans_y", False)
    if len(x.shape()) == kept + 1:
        return
    rows = block.var(f"{x.name()}.rows.{block.id}.{index}".encode())
    rows.set_type(core.VarDesc.VarType.DENSE_TENSOR)
    rows.set_dtype(x.dtype())
    rows.set_shape([*x.shape()[:kept], y.shape()[0]])
    op.set_input("X", [rows.name()])
    flatten = block._insert_op(index)
    flatten.set_type("flatten_contiguous_range")
    flatten.set_input("X", [x.name()])
    flatten.set_output("Out", [rows.name()])
    flatten._set_attr("start_axis", kept)
    flatten._set_attr("stop_axis", len(x.shape()) - 1)
