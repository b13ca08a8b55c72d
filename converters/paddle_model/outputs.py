"""Edits to a program's outputs: names that Paddle can run, and LoD as outputs of its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from converters.lod import LOD_SUFFIX, lod_of, misfit
from converters.paddle_model.program import (
    Json,
    TensorType,
    Value,
    fetch_json,
    op_json,
    parse_program,
    tagged,
    top_block,
    with_ops,
)

_GIVING_LOD = ("collect_fpn_proposals", "distribute_fpn_proposals")
_KEEPING_LOD = ("scale", "assign", "cast")
_FRESH_IDS = 2**29
_OFFSETS = TensorType(np.dtype(np.int32), (None,))


def with_distinct_names(document: Json) -> Json:
    """Paddle saves a model that returns its own input, but cannot run it: the two have one name. Adds primes."""
    ops = top_block(document)["ops"]
    taken, renamed = {_name(op) for op in ops if op["#"] in ("1.data", "1.feed")}, []
    for op in ops:
        if op["#"] == "1.fetch" and _name(op) in taken:
            name = tagged("0.a_str", _name(op) + "'")
            op = op | {"A": [attr | {"AT": name} if attr["N"] == "name" else attr for attr in op["A"]]}
        renamed.append(op)
    return with_ops(document, renamed)


def with_lod_outputs(document: Json) -> Json:
    """Adds NAME@lod for each output that has LoD, unless the translation of an old program has done so."""
    ops = top_block(document)["ops"]
    if not any(op["#"].endswith(_GIVING_LOD) for op in ops):
        return document
    outputs, writer = parse_program(document).outputs, _Writer()
    values = {op.attrs["name"]: op.operands[0] for op in outputs}
    lacking = [name for name in values if name + LOD_SUFFIX not in values]
    found = {name: offsets for name in lacking if (offsets := writer.offsets_of(values[name]))}
    fetches = [
        fetch_json(offsets, next(writer.numbers), _OFFSETS, name + LOD_SUFFIX, column)
        for column, (name, offsets) in enumerate(found.items(), len(outputs))
    ]
    return with_ops(document, ops + writer.ops + fetches)


def lod_outputs(outputs: Sequence[np.ndarray], document: Json) -> list[np.ndarray]:
    """What Paddle's `outputs` say that the document's @lod outputs must be, and then any that it lacks."""
    names = [_name(op) for op in top_block(document)["ops"] if op["#"] == "1.fetch"]
    by_name = dict(zip(names, outputs))
    expected = [name.removesuffix(LOD_SUFFIX) for name in names[len(outputs) :]]
    # Operators copy their operand's LoD blindly, and one that no longer fits means nothing.
    fitting = [name for name, output in by_name.items() if lod_of(output) and not misfit(lod_of(output), output.shape)]
    return [np.array((lod_of(by_name[name]) or [[]])[-1], np.int32) for name in dict.fromkeys(expected + fitting)]


class _Writer:
    def __init__(self) -> None:
        self.ops: list[Json] = []
        self.numbers = itertools.count(_FRESH_IDS)

    def offsets_of(self, value: Value | None) -> int | None:
        """The number of a value that holds this one's LoD."""
        if value is None or (op := value.producer) is None or not op.operands:
            return None
        if op.name in _KEEPING_LOD:
            return self.offsets_of(op.operands[0])
        if op.name == "collect_fpn_proposals" and value is op.results[0]:
            return self._from_counts(op.results[1].id)
        source = op.operands[0].producer if op.name in ("builtin.split", "builtin.slice") and op.operands[0] else None
        if source and source.name == "distribute_fpn_proposals" and op.operands[0] is source.results[0]:
            level = tagged("0.a_i32", op.attrs.get("index", op.results.index(value)))
            return self._from_counts(self._add("0.slice", [source.results[1].id], {"index": level}))
        return None

    def _from_counts(self, counts: int | None) -> int:
        attrs = {
            "shape": tagged("1.a_intarray", [1]),
            "value": tagged("0.a_f64", 0.0),
            "dtype": tagged("1.a_dtype", "int32"),
            "place": {"#": "1.a_place", "D": [1, 0, ""]},
        }
        zero = self._add("1.full", [], attrs, TensorType(_OFFSETS.dtype, (1,)))
        padded = self._add("1.pad", [counts, zero], {"paddings": tagged("0.a_i32", [1, 0])})
        plain = dict.fromkeys(("flatten", "exclusive", "reverse"), tagged("0.a_bool", False))
        return self._add("1.cumsum", [padded, zero], plain)

    def _add(self, tag: str, operands: list[int | None], attrs: dict[str, Json], kind: TensorType = _OFFSETS) -> int:
        number = next(self.numbers)
        self.ops.append(op_json(tag, [operand or 0 for operand in operands], [(number, kind)], attrs))
        return number


def _name(op: Json) -> str:
    return next(attr["AT"]["D"] for attr in op["A"] if attr["N"] == "name")
