"""Respells legacy operators that Paddle's translator gets wrong as ones that it gets right."""

from __future__ import annotations

from paddle.base import core

from converters.paddle_model.legacy.editing import insert, last_to_first, new_variable, variable


def respell_operators(program: core.ProgramDesc) -> None:
    for block, index, op in last_to_first(program):
        if op.type() == "mul":
            _respell_mul(block, index)
        elif op.type() in ("nearest_interp", "bilinear_interp"):
            _scale_each_axis(op)
        elif op.type() == "norm" and not op.outputs().get("Norm"):
            _restore_norm_output(block, op)


def _scale_each_axis(op: core.OpDesc) -> None:
    scale = op.attr("scale") if op.has_attr("scale") else 0
    op.set_type(f"{op.type()}_v2")
    op.remove_attr("scale")
    op._set_float32s_attr("scale", [scale] * 3 if scale > 0 else [])


def _restore_norm_output(block: core.BlockDesc, op: core.OpDesc) -> None:
    """Exports drop it, and the translator insists on it."""
    result = variable(block, op.output("Out")[0])
    op.set_output("Norm", [new_variable(block, result.dtype(), result.shape())])


def _respell_mul(block: core.BlockDesc, index: int) -> None:
    """The translator's reshapes around `mul` misdeclare its rank and cannot take two unknown sizes."""
    op = block.op(index)
    x, y = (variable(block, op.input(slot)[0]) for slot in ("X", "Y"))
    kept = op.attr("x_num_col_dims") if op.has_attr("x_num_col_dims") else 1
    if len(y.shape()) != 2:
        return
    op.set_type("matmul_v2")
    op._set_attr("trans_x", False)
    op._set_attr("trans_y", False)
    if len(x.shape()) == kept + 1:
        return
    flatten = insert(block, index, "flatten_contiguous_range", x.dtype(), [*x.shape()[:kept], y.shape()[0]])
    op.set_input("X", flatten.output("Out"))
    flatten.set_input("X", [x.name()])
    flatten._set_attr("start_axis", kept)
    flatten._set_attr("stop_axis", len(x.shape()) - 1)
