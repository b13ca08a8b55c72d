"""Operators that make tensors from attributes and shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.operands import IntArray, result_dtype
from converters.lowerings.registry import lowering
from converters.paddle_model.program import Op, TensorType


def _filled(g: Builder, sizes: Any, value: Any, dtype: np.dtype) -> Var:
    if dtype.kind in "iu" and isinstance(value, float):
        # The value is saved as a double, which rounds the largest int64 past its range.
        value = min(int(np.clip(value, -(2.0**63), 2.0**63)), 2**63 - 1)
    return g.const(np.asarray(value)).astype(dtype).expand(sizes)


@lowering("full")
def full(g: Builder, *_: Var, shape: list[int], value: Any, dtype: np.dtype) -> Var:
    return _filled(g, shape, value, dtype)


@lowering("full_with_tensor")
def full_with_tensor(g: Builder, value: Var, sizes: IntArray, *, op: Op) -> Var:
    return value.scalar().astype(result_dtype(op)).expand(sizes)


@lowering("full_like", "fill")
def full_like(g: Builder, x: Var, value: Var, *, op: Op) -> Var:
    return full_with_tensor(g, value, g.Shape(x), op=op)


@lowering("full_batch_size_like")
def full_batch_size_like(
    g: Builder, x: Var, *, shape: list[int], value: Any, dtype: np.dtype, input_dim_idx: int, output_dim_idx: int
) -> Var:
    sizes = [x.size(input_dim_idx) if axis == output_dim_idx else size for axis, size in enumerate(shape)]
    return _filled(g, sizes, value, dtype)


@lowering("empty", "zeros", "ones")
def constant_of_shape(g: Builder, sizes: IntArray, *, op: Op) -> Var:
    return g.full(sizes, op.name == "ones", result_dtype(op))


@lowering("empty_like", "zeros_like", "ones_like")
def constant_like(g: Builder, x: Var, *, op: Op) -> Var:
    return g.full(g.Shape(x), op.name == "ones_like", result_dtype(op))


@lowering("unsaved_parameter")
def unsaved_parameter(g: Builder, *, op: Op) -> Var:
    """Scratch space, such as an RNN's dropout state."""
    kind = op.results[0].type
    if not isinstance(kind, TensorType) or kind.dtype != np.uint8:
        raise Decline("the parameter was not saved with the model")
    return g.full([size or 0 for size in kind.shape], 0, kind.dtype)


@lowering("full_int_array")
def full_int_array(g: Builder, *, value: list[int], dtype: np.dtype) -> Var:
    return g.const(value, np.int64).astype(dtype)


@lowering("assign_value")
def assign_value(g: Builder, *_: Var, shape: list[int], dtype: np.dtype, values: list[Any]) -> Var:
    return g.const(np.array(values).astype(dtype).reshape(shape))


@lowering("arange", "range_v2")
def arange(g: Builder, start: Var, stop: Var, step: Var, *, op: Op) -> Var:
    """`range_v2` includes its end."""
    is_whole = result_dtype(op).kind == "i"
    dtype = np.int64 if is_whole else np.float64 if result_dtype(op) == np.float64 else np.float32
    start, stop, step = (bound.scalar().astype(dtype) for bound in (start, stop, step))
    if is_whole and op.name == "arange":
        return g.Range(start, stop, step)
    # Range counts its elements in another precision than Paddle, and so can find one more or fewer.
    steps = (stop - start) / step
    count = g.Max((g.Ceil(steps) if op.name == "arange" else steps + 1).astype(np.int64), 0)
    return g.CumSum(g.Concat(start.reshape(1), step.expand(count), axis=0), 0)[:-1]


def _evenly_spaced(g: Builder, start: Var, stop: Var, number: Var, dtype: np.dtype) -> Var:
    """In float64. Each half is measured from its own end, which decides how integers round."""
    start, stop = (bound.scalar().astype(dtype) for bound in (start, stop))
    number = number.scalar().astype(np.int64)
    index, last = g.arange(number), g.Max(number - 1, 1)
    step = (stop - start).astype(np.float64) / last.astype(np.float64)
    rising = start.astype(np.float64) + step * index.astype(np.float64)
    falling = stop.astype(np.float64) - step * (last - index).astype(np.float64)
    return g.Where(index < g.Max(number / 2, 1), rising, falling)


@lowering("linspace")
def linspace(g: Builder, start: Var, stop: Var, number: Var, *, dtype: np.dtype) -> Var:
    return _evenly_spaced(g, start, stop, number, dtype)


@lowering("logspace")
def logspace(g: Builder, start: Var, stop: Var, number: Var, base: Var, *, dtype: np.dtype) -> Var:
    return g.Pow(base.scalar().astype(dtype).astype(np.float64), _evenly_spaced(g, start, stop, number, dtype))
