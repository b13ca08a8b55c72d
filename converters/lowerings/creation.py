"""Operators that make tensors from attributes and shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.builder import Builder, Var
from converters.errors import Decline
from converters.lowerings.registry import lowering
from converters.program import Op, TensorType


@lowering("full")
def full(g: Builder, *, shape: list[int], value: Any, dtype: np.dtype) -> Var:
    if dtype.kind in "iu":  # The value is saved as a double, which rounds the largest int64 past its range.
        value = int(np.clip(value, -(2.0**63), 2.0**63))
        value = np.int64(min(value, 2**63 - 1)).astype(dtype)
    return g.full(shape, value, dtype)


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
