"""Follows sizes through a graph, to tell when two that are known only at run time are the same."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from converters.builder import Var
from converters.rewrites.engine import Node, maker

# The result has the first operand's shape.
SHAPE_KEEPING = (
    "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Clip", "Erf", "Exp", "Sqrt", "Neg",
    "Cast", "Softmax", "LayerNormalization", "BatchNormalization",
)  # fmt: skip
BROADCASTING = ("Add", "Sub", "Mul", "Div")
ARRANGING = ("Shape", "Concat", "Slice", "Gather", "Cast", "Squeeze", "Unsqueeze", "Reshape")
_BATCH_KEEPING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool")
_MAX_DEPTH = 200
_MAX_MEMBERS = 8

Size = Hashable  # An int, or a token that equals only the tokens of sizes that must be equal.


class Sizes:
    """Remembers its answers, so it is valid only while the graph stays as it is."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, int], Size] = {}
        self._depth = 0

    def of(self, x: Var, axis: int) -> Size:
        """The size of one axis."""
        key = x.value, axis % x.rank
        if (size := x.shape[axis]) is not None:
            return size
        if key[1] != 1 and (extent := x.value.meta.get("extent")):  # The blocked layout has its own record.
            return extent[max(0, key[1] - 1)]
        if key not in self._known:
            self._depth += 1
            found = self._inherited(x, key[1]) if self._depth < _MAX_DEPTH else None
            self._known[key] = key if found is None else found
            self._depth -= 1
        return self._known[key]

    def held_in(self, x: Var) -> list[Size] | None:
        """The elements of a 0-D or 1-D integer tensor, if it is only sizes and numbers put together."""
        if x.const is not None:
            return np.ravel(x.const).tolist() if x.dtype.kind == "i" else None
        node = maker(x, *ARRANGING, shared=True)
        if node is None or x.rank > 1 or x.dtype.kind != "i" or x.dtype.itemsize < 4:
            return [x.value] if x.shape in ((), (1,)) else None
        if node.op_type == "Shape":
            axes = range(node[0].rank)[node.attrs.get("start") : node.attrs.get("end")]
            return [self.of(node[0], axis) for axis in axes]
        parts = [self.held_in(node[k]) for k in range(len(node.inputs) if node.op_type == "Concat" else 1)]
        if any(part is None for part in parts):
            return [x.value] if x.shape in ((), (1,)) else None
        items = [item for part in parts for item in part or ()]
        if node.op_type not in ("Slice", "Gather"):
            return items
        picked = node.on(np.arange(len(items))).const
        return None if picked is None else [items[index] for index in np.ravel(picked)]

    def _inherited(self, x: Var, axis: int) -> Size | None:
        raw = x.value.producer()
        if raw is None or x.value is not raw.outputs[0] or any(v is not None and v.shape is None for v in raw.inputs):
            return None
        node = Node(x.g, raw)
        if node.op_type in SHAPE_KEEPING or (node.op_type in _BATCH_KEEPING and axis == 0):
            return self.of(node[0], axis)
        if node.op_type == "Transpose":
            return self.of(node[0], node.attrs["perm"][axis])
        if node.op_type == "MatMul" and node[1].rank == 2 and axis < x.rank - 1:
            return self.of(node[0], axis)
        if node.op_type == "MatMul" and node[0].rank == node[1].rank > 2:
            return self._broadcast(node, axis - x.rank) if axis < x.rank - 2 else self.of(node[axis - x.rank + 2], axis)
        if (
            node.op_type in ("Concat", "Gather")
            and node[0].rank == x.rank
            and axis != node.attrs.get("axis", 0) % x.rank
        ):
            return self.of(node[0], axis)
        if node.op_type in BROADCASTING:
            return self._broadcast(node, axis - x.rank)
        if node.op_type == "Reshape" and (target := self.held_in(node[1])):
            if target[axis] == 0 and not node.attrs.get("allowzero"):
                return self.of(node[0], axis)
            return None if isinstance(target[axis], int | ir.Value) else target[axis]  # Either may be -1.
        return None

    def _broadcast(self, node: Node, axis: int) -> Size | None:
        """A set stands for what its members broadcast to."""
        sizes = (self.of(node[k], axis) for k in (0, 1) if -axis <= node[k].rank)
        members = frozenset().union(*(size if isinstance(size, frozenset) else {size} for size in sizes)) - {1}
        if len(members) == 1:
            return next(iter(members))
        return members if 1 < len(members) <= _MAX_MEMBERS else None
