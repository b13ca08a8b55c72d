"""Follows LoD through a legacy program, as a variable beside each tensor that counts the rows of each image."""

from __future__ import annotations

import math

from paddle.base import core

from converters.paddle_model.legacy.editing import is_tensor, new_variable, variable
from converters.paddle_model.legacy.writing import Tensor, Writer

_ACTIVATIONS = (
    "abs", "ceil", "clip", "elu", "exp", "floor", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "log", "pow",
    "prelu", "relu", "relu6", "round", "sigmoid", "softmax", "softplus", "sqrt", "square", "swish", "tanh",
)  # fmt: skip
_ARITHMETIC = tuple(f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "min", "max", "pow"))
# The operators whose kernels copy a LoD: from which input, and to which outputs.
_KEEPING: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys((*_ACTIVATIONS, *_ARITHMETIC), ("X", ("Out",))),
    **dict.fromkeys(("assign", "scale", "cast", "dropout", "sum", "mul", "concat", "split"), ("X", ("Out",))),
    **dict.fromkeys(("reshape", "reshape2", "write_to_array", "read_from_array"), ("X", ("Out",))),
    **dict.fromkeys(("top_k", "top_k_v2"), ("X", ("Out", "Indices"))),
    **dict.fromkeys(("batch_norm", "layer_norm"), ("X", ("Y",))),
    **dict.fromkeys(("lookup_table", "lookup_table_v2"), ("Ids", ("Out",))),
    **dict.fromkeys(("slice", "fc"), ("Input", ("Out",))),
    "box_coder": ("TargetBox", ("OutputBox",)),
    "box_clip": ("Input", ("Output",)),
    "box_decoder_and_assign": ("PriorBox", ("DecodeBox", "OutputAssignBox")),
    "iou_similarity": ("X", ("Out",)),
}


class RowTracker:
    def __init__(self, program: core.ProgramDesc) -> None:
        self._program = program
        self._counts: dict[str, str] = {}  # For each tensor with a known LoD, the variable with its counts.
        self._in_branches: set[str] = set()  # Counts that a branch assigns.

    def read(self, w: Writer, name: str) -> Tensor:
        return Tensor(w, name, Tensor(w, self._counts[name]) if name in self._counts else None)

    def write(self, w: Writer, name: str, counts: Tensor | None) -> None:
        if counts is None:
            self._counts.pop(name, None)
        elif w.block.has_var(name.encode()) or not is_tensor(w.block, name):
            self._counts[name] = counts.name
        else:
            self._write_outwards(w, name, counts)

    def _write_outwards(self, w: Writer, name: str, counts: Tensor) -> None:
        """A branch sets a variable from outside it, so its counts must get out as well."""
        self._counts[name] = f"{name}@rows"
        self._in_branches.add(new_variable(self._program.block(0), core.VarDesc.VarType.INT32, [-1], f"{name}@rows"))
        w.assign(counts, self._counts[name])

    def pass_through(self, w: Writer, op: core.OpDesc) -> None:
        if op.type() == "conditional_block":
            assigned = [self._counts.get(name) for name in op.output("Out")]
            op.set_output("Out", op.output("Out") + [name for name in assigned if name in self._in_branches])
        elif op.type() in _KEEPING and not _regroups_rows(w.block, op):
            source, results = _KEEPING[op.type()]
            if op.type() == "box_coder" and op.attr("code_type") == "decode_center_size" and op.attr("axis") == 1:
                source = "PriorBox"
            for name in (name for slot in results for name in op.outputs().get(slot, [])):
                self.write(w, name, self.read(w, op.input(source)[0]).counts)


def _regroups_rows(block: core.BlockDesc, op: core.OpDesc) -> bool:
    if op.type() == "slice":
        return 0 in op.attr("axes")
    if op.type() in ("concat", "split"):
        return op.attr("axis") == 0
    if op.type() in ("reshape", "reshape2"):
        before, after = (variable(block, names[0]).shape() for names in (op.input("X"), op.output("Out")))
        return math.prod(before[1:]) != math.prod(after[1:])
    return False
