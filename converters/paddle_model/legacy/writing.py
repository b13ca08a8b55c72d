"""Writes legacy operators from Python expressions, as `graph.builder` writes ONNX nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from paddle.base import core
from paddle.base.framework import OpProtoHolder
from paddle.base.proto import framework_pb2 as pb

from converters.paddle_model.legacy.editing import new_variable, variable
from converters.paddle_model.weights import DTYPE_CODES, DTYPES

_INT_MAX = 2**31 - 1
_IN_PLACE = {"MeanOut": "Mean", "VarianceOut": "Variance"}
_SETTERS = {
    pb.INT: "_set_int32_attr", pb.INTS: "_set_int32s_attr", pb.LONG: "_set_int64_attr", pb.LONGS: "_set_int64s_attr",
    pb.FLOAT: "_set_float32_attr", pb.FLOATS: "_set_float32s_attr", pb.FLOAT64: "_set_float64_attr",
    pb.BOOLEAN: "_set_bool_attr", pb.STRING: "_set_str_attr", pb.STRINGS: "_set_strs_attr",
    pb.SCALARS: "_set_scalars_attr",
}  # fmt: skip


class LeaveAsSaved(Exception):
    """Raised by a respelling for a use of its operator that it does not serve."""


def schemas() -> dict[str, pb.OpProto]:
    """The operators of the installed Paddle."""
    return OpProtoHolder.instance().op_proto_map


def _binary(kind: str, swap: bool = False, dtype: str | None = None) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else self.writer.const(other, self.dtype)
        x, y = (other, self) if swap else (self, other)
        return self.writer.op(kind, X=x, Y=y).declared(dtype=dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    """A variable of the program. `counts` stands for its LoD: how many rows each image or sequence has."""

    writer: Writer
    name: str
    counts: Tensor | None = None

    __array_ufunc__ = None  # Makes `array + tensor` come here rather than to NumPy.

    @property
    def shape(self) -> list[int]:
        """As declared, with -1 for an unknown size."""
        return [max(size, -1) for size in variable(self.writer.block, self.name).shape()]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[int(variable(self.writer.block, self.name).dtype())]

    @property
    def has_lod(self) -> bool:
        return self.counts is not None or variable(self.writer.block, self.name).legacy_lod_level() > 0

    def declared(self, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
        """Corrects what Paddle inferred."""
        var = variable(self.writer.block, self.name)
        if shape is not None:
            var.set_shape(list(shape))
        if dtype is not None:
            var.set_dtype(core.VarDesc.VarType(DTYPE_CODES[np.dtype(dtype)]))
        return self

    def rows(self) -> Tensor:
        """Its `counts`, for a respelling that needs them. A LoD that is fed with an input has none."""
        if self.counts is None:
            raise LeaveAsSaved
        return self.counts

    def with_rows(self, rows: Tensor) -> Tensor:
        return replace(self.declared([-1, *self.shape[1:]]), counts=rows)

    def size(self, axis: int) -> Tensor:
        """The size of an axis at run time, as one int32."""
        axis %= self.rank
        return self.sizes()[axis : axis + 1]

    def sizes(self) -> Tensor:
        return self.writer.op("shape", Input=self).declared([self.rank], "int32")

    def astype(self, dtype: Any) -> Tensor:
        codes = {"in_dtype": DTYPE_CODES[self.dtype], "out_dtype": DTYPE_CODES[np.dtype(dtype)]}
        return self if self.dtype == dtype else self.writer.op("cast", X=self, **codes).declared(dtype=dtype)

    def reshape(self, *sizes: int | Tensor) -> Tensor:
        """As in Paddle, a size of 0 is copied from the same axis."""
        if all(isinstance(size, int) for size in sizes):
            result = self.writer.op("reshape2", X=self, shape=list(sizes))
        else:
            result = self.writer.op("reshape2", X=self, Shape=self.writer.ints(*sizes), shape=[])
        known = [size if isinstance(size, int) else -1 for size in sizes]
        return result.declared([size or self.shape[axis] for axis, size in enumerate(known)])

    def transpose(self, *order: int) -> Tensor:
        return self.writer.op("transpose2", X=self, axis=list(order))

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.writer.op("unsqueeze2", X=self, axes=list(axes)) if axes else self

    def squeeze(self, axis: int) -> Tensor:
        shape = self.shape
        del shape[axis]
        return self.writer.op("squeeze2", X=self, axes=[axis]).declared(shape)

    def take(self, index: Tensor | list[int], axis: int = 0) -> Tensor:
        """`index` has one axis."""
        index = index if isinstance(index, Tensor) else self.writer.const(index, "int32")
        shape = self.shape
        shape[axis] = index.shape[0]
        return self.writer.op("gather", X=self, Index=index, axis=axis % self.rank).declared(shape)

    def apply(self, kind: str, **attrs: Any) -> Tensor:
        return self.writer.op(kind, X=self, **attrs)

    def reduce(self, how: str, *axes: int) -> Tensor:
        """The axes stay, with size 1."""
        is_widened = how == "sum" and self.dtype == np.int32
        reduced = self.apply(f"reduce_{how}", dim=list(axes), keep_dim=True)
        return reduced.declared(dtype="int64" if is_widened else self.dtype).astype(self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        """Slices without steps, for the leading axes or after an ellipsis. Bounds may be tensors."""
        cuts = index if isinstance(index, tuple) else (index,)
        result = self
        for axis, cut in enumerate(cuts, self.rank - len(cuts) if cuts[0] is ... else 0):
            if cut is not ... and (cut.start is not None or cut.stop is not None):
                result = result._slice(axis, cut.start or 0, _INT_MAX if cut.stop is None else cut.stop)
        return result

    def _slice(self, axis: int, start: int | Tensor, stop: int | Tensor) -> Tensor:
        shape, write = self.shape, functools.partial(self.writer.op, "slice", Input=self, axes=[axis])
        if isinstance(start, int) and isinstance(stop, int):
            result = write(starts=[start], ends=[stop], infer_flags=[1])
            shape[axis] = len(range(shape[axis])[start:stop]) if shape[axis] >= 0 else -1
        else:
            bounds = {"StartsTensor": self.writer.ints(start), "EndsTensor": self.writer.ints(stop)}
            result = write(**bounds, starts=[-1], ends=[-1], infer_flags=[-1])
            shape[axis] = -1
        return result.declared(shape)

    __add__, __radd__ = _binary("elementwise_add"), _binary("elementwise_add", swap=True)
    __sub__, __rsub__ = _binary("elementwise_sub"), _binary("elementwise_sub", swap=True)
    __mul__, __rmul__ = _binary("elementwise_mul"), _binary("elementwise_mul", swap=True)
    __truediv__, __floordiv__ = _binary("elementwise_div"), _binary("elementwise_floordiv")
    __mod__, __matmul__ = _binary("elementwise_mod"), _binary("matmul_v2")
    __lt__, __gt__ = _binary("less_than", dtype="bool"), _binary("greater_than", dtype="bool")
    __ge__, equals = _binary("greater_equal", dtype="bool"), _binary("equal", dtype="bool")
    at_least, at_most = _binary("elementwise_max"), _binary("elementwise_min")


class Writer:
    """Inserts operators into `block`, one after the other, from `index` on."""

    def __init__(self, block: core.BlockDesc, index: int) -> None:
        self.block, self.index = block, index

    def op(self, kind: str, /, **arguments: Any) -> Tensor:
        """An operator's "Out", or else its first output."""
        results = self.results(kind, **arguments)
        return results.get("Out", next(iter(results.values())))[0]

    def results(self, kind: str, wanted: dict[str, int] | None = None, /, **arguments: Any) -> dict[str, list[Tensor]]:
        """Arguments are input slots and attributes; those that the operator lacks are dropped.

        It gets one variable for each output that it requires, or as many as `wanted` says.
        """
        schema, op = schemas()[kind], self.insert(kind)
        inputs: list[Tensor] = []
        for slot in schema.inputs:
            given = arguments.get(slot.name) or []
            inputs += (tensors := [given] if isinstance(given, Tensor) else given)
            op.set_input(slot.name, [tensor.name for tensor in tensors])
        for formal in schema.attrs:
            if formal.name in arguments:
                getattr(op, _SETTERS[formal.type])(formal.name, arguments[formal.name])
        dtype = core.VarDesc.VarType(DTYPE_CODES[inputs[0].dtype] if inputs else arguments["dtype"])
        for slot in schema.outputs:
            count = (wanted or {}).get(slot.name, int(not slot.dispensable))
            made = [new_variable(self.block, dtype, [-1]) for _ in range(count)]
            op.set_output(slot.name, op.input(_IN_PLACE[slot.name]) if slot.name in _IN_PLACE else made)
        op.check_attrs()
        op.infer_var_type(self.block)
        op.infer_shape(self.block)
        return {slot.name: [Tensor(self, name) for name in op.output(slot.name)] for slot in schema.outputs}

    def insert(self, kind: str) -> core.OpDesc:
        op = self.block._insert_op(self.index)
        op.set_type(kind)
        self.index += 1
        return op

    def assign(self, value: Tensor, name: str) -> None:
        op = self.insert("assign")
        op.set_input("X", [value.name])
        op.set_output("Out", [name])

    def const(self, value: Any, dtype: Any) -> Tensor:
        array = np.atleast_1d(np.asarray(value, dtype))
        values = [core.Scalar(number) for number in array.ravel().tolist()]
        made = self.op("assign_value", shape=list(array.shape), dtype=DTYPE_CODES[array.dtype], values=values)
        return made.declared(array.shape, dtype)

    def ints(self, *parts: int | Tensor) -> Tensor:
        """Joins numbers and int32 vectors."""
        return self.concat([self.const(part, "int32") if isinstance(part, int) else part for part in parts], 0)

    def concat(self, parts: list[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.op("concat", X=parts, axis=axis % parts[0].rank)

    def full(self, sizes: Sequence[int | Tensor], value: float, dtype: Any) -> Tensor:
        code = DTYPE_CODES[np.dtype(dtype)]
        made = self.op("fill_constant", ShapeTensor=self.ints(*sizes), shape=[], value=float(value), dtype=code)
        return made.declared([size if isinstance(size, int) else -1 for size in sizes], dtype)

    def arange(self, stop: Tensor) -> Tensor:
        return self.op("range", Start=self.ints(0), End=stop, Step=self.ints(1)).declared([-1])
