"""Reads the operands that stand for attributes (Paddle's Scalar and IntArray), declared types, and sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.paddle_model.program import Op, TensorType, Value, VectorType

IntArray = Var | list[Var]
Int = int | Var  # A Var is a 0-D int64 that is known only at run time.


def known_int(x: Var, what: str) -> int:
    return int(x.known(what).item())


def known_ints(g: Builder, array: IntArray, what: str) -> list[int]:
    return g.ints(array).known(what).ravel().tolist()


def entries(g: Builder, array: IntArray, count: int | None = None) -> list[Int]:
    """The items one by one. Those that are constant come as ints, even when others are not."""
    if isinstance(array, list):
        return [item for part in array for item in entries(g, part, 1)]
    if array.const is not None:
        return [int(item) for item in array.const.ravel()]
    if array.rank == 0:
        return [array.astype(np.int64)]
    parts = joined_parts(array)
    if len(parts) > 1 and all(None not in part.shape for part in parts):
        return [item for part in parts for item in entries(g, part)]
    count = count if array.shape[0] is None else array.shape[0]
    if count is None:
        raise Decline("the length of a list of sizes is not known until run time")
    array = failing_if(g, ~g.Equal(array.size(0), count), array, "a list of sizes has the wrong length")
    return [array.astype(np.int64)[index] for index in range(count)]


def joined_parts(x: Var) -> list[Var]:
    """The tensors that were concatenated to make the integer vector `x`; just `x` if it was made otherwise."""
    node = x.value.producer()
    if node is None or node.op_type not in ("Concat", "Cast"):
        return [x]
    sources = [Var(x.g, value) for value in node.inputs if value is not None]
    if any(source.dtype.kind != "i" for source in sources):
        return [x]
    return [part for source in sources for part in joined_parts(source)]


def declared(value: Value | None) -> TensorType:
    if value is None or not isinstance(value.type, TensorType):
        raise Decline("it works on something other than a dense tensor")
    return value.type


def result_dtype(op: Op) -> np.dtype:
    return declared(op.results[0]).dtype


def result_count(op: Op) -> int:
    """The length of the list of tensors that an operator returns."""
    kind = op.results[0].type
    if not isinstance(kind, VectorType):
        raise Decline("the number of its results is not known")
    return len(kind.items)


def flattened(g: Builder, x: Var) -> Var:
    return x if x.rank == 1 else g.Reshape(x, [-1])


def sizes_of(x: Var) -> list[Int]:
    return [x.size(axis) if size is None else size for axis, size in enumerate(x.shape)]


def product(sizes: Sequence[Int]) -> Int:
    result: Int = 1
    for size in sizes:
        result = size if isinstance(result, int) and result == 1 else result * size
    return result


def broadcast_sizes(g: Builder, tensors: Sequence[Var]) -> Var:
    """The shape that the tensors broadcast to."""
    rank = max(x.rank for x in tensors)
    result, *others = (g.ints([1] * (rank - x.rank), x.sizes()) for x in tensors)
    for sizes in others:
        result = g.Where(g.Equal(result, 1), sizes, result)
    return result


def broadcast_to(x: Var, sizes: Var) -> Var:
    """As for the value in an assignment: it may have surplus leading axes of size 1, and `sizes` never stretch."""
    rank = sizes.shape[0]
    assert rank is not None
    x = x.squeeze(*range(x.rank - rank))
    if sizes.const is not None and x.shape == tuple(sizes.const):
        return x
    if set(x.shape) <= {1}:
        return x.expand(sizes)
    faults = ~x.g.Equal(x.sizes(), 1) & ~x.g.Equal(x.sizes(), sizes[rank - x.rank :])
    reason = "the value does not fit its place"
    if x.const is None:
        return failing_if(x.g, faults, x, reason).expand(sizes)
    return x.expand(failing_if(x.g, faults, sizes, reason))
