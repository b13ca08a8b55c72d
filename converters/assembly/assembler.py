"""Walks a repaired program and writes its ONNX graph from our lowerings and paddle2onnx's fragments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.assembly import paddle2onnx_bridge
from converters.assembly.operand_record import record_operands
from converters.assembly.paddle2onnx_bridge import LITERALS
from converters.errors import Decline
from converters.graph import nodes
from converters.graph.builder import Builder, Complex, Var
from converters.lowerings.complex import as_complex, as_real, part_type
from converters.lowerings.registry import COMPLEX_LOWERINGS, LOWERINGS, Lowering, is_left_to_paddle2onnx, keywords_for
from converters.operand_checks.registry import checked_operands
from converters.paddle_model.program import ArrayType, Block, Op, Program, TensorType, Type, Value, VectorType
from converters.report import Blocker

_STRUCTURAL = ("data", "feed", "fetch", "parameter", "yield", "if", "while")


class Blocked(Exception):
    """Some operators cannot be converted."""

    def __init__(self, blockers: list[Blocker]) -> None:
        super().__init__("; ".join(map(str, blockers)))
        self.blockers = blockers


class Assembler:
    """Calls paddle2onnx once, on construction; then builds any number of graphs.

    `overrides` replaces built-in conversions, by operator name.
    """

    def __init__(self, program: Program, weights: Mapping[str, np.ndarray], overrides: Mapping[str, Lowering]) -> None:
        self._program, self._weights = program, weights
        self._used = {operand for op in program.body.walk() for operand in op.operands if operand}
        routes = {op: _route(op, overrides) for op in program.body.walk() if op.name not in _STRUCTURAL}
        fragments = paddle2onnx_bridge.convert_ops([op for op, route in routes.items() if route is None], self._used)
        self._routes = {op: fragments[op] if route is None else route for op, route in routes.items()}
        counted = [
            route for op, route in routes.items() if not op.name.startswith("builtin.") and op.name not in LITERALS
        ]
        self.shares = {"paddle2onnx": counted.count(None), "paddle-ort": len(counted) - counted.count(None)}

    def build(self, inner: Sequence[Value] = (), replaced: Sequence[Value] = ()) -> ir.Graph:
        """The model's graph. For diagnosis, `inner` become extra outputs, and users of `replaced` read extra inputs."""
        self._g = Builder()
        self._values: dict[Value, Any] = {}
        self._blockers: list[Blocker] = []
        self._loose: set[Value] = set()
        self._replaced = {value: _graph_input(replacement_name(value), value.type) for value in replaced}
        self._computed: dict[Value, Any] = {}
        inputs = [_graph_input(op.attrs["name"], op.results[0].type) for op in self._program.inputs]
        for op, value in zip(self._program.inputs, inputs):
            self._values[op.results[0]] = _unpacked(Var(self._g, value), op.results[0].type)
        self._block(self._program.body)
        if self._blockers:
            raise Blocked(self._blockers)
        inputs += self._replaced.values()
        taken = {value.name for value in inputs}
        outputs = [
            self._graph_output(self._values[op.results[0]], op.attrs["name"], taken) for op in self._program.outputs
        ]
        outputs += [self._graph_output(self._computed[value], f"@inner.{value.id}", taken) for value in inner]
        return ir.Graph(inputs, outputs, nodes=self._g.nodes, name="paddle")

    def operand_record(self, graph: ir.Graph) -> str:
        """For the graph just built, before anything edits it."""
        return record_operands(self._program, self._values, graph.inputs)

    def _graph_output(self, result: Var | Complex, name: str, taken: set[str | None]) -> ir.Value:
        while name in taken:  # ONNX allows no two values one name; the signature keeps Paddle's.
            name += "'"
        taken.add(name)
        self._g.nodes.append(copy := nodes.identity(_packed(self._g, result).value))
        copy.outputs[0].name = name
        return copy.outputs[0]

    def _block(self, block: Block, args: Sequence[Var] = ()) -> list[Any]:
        """Converts a block; returns what it yields."""
        self._values.update(zip(block.args, args))
        self._loose.update(block.args)
        for op in block.ops:
            operands = [self._values.get(operand) if operand else None for operand in op.operands]
            if op.name == "yield":
                return operands
            if op.name in ("data", "feed"):
                continue
            # Declared sizes often describe only a loop's first trip, or one branch.
            if op.blocks or any(v in self._loose or isinstance(v.type, ArrayType) for v in op.operands if v):
                self._loose.update(op.results)
            try:
                self._g.label = " ".join(filter(None, (op.name, op.position, op.layer)))
                self._define(op, self._convert(op, operands))
            except Decline as reason:
                self._blockers.append(Blocker(op.full_name, op.location, str(reason)))
                self._values.update((result, _stand_in(self._g, result.type)) for result in op.results)
        return []

    def _define(self, op: Op, returned: Any) -> None:
        results = returned if isinstance(returned, tuple) else (returned,)
        for index, value in enumerate(op.results):
            result = results[index] if index < len(results) else None
            if result is None and value in self._used:
                raise Decline(f"its result {index} is used, which has no conversion")
            if result is not None:
                result = _conformed(result, value.type, value not in self._loose)
                self._values[value] = self._computed[value] = result
            if result is not None and value in self._replaced:
                self._replaced[value].shape = result.value.shape.copy()
                self._values[value] = Var(self._g, self._replaced[value])

    def _convert(self, op: Op, operands: list[Any]) -> Any:
        if op.name == "parameter":
            weight = self._weights[op.attrs["name"]]
            if weight.dtype.kind == "c":
                return Complex(self._g.const(weight.real), self._g.const(weight.imag))
            return self._g.const(weight)
        if op.name == "fetch":
            if not isinstance(operands[0], Var | Complex) or not isinstance(op.results[0].type, TensorType):
                raise Decline("the output is not a dense tensor")
            return checked_operands(self._g, op, operands, self._program.legacy)[0]
        if op.name == "if":
            return self._branch(op, operands[0])
        if op.name == "while":
            return self._loop(op, operands[0], operands[1:])
        route = self._routes[op]
        if isinstance(route, Decline):
            raise route
        try:
            operands = checked_operands(self._g, op, operands, self._program.legacy)
            if isinstance(route, paddle2onnx_bridge.Fragment):
                return tuple(route.replay(self._g, list(paddle2onnx_bridge.fed_operands(op.operands, operands))))
            return route(self._g, *operands, **keywords_for(route, op, is_legacy=self._program.legacy))
        except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
            # Typically an operand or attribute that another version of Paddle added or dropped.
            raise Decline(f"its conversion failed with {type(error).__name__}: {error}") from error

    def _yielded(self, block: Block, types: Sequence[Type], args: Sequence[Var] = ()) -> list[Var]:
        return [_carried(self._g, item, kind) for item, kind in zip(self._block(block, args), types)]

    def _branch(self, op: Op, test: Var) -> tuple[Var, ...]:
        types = [result.type for result in op.results]
        then, otherwise = op.blocks
        return tuple(self._g.cond(test, lambda: self._yielded(then, types), lambda: self._yielded(otherwise, types)))

    def _loop(self, op: Op, test: Var, state: list[Var]) -> tuple[Var, ...]:
        (body,) = op.blocks
        types = [arg.type for arg in body.args]
        start = [_carried(self._g, item, kind) for item, kind in zip(state, types)]
        yielded = [TensorType(np.dtype(bool), ()), *types]
        return tuple(self._g.loop(lambda _, *args: self._yielded(body, yielded, args), start, while_=test))


def replacement_name(value: Value) -> str:
    return f"@replacement.{value.id}"


def _route(op: Op, overrides: Mapping[str, Lowering]) -> Lowering | Decline | None:
    """Our lowering, a refusal, or None for paddle2onnx."""
    if (name := op.name.removeprefix("custom_op.")) in overrides:
        return overrides[name]
    if any(_is_complex(value.type) for value in (*op.operands, *op.results) if value):
        return COMPLEX_LOWERINGS.get(op.name) or Decline("it has no conversion for complex numbers")
    if is_left_to_paddle2onnx(op):
        return None
    return LOWERINGS.get(op.name) or Decline("it has no conversion; AnalysisConfig.register_lowering can add one")


def _is_complex(kind: Type) -> bool:
    if isinstance(kind, VectorType):
        return any(map(_is_complex, kind.items))
    return kind is not None and kind.dtype.kind == "c"


def _graph_input(name: str, kind: Type) -> ir.Value:
    if not isinstance(kind, TensorType):
        raise Blocked([Blocker("pd_op.data", f"input {name}", "the input is not a dense tensor")])
    shape = [size if size is not None else f"{name}.dim{axis}" for axis, size in enumerate(kind.shape)]
    if _is_complex(kind):
        return nodes.placeholder(part_type(kind).dtype, [*shape, 2], name)
    return nodes.placeholder(kind.dtype, shape, name)


def _packed(g: Builder, result: Var | Complex) -> Var:
    """Complex tensors cross the graph's edge as real ones with a last axis of 2."""
    return as_real(g, result) if isinstance(result, Complex) else result


def _unpacked(x: Var, kind: Type) -> Var | Complex:
    return as_complex(x.g, x) if _is_complex(kind) else x


def _carried(g: Builder, item: Any, kind: Type) -> Var:
    """A value entering or leaving a loop or branch. Exporters fill unset ones with stand-ins of any type."""
    if not isinstance(item, Var):
        raise Decline("it carries a complex or list value")
    if isinstance(kind, ArrayType):
        is_array = isinstance(item.value.type, ir.SequenceType) and item.dtype == kind.dtype
        return item if is_array else g.SequenceEmpty(dtype=nodes.onnx_dtype(kind.dtype))
    if not isinstance(kind, TensorType):
        raise Decline("it carries a value of an unknown type")
    return _conformed(item, kind, False)


def _conformed(result: Any, kind: Type, trust_sizes: bool) -> Any:
    """Gives a result the dtype and rank that Paddle declares for it."""
    if isinstance(kind, VectorType):
        return [_conformed(item, inner, trust_sizes) for item, inner in zip(result, kind.items, strict=True)]
    if not isinstance(kind, TensorType):
        return result
    if isinstance(result, Complex):
        return Complex(*(_conformed(part, part_type(kind), trust_sizes) for part in (result.real, result.imag)))
    if result.value.type is None:  # From a custom operator, which ONNX cannot infer.
        result.value.type = ir.TensorType(nodes.onnx_dtype(kind.dtype))
    result = result.astype(kind.dtype)
    if result.value.shape is not None and result.rank != kind.rank:
        is_stand_in = result.const is not None and result.const.size == 1  # For a variable that a loop sets later.
        is_scalar = min(result.rank, kind.rank) == 0 and set(result.shape + kind.shape) <= {1, None}
        if not is_stand_in and not is_scalar:
            raise Decline(f"it converts to {TensorType(result.dtype, result.shape)} where Paddle declares {kind}")
        result = result.reshape([1] * kind.rank)
    return result.hint(kind.shape if trust_sizes else [None] * kind.rank)


def _stand_in(g: Builder, kind: Type) -> Any:
    """Lets the walk go on past a blocked operator, so that one report names them all."""
    if isinstance(kind, VectorType):
        return [_stand_in(g, item) for item in kind.items]
    if isinstance(kind, ArrayType):
        return g.SequenceEmpty(dtype=nodes.onnx_dtype(kind.dtype))
    if kind is None:
        return None
    if _is_complex(kind):
        return Complex(_stand_in(g, part_type(kind)), _stand_in(g, part_type(kind)))
    return Var(g, nodes.placeholder(kind.dtype, kind.shape))
