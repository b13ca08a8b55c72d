"""Writes the record that `converters.size_steps` reads."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from converters.graph import formulas, sizes
from converters.graph.builder import Var
from converters.paddle_model.program import Op, Program, Value
from converters.size_steps import FUNCTIONS


class _Places(dict[Hashable, int]):
    """Numbers each different item as it first comes."""

    def __missing__(self, item: Hashable) -> int:
        self[item] = len(self)
        return self[item]


@dataclass(frozen=True)
class _Step:
    """Stands for a number, and notes what is computed from it."""

    steps: _Places
    place: int

    def __add__(self, other: _Step | int) -> _Step:
        return self if other == 0 else _apply(self.steps, "add", self, other)

    def __mul__(self, other: _Step | int) -> _Step:
        return self if other == 1 else _apply(self.steps, "multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__


def record_operands(program: Program, converted: Mapping[Value, Any], inputs: Sequence[ir.Value]) -> str:
    steps, shapes = _Places(), _Places()
    sources = {
        formulas.as_symbol(size): ("input", value.name, axis)
        for value in inputs
        for axis, size in enumerate(sizes.shape_of(value) or ())
    }
    trace = formulas.evaluator(
        lambda symbol: _Step(steps, steps[sources.get(symbol, ("data",))]),
        {name: functools.partial(_apply, steps, name) for name in FUNCTIONS},
    )
    layers: dict[Op | None, str] = {}
    operators = {}
    for op in program.body.walk():
        before = (layers.get(operand.producer) for operand in op.operands if operand)
        layers[op] = op.layer or next(filter(None, before), "")
        found = [sizes.shape_of(x.value) for x in _tensors(op, converted)]
        if known := [tuple(_place(steps, trace(size)) for size in shape) for shape in found if shape is not None]:
            operators[op.position] = [layers[op], *(shapes[shape] for shape in known)]
    return json.dumps({"steps": list(steps), "shapes": list(shapes), "operators": operators}, separators=(",", ":"))


def _tensors(op: Op, converted: Mapping[Value, Any]) -> Iterator[Var]:
    """Without the literals that stand for attributes, such as an axis."""
    for operand in op.operands:
        if operand is None or (operand.producer and operand.producer.name in ("full", "full_int_array")):
            continue
        item = converted.get(operand)
        yield from (x for x in (item if isinstance(item, list) else [item]) if isinstance(x, Var))


def _apply(steps: _Places, function: str, *operands: _Step | int) -> _Step:
    return _Step(steps, steps[function, *(_place(steps, operand) for operand in operands)])


def _place(steps: _Places, value: _Step | int) -> int:
    return value.place if isinstance(value, _Step) else steps["number", int(value)]
