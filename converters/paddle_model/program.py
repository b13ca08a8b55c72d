"""A Paddle program (PIR JSON) as plain Python objects. Reading one needs no Paddle."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from converters.graph.nodes import Shape

Json = dict[str, Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ELEMENT_TYPES: dict[str, np.dtype] = {
    f"0.t_{tag}": np.dtype(name)
    for tag, name in {
        "bool": "bool", "i8": "int8", "ui8": "uint8", "i16": "int16", "i32": "int32", "i64": "int64",
        "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64",
        "c64": "complex64", "c128": "complex128",
    }.items()
}  # fmt: skip
_ELEMENT_TAGS = {dtype: tag for tag, dtype in ELEMENT_TYPES.items()}
_DTYPE_NAMES = {dtype.name: dtype for dtype in ELEMENT_TYPES.values()}
# Attributes that say where an operator came from or runs, not what it computes.
BOOKKEEPING = frozenset({"struct_name", "op_callstack", "op_role", "op_device", "op_namescope", "place", "chunk_id"})


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class ArrayType:
    """A tensor array: a list whose length is known only at run time."""

    dtype: np.dtype


@dataclass(frozen=True)
class VectorType:
    """A fixed number of tensors, passed as one operand or result."""

    items: tuple[Type, ...]


Type = TensorType | ArrayType | VectorType | None


@dataclass(eq=False)
class Value:
    type: Type
    id: int | None = None  # Its number in the saved program; values that repairs add have none.
    producer: Op | None = field(default=None, repr=False)


@dataclass(eq=False)
class Block:
    args: list[Value]
    ops: list[Op]

    def walk(self) -> Iterator[Op]:
        """Every operator, each followed by those nested in it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(eq=False)
class Op:
    name: str  # "conv2d", "while", "builtin.combine", "custom_op.my_relu".
    tag: str  # As saved: "1.conv2d".
    operands: list[Value | None]
    results: list[Value]
    tagged_attrs: dict[str, Json]
    blocks: list[Block] = field(default_factory=list)
    position: str = ""  # "#12", or "#12/#3" inside the loop or branch at #12.

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self

    @property
    def attrs(self) -> dict[str, Any]:
        return {name: _decode(attr) for name, attr in self.tagged_attrs.items() if name not in BOOKKEEPING}

    @property
    def full_name(self) -> str:
        return self.name if "." in self.name else f"pd_op.{self.name}"

    @property
    def layer(self) -> str:
        """The layer's path when the export kept it, else the name of the operator's first weight."""
        if "struct_name" in self.tagged_attrs:
            return self.tagged_attrs["struct_name"]["D"]
        producers = [operand.producer for operand in self.operands if operand and operand.producer]
        return next((op.attrs["name"] for op in producers if op.name == "parameter"), "")

    @property
    def location(self) -> str:
        return f"operator {self.position}" + (f", layer {self.layer}" if self.layer else "")


@dataclass
class Program:
    body: Block
    legacy: bool = False  # Translated from a .pdmodel, whose declared types are less exact.

    @property
    def inputs(self) -> list[Op]:
        return self._in_column_order("data", "feed")

    @property
    def outputs(self) -> list[Op]:
        return self._in_column_order("fetch")

    @property
    def parameters(self) -> dict[str, Type]:
        return {op.attrs["name"]: op.results[0].type for op in self.body.walk() if op.name == "parameter"}

    def _in_column_order(self, *names: str) -> list[Op]:
        return sorted((op for op in self.body.ops if op.name in names), key=lambda op: op.attrs.get("col", 0))


def parse_program(document: Json, legacy: bool = False) -> Program:
    """Raises KeyError, IndexError, TypeError or ValueError on a document that is not a sound program."""
    return Program(_parse_block(top_block(document), {}, ""), legacy)


def top_block(document: Json) -> Json:
    return document["program"]["regions"][0]["blocks"][0]


def with_ops(document: Json, ops: list[Json]) -> Json:
    """The document with other top-level operators."""
    region = document["program"]["regions"][0] | {"blocks": [top_block(document) | {"ops": ops}]}
    return document | {"program": document["program"] | {"regions": [region]}}


def tagged(tag: str, value: Any) -> Json:
    """An attribute in its saved form. A list becomes an array of `tag`."""
    if isinstance(value, list) and tag != "1.a_intarray":
        return {"#": "0.a_array", "D": [tagged(tag, item) for item in value]}
    return {"#": tag, "D": value}


def type_json(kind: Type) -> Json:
    if isinstance(kind, VectorType):
        return {"#": "0.t_vec", "D": [type_json(item) for item in kind.items]}
    if isinstance(kind, TensorType):
        shape = [-1 if size is None else size for size in kind.shape]
        return {"#": "0.t_dtensor", "D": [{"#": _ELEMENT_TAGS[kind.dtype]}, shape, "NCHW", [], 0]}
    return {"#": "NULL"}


def op_json(tag: str, operands: list[int], results: list[tuple[int, Type]], attrs: dict[str, Json]) -> Json:
    """An operator in its saved form. Operand 0 is an absent one."""
    stop_gradient = {"N": "stop_gradient", "AT": tagged("0.a_bool", [True] * len(results))}
    return {
        "#": tag,
        "A": [{"N": name, "AT": attr} for name, attr in attrs.items()],
        "I": [{"%": operand} for operand in operands],
        "O": [{"%": result, "TT": type_json(kind)} for result, kind in results],
        "OA": [stop_gradient],
    }


def fetch_json(operand: int, result: int, kind: Type, name: str, column: int) -> Json:
    attrs = {"name": tagged("0.a_str", name), "col": tagged("0.a_i32", column)}
    return op_json("1.fetch", [operand], [(result, kind)], attrs)


def _parse_block(block: Json, values: dict[int, Value], prefix: str) -> Block:
    def define(number: int, kind: Json) -> Value:
        values[number] = Value(_parse_type(kind), number)
        return values[number]

    args = [define(arg["#"], arg["TT"]) for arg in block["args"]]
    ops = []
    for index, op in enumerate(block["ops"]):
        position = f"{prefix}#{index}"
        if op["#"] == "p":
            result = define(op["O"]["%"], op["O"]["TT"])
            # What is not persistable, such as an RNN's dropout state, is not in the weights file.
            name = "parameter" if op.get("OA", [True])[0] else "unsaved_parameter"
            ops.append(Op(name, "p", [], [result], {"name": tagged("0.a_str", op["A"][3])}, [], position))
            continue
        blocks = [inner for region in op.get("regions", []) for inner in region["blocks"]]
        ops.append(
            Op(
                name=_op_name(op["#"]),
                tag=op["#"],
                operands=[values[operand["%"]] if operand["%"] else None for operand in op["I"]],
                results=[define(result["%"], result["TT"]) for result in op["O"]],
                tagged_attrs={attr["N"]: attr["AT"] for attr in op["A"]},
                blocks=[_parse_block(inner, values, f"{position}/") for inner in blocks],
                position=position,
            )
        )
    return Block(args, ops)


def _op_name(tag: str) -> str:
    dialect, _, name = tag.partition(".")
    if dialect in ("0", "3"):
        return f"{'builtin' if dialect == '0' else 'custom_op'}.{name}"
    return name if dialect in ("1", "2", "pd_op") else tag


def _parse_type(kind: Json) -> Type:
    if kind["#"] == "0.t_vec":
        return VectorType(tuple(_parse_type(item) for item in kind["D"]))
    if kind["#"] not in ("0.t_dtensor", "1.t_dense_tensor_array") or kind["D"][0]["#"] not in ELEMENT_TYPES:
        return None
    dtype = ELEMENT_TYPES[kind["D"][0]["#"]]
    if kind["#"] != "0.t_dtensor":
        return ArrayType(dtype)
    # Old exporters did arithmetic on -1, so any negative size is unknown.
    return TensorType(dtype, tuple(int(size) if size >= 0 else None for size in kind["D"][1]))


def _decode(attr: Json) -> Any:
    if "VD" in attr:  # Infinities and NaN, which JSON cannot hold as numbers.
        return float(attr["VD"])
    tag, data = attr["#"], attr.get("D")
    if tag == "0.a_array":
        return [_decode(item) for item in attr["D"]]
    if tag == "1.a_dtype":
        return _DTYPE_NAMES.get(attr["D"])
    if tag == "1.a_scalar":
        return attr["D"][1] if len(attr["D"]) == 2 else complex(*attr["D"][1:])
    if tag in ("0.a_c64", "0.a_c128"):
        return complex(*attr["D"])
    return data
