"""Has paddle2onnx convert the operators that it gets right, in one call.

Each distinct use of an operator becomes a fragment in one flat, weight-free program: inputs of its own, the operator,
and fetches. So paddle2onnx never sees control flow, tensor arrays or our operators, every node it writes belongs to a
known Paddle operator, and an abort can be pinned on one fragment.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import paddle  # noqa: F401  (paddle2onnx links against Paddle's library)
from paddle2onnx import paddle2onnx_cpp2py_export

from converters.errors import ChildDiedError, Decline
from converters.graph.builder import Builder, Var
from converters.graph.nodes import OPSET
from converters.paddle_model.legacy.translation import program_version
from converters.paddle_model.program import Json, Op, TensorType, Type, Value, VectorType, fetch_json, op_json, tagged
from converters.runtime.memory_files import memory_files
from converters.worker.isolation import isolated

# paddle2onnx reads operands made by these as compile-time constants, and some of its mappers insist on that.
LITERALS = ("full", "full_int_array")


@dataclass
class Fragment:
    """The ONNX nodes for one use of an operator."""

    nodes: list[onnx.NodeProto]
    inputs: list[str]  # One for each of `fed_operands`.
    outputs: list[Any]  # For each result: a name, a list of names, or None when unused.

    def replay(self, g: Builder, operands: list[Var]) -> list[Any]:
        scope = dict(zip(self.inputs, operands))
        _replay(g, self.nodes, scope)
        return [[scope[n] for n in name] if isinstance(name, list) else scope.get(name) for name in self.outputs]


def fed_operands(values: Iterable[Value | None], converted: Iterable[Any]) -> Iterator[Var]:
    """Of an operator's converted operands, the tensors that its fragment takes as inputs."""
    for value, item in zip(values, converted):
        if value is not None and value.producer is not None and value.producer.name == "builtin.combine":
            yield from fed_operands(value.producer.operands, item)
        elif value is not None and value.type is not None and not _is_literal(value):
            yield item


def convert_ops(ops: list[Op], used: set[Value]) -> dict[Op, Fragment | Decline]:
    """A fragment for each operator, or why paddle2onnx gives none."""
    keys = {op: json.dumps(_Writer().fragment(op, used)) for op in ops}
    examples = {key: op for op, key in keys.items()}
    fragments = _convert_or_split(list(examples.values()), used) if ops else {}
    return {op: fragments[examples[key]] for op, key in keys.items()}


def _convert_or_split(ops: list[Op], used: set[Value]) -> dict[Op, Fragment | Decline]:
    writer = _Writer()
    ports = [writer.fragment(op, used)[1:] for op in ops]
    try:
        graph = onnx.load_from_string(_export(writer.document())).graph
    except Decline as refusal:
        if len(ops) == 1:
            return {ops[0]: refusal}
        return _convert_or_split(ops[: len(ops) // 2], used) | _convert_or_split(ops[len(ops) // 2 :], used)
    producers = {name: (index, node) for index, node in enumerate(graph.node) for name in node.output}
    return {op: Fragment(_ancestors(outputs, producers), inputs, outputs) for op, (inputs, outputs) in zip(ops, ports)}


def _export(document: Json) -> bytes:
    with memory_files({"fragments.json": json.dumps(document).encode(), "log": b""}) as folder:
        try:
            model, failure = isolated(_call_paddle2onnx, str(folder / "fragments.json"), str(folder / "log")), "failed"
        except (ChildDiedError, RuntimeError, ValueError) as error:
            model, failure = b"", str(error).strip().splitlines()[0]
        log = (folder / "log").read_text(errors="replace")
    print(log, end="", file=sys.stderr)
    if not model:
        complaints = re.findall(r"^.*\[ERROR\](?:\[.*?\])*\s*(.+)$", log, re.MULTILINE)
        raise Decline(f"paddle2onnx: {complaints[0] if complaints else failure}")
    return model


def _call_paddle2onnx(program_path: str, log_path: str) -> bytes:
    log = os.open(log_path, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    auto_upgrade = verbose = check = optimize = fp16 = False
    experimental = True
    return paddle2onnx_cpp2py_export.export(
        program_path, "", OPSET, auto_upgrade, verbose, check, experimental, optimize, {}, "onnxruntime", "", "", fp16
    )


class _Writer:
    """Builds the flat program."""

    def __init__(self) -> None:
        self._ops: list[Json] = []
        self._ids = itertools.count(1)
        self._columns = itertools.count()

    def document(self) -> Json:
        block = {"#": "block_0", "args": [], "ops": self._ops}
        return {
            "base_code": {"magic": "pir", "trainable": True, "version": program_version()},
            "program": {"regions": [{"#": "region_0", "blocks": [block]}]},
        }

    def fragment(self, op: Op, used: set[Value]) -> tuple[list[Json], list[str], list[Any]]:
        start = len(self._ops)
        inputs: list[str] = []
        numbers = self._copy(op, [self._operand(value, inputs) for value in op.operands])
        outputs = [self._fetch(n, result.type) if result in used else None for n, result in zip(numbers, op.results)]
        return self._ops[start:], inputs, outputs

    def _add(self, tag: str, operands: list[int], types: Iterable[Type], attrs: dict[str, Json]) -> list[int]:
        results = [(next(self._ids), kind) for kind in types]
        self._ops.append(op_json(tag, operands, results, attrs))
        return [number for number, _ in results]

    def _copy(self, op: Op, operands: list[int]) -> list[int]:
        attrs = {name: attr for name, attr in op.tagged_attrs.items() if name not in ("struct_name", "op_callstack")}
        return self._add(op.tag, operands, (result.type for result in op.results), attrs)

    def _operand(self, value: Value | None, inputs: list[str]) -> int:
        if value is None or value.type is None:
            return 0
        if value.producer and (_is_literal(value) or value.producer.name == "builtin.combine"):
            return self._copy(value.producer, [self._operand(item, inputs) for item in value.producer.operands])[0]
        inputs.append(f"in.{next(self._columns)}")
        attrs = {"name": tagged("0.a_str", inputs[-1]), "col": tagged("0.a_i32", 0)}
        return self._add("1.feed", [], [value.type], attrs)[0]

    def _fetch(self, number: int, kind: Type) -> Any:
        if isinstance(kind, VectorType):
            return [self._fetch(*item) for item in zip(self._add("0.split", [number], kind.items, {}), kind.items)]
        column = next(self._columns)
        self._ops.append(fetch_json(number, next(self._ids), kind, f"out.{column}", column))
        return f"out.{column}"


def _is_literal(value: Value) -> bool:
    return value.producer is not None and value.producer.name in LITERALS and isinstance(value.type, TensorType)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attr in node.attribute:
        for inner in attr.g.node:
            yield from _reads(inner)


def _ancestors(outputs: list[Any], producers: dict[str, tuple[int, onnx.NodeProto]]) -> list[onnx.NodeProto]:
    found: dict[int, onnx.NodeProto] = {}
    pending = [name for output in outputs for name in (output if isinstance(output, list) else [output])]
    while pending:
        name = pending.pop()
        if name in producers and producers[name][0] not in found:
            index, found[index] = producers[name]
            pending += _reads(found[index])
    return [found[index] for index in sorted(found)]


def _replay(g: Builder, protos: Iterable[onnx.NodeProto], scope: dict[str, Var]) -> None:
    def branch(graph: onnx.GraphProto) -> list[Var]:
        _replay(g, graph.node, scope)
        return [scope[output.name] for output in graph.output]

    for node in protos:
        if missing := [name for name in node.input if name and name not in scope]:
            raise Decline(f"paddle2onnx wrote a {node.op_type} that reads the undefined {missing[0]}")
        inputs = [scope.get(name) for name in node.input]
        raw = {attr.name: attr for attr in node.attribute}
        if node.op_type == "Constant":
            results = [g.const(ir.serde.deserialize_tensor(raw["value"].t).numpy())]
        elif node.op_type == "If":
            then, otherwise = (functools.partial(branch, raw[name].g) for name in ("then_branch", "else_branch"))
            results = g.cond(scope[node.input[0]], then, otherwise)
        else:
            attrs = {name: ir.serde.deserialize_attribute(attr) for name, attr in raw.items()}
            values = {name: attr.value if attr.value != () else attr for name, attr in attrs.items()}
            results = g.emit(node.op_type, *inputs, outputs=len(node.output), domain=node.domain, **values)
        scope.update(zip(node.output, results))
