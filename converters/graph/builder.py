"""Writes ONNX nodes from Python expressions. Lowerings and rewrites are written against this.

`g.Relu(x)` adds a node; keywords are its attributes. Numbers, lists and arrays become constants. Each result knows its
dtype and as much of its shape as ONNX can infer, and nodes whose inputs are all constant are evaluated on the spot.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from converters.errors import Decline
from converters.graph import nodes
from converters.graph.nodes import Shape

INT64_MAX = 2**63 - 1
INT64_MIN = -(2**63)
# ONNX Runtime's vector code misorders int64 values that differ only in their low 32 bits: Max(2**31 + 5, 7) gives 7.
_FAULTY_FOR_INT64 = ("Max", "Min", "Clip", "Sign")


def _binary(op_type: str, swap: bool = False) -> Callable[[Var, Any], Var]:
    return lambda self, other: self.g.emit(op_type, *((other, self) if swap else (self, other)))


class Var:
    """A tensor (or a sequence of tensors) in the graph being built. `==` is identity: use `g.Equal`."""

    __array_ufunc__ = None  # Makes `array + var` come here rather than to NumPy.

    def __init__(self, g: Builder, value: ir.Value) -> None:
        self.g = g
        self.value = value

    @property
    def dtype(self) -> np.dtype:
        assert self.value.dtype is not None
        return self.value.dtype.numpy()

    @property
    def shape(self) -> Shape:
        """Sizes known at conversion; None where a size is known only at run time (see `size`)."""
        if self.value.shape is None:
            raise Decline("the rank of an operand is not known until run time")
        return tuple(size if isinstance(size, int) else None for size in self.value.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def const(self) -> np.ndarray | None:
        return nodes.constant_of(self.value)

    def known(self, what: str) -> np.ndarray:
        """The constant value, declining if there is none."""
        if self.const is None:
            raise Decline(f"{what} is not known until run time")
        return self.const

    def size(self, axis: int) -> Var:
        """The size of one axis, as a 0-D int64."""
        known = self.shape[axis]
        return self.g.const(known) if known is not None else self.g.Gather(self.g.Shape(self), axis % self.rank)

    def sizes(self, start: int = 0, stop: int | None = None) -> Var:
        """The sizes of `shape[start:stop]`, as a 1-D int64."""
        start, stop, _ = slice(start, stop).indices(self.rank)
        if None not in self.shape[start:stop]:
            return self.g.const(self.shape[start:stop], np.int64)
        return self.g.Shape(self, start=start, end=stop)

    def astype(self, dtype: DTypeLike) -> Var:
        return self if self.dtype == dtype else self.g.Cast(self, to=nodes.onnx_dtype(dtype))

    def reshape(self, *parts: Any) -> Var:
        """Parts are joined as by `g.ints`. 0 is a size; -1 is inferred, which fails on an empty tensor."""
        target = self.g.ints(*parts)
        if target.const is not None:
            return self.g.Reshape(self, target, allowzero=int(0 in target.const))
        return self.g.Reshape(self, target, allowzero=1).hint(_static_sizes(parts))

    def expand(self, *parts: Any) -> Var:
        return self.g.Expand(self, self.g.ints(*parts))

    def transpose(self, *perm: int) -> Var:
        perm = tuple(axis % len(perm) for axis in perm)
        return self if perm == tuple(range(len(perm))) else self.g.Transpose(self, perm=perm)

    def moveaxis(self, source: int, destination: int) -> Var:
        perm = list(range(self.rank))
        perm.insert(destination % self.rank, perm.pop(source))
        return self.transpose(*perm)

    def unsqueeze(self, *axes: int) -> Var:
        return self.g.Unsqueeze(self, list(axes)) if axes else self

    def squeeze(self, *axes: int) -> Var:
        return self.g.Squeeze(self, list(axes)) if axes else self

    def scalar(self) -> Var:
        """A one-element tensor as 0-D."""
        return self if self.value.shape is not None and self.rank == 0 else self.reshape()

    def hint(self, shape: Sequence[int | None] | None) -> Var:
        """Records the rank and sizes that ONNX could not infer."""
        if shape is not None:
            inferred = self.value.shape if self.value.shape is not None else [None] * len(shape)
            merged = [old if isinstance(old, int) or new is None else new for old, new in zip(inferred, shape)]
            self.value.shape = ir.Shape(merged)
        return self

    def __getitem__(self, index: Any) -> Var:
        """NumPy's basic indexing. Integers and slice bounds may be one-element Vars."""
        items = list(index) if isinstance(index, tuple) else [index]
        if Ellipsis in items:
            at = items.index(Ellipsis)
            items[at : at + 1] = [slice(None)] * (self.rank - sum(item is not None for item in items) + 1)
        by_axis = [item for item in items if item is not None]
        result = self
        if cuts := {axis: cut for axis, cut in enumerate(by_axis) if isinstance(cut, slice) and cut != slice(None)}:
            starts, stops, steps = (self.g.ints(*bounds) for bounds in zip(*map(_bounds, cuts.values())))
            result = self.g.Slice(self, starts, stops, list(cuts), steps)
            result.hint([None if axis in cuts else size for axis, size in enumerate(self.shape)])
        for axis, item in reversed(list(enumerate(by_axis))):
            if not isinstance(item, slice):
                result = self.g.Gather(result, item.scalar() if isinstance(item, Var) else item, axis=axis)
        kept = [item for item in items if item is None or isinstance(item, slice)]
        return result.unsqueeze(*(axis for axis, item in enumerate(kept) if item is None))

    def __iter__(self) -> Iterator[Var]:
        if self.shape[0] is None:
            raise Decline("the length of an operand is not known until run time")
        return (self[index] for index in range(self.shape[0]))

    def __bool__(self) -> bool:
        raise TypeError("a Var has no truth value while the graph is built; use `is None`, g.Where or g.cond")

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)  # Integers round towards zero.
    __mod__, __rmod__ = _binary("Mod"), _binary("Mod", swap=True)  # Integers only; the sign is the divisor's.
    __matmul__ = _binary("MatMul")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")

    def __neg__(self) -> Var:
        return self.g.Neg(self)

    def __invert__(self) -> Var:
        return self.g.Not(self)


@dataclass(frozen=True)
class Complex:
    """A complex tensor. ONNX Runtime has no complex kernels, so the parts travel separately."""

    real: Var
    imag: Var


class Builder:
    """Collects nodes in `nodes`. Constants float free until `graphs.finish` adopts those that are used."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self.label = ""  # Starts the names of new nodes, so that profiles speak of Paddle's operators.

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.emit, op_type)

    def emit(self, op_type: str, *inputs: Any, outputs: int | None = None, domain: str = "", **attrs: Any) -> Any:
        """Adds one node. Returns its result, or a list of results when `outputs` is given."""
        values = nodes.as_values(op_type, domain, [item.value if isinstance(item, Var) else item for item in inputs])
        if op_type in _FAULTY_FOR_INT64 and not domain and values[0] and values[0].dtype == ir.DataType.INT64:
            result = self._by_comparison(op_type, *(value and Var(self, value) for value in values))
            return [result] if outputs else result
        attrs = {name: attr for name, attr in attrs.items() if attr is not None}
        added, results = nodes.make(op_type, domain, values, attrs, outputs or 1)
        for node in added:
            node.name = f"{self.label}/{node.op_type}"
        self.nodes += added
        wrapped = [Var(self, result) for result in results]
        return wrapped if outputs else wrapped[0]

    def _by_comparison(self, op_type: str, x: Any, *others: Any) -> Var:
        if op_type == "Sign":
            return (x > 0).astype(np.int64) - (x < 0).astype(np.int64)
        tests = ("Less", "Greater") if op_type == "Clip" else ["Less" if op_type == "Max" else "Greater"] * len(others)
        for test, other in zip(tests, others):
            x = x if other is None else self.Where(self.emit(test, x, other), other, x)
        return x

    def const(self, value: Any, dtype: DTypeLike | None = None) -> Var:
        """Python floats become float32 and Python ints int64, unless `dtype` says otherwise."""
        return Var(self, nodes.constant(value, dtype))

    def ints(self, *parts: Any) -> Var:
        """Joins ints, lists, and 0-D or 1-D Vars (nested at will) into one 1-D int64."""
        pieces = [
            part.astype(np.int64) if isinstance(part, Var) else self.const(part, np.int64) for part in _flatten(parts)
        ]
        pieces = [piece.unsqueeze(0) if piece.rank == 0 else piece for piece in pieces]
        if not pieces:
            return self.const([], np.int64)
        return pieces[0] if len(pieces) == 1 else self.Concat(*pieces, axis=0)

    def full(self, shape: Any, value: Any, dtype: DTypeLike) -> Var:
        return self.const(value, dtype).expand(shape)

    def arange(self, stop: Var | int) -> Var:
        return self.Range(0, stop.astype(np.int64).scalar() if isinstance(stop, Var) else stop, 1)

    def cond(self, test: Var, then: Callable[[], Sequence[Var]], otherwise: Callable[[], Sequence[Var]]) -> list[Var]:
        """The results of one branch, chosen at run time."""
        if test.const is not None:
            return list(then() if test.const.item() else otherwise())
        first, second = self._subgraph([], then), self._subgraph([], otherwise)
        results = self.If(test, then_branch=first, else_branch=second, outputs=len(first.outputs))
        for result, one, other in zip(results, first.outputs, second.outputs):
            result.value.type, result.value.shape = one.type, nodes.common_shape(one.shape, other.shape)
        return results

    def loop(
        self,
        body: Callable[..., Sequence[Var]],
        state: Sequence[Var],
        count: Var | int | None = None,
        while_: Var | None = None,
    ) -> list[Var]:
        """Runs `body(i, *state)` at most `count` times; returns the last state, then the stacked extras.

        `body` returns the next state, then any extra values to stack along a new first axis. With `while_`, the loop
        also stops when a condition is false: `while_` at first, then what `body` returns before the state.
        State keeps its dtype and rank; its sizes may change.
        """
        step, going = nodes.placeholder(np.int64, ()), nodes.placeholder(np.bool_, ())
        carried = [ir.Value(type=item.value.type, shape=nodes.rank_only(item.value.shape)) for item in state]

        def trip() -> list[Var]:
            results = list(body(*(Var(self, value) for value in (step, *carried))))
            return [Var(self, going), *results] if while_ is None else [results[0].scalar(), *results[1:]]

        graph = self._subgraph([step, going, *carried], trip)
        limit = count.astype(np.int64).scalar() if isinstance(count, Var) else count
        start = self.const(True) if while_ is None else while_.scalar()
        results = self.Loop(limit, start, *state, body=graph, outputs=len(graph.outputs) - 1)
        for result, value in zip(results, carried):
            result.value.type, result.value.shape = value.type, nodes.rank_only(value.shape)
        for result, value in zip(results[len(state) :], graph.outputs[1 + len(state) :]):
            result.value.type = value.type
            result.value.shape = None if value.shape is None else ir.Shape([None, *value.shape])
        return results

    @contextlib.contextmanager
    def _scope(self) -> Iterator[list[ir.Node]]:
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def _subgraph(self, inputs: list[ir.Value], build: Callable[[], Sequence[Var]]) -> ir.Graph:
        with self._scope() as inner:
            # A subgraph's outputs must be distinct values made inside it.
            copies = [nodes.identity(result.value) for result in build()]
        return ir.Graph(inputs, [node.outputs[0] for node in copies], nodes=[*inner, *copies], name="body")


def _bounds(cut: slice) -> tuple[Any, Any, Any]:
    step = 1 if cut.step is None else cut.step
    first, last = (-1, INT64_MIN) if isinstance(step, int) and step < 0 else (0, INT64_MAX)
    return first if cut.start is None else cut.start, last if cut.stop is None else cut.stop, step


def _flatten(parts: Any) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, list | tuple | range):
            yield from _flatten(part)
        else:
            yield part


def _static_sizes(parts: Any) -> list[int | None] | None:
    """What is known of the shape that `Builder.ints(*parts)` describes."""
    sizes: list[int | None] = []
    for part in _flatten(parts):
        known = part.const if isinstance(part, Var) else part
        if known is not None:
            sizes += [int(size) if size >= 0 else None for size in np.ravel(known)]
        elif (count := part.shape[0] if part.rank else 1) is not None:
            sizes += [None] * count
        else:
            return None
    return sizes
