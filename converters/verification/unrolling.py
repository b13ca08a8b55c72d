"""Moves the body of a loop or branch to the top level of a program, the only place where Paddle shows its values."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from converters.paddle_model.program import (
    ArrayType,
    Block,
    Json,
    Op,
    Type,
    Value,
    fetch_json,
    op_json,
    tagged,
    top_block,
    with_ops,
)
from converters.verification.inner_values import is_saved_tensor

_INPUTS = ("1.data", "1.feed")
_GIVEN = ("p", *_INPUTS)


@dataclass
class Unrolled:
    document: Json
    positions: dict[str, str]  # Where the operators that moved are in the model.

    def as_in_the_model(self, message: str) -> str:
        return re.sub(r"(?<=operator )#\d+", lambda match: self.positions.get(match[0], match[0]), message)


def unroll(document: Json, op: Op, block: int, trips: int, entering: Sequence[Value]) -> Unrolled:
    """What `op` needs of the program, then one of its blocks `trips` times over.

    The values `entering` become inputs, and what each trip leaves behind becomes outputs.
    """
    saved, index = top_block(document)["ops"], int(op.position.removeprefix("#"))
    fresh = itertools.count(1 + max(map(abs, _numbers(saved))))
    fed = {value.id or 0: next(fresh) for value in entering}
    owner = _renumbered(saved[index], fed)
    needed = _needed_by(owner, saved[:index])
    ops = [saved[position] for position in needed]
    positions = {f"#{new}": f"#{old}" for new, old in enumerate(needed)}
    first_column = sum(item["#"] in _INPUTS for item in saved)
    ops += [feed_json(fed[x.id or 0], x.type, given_name(x), n) for n, x in enumerate(entering, first_column)]
    source = owner["regions"][block]["blocks"][0]
    *body, end = source["ops"]
    state = owner["I"][1:]
    fetches: list[Json] = []
    for _ in range(trips):
        numbers = {number: next(fresh) * (1 if number > 0 else -1) for number in _numbers([owner])}
        if op.name == "while":
            ops += _loop_without_trips(_renumbered(owner, numbers), op, state, next(fresh))
            numbers |= {arg["#"]: result["%"] for arg, result in zip(source["args"], ops[-1]["O"])}
        positions |= {f"#{len(ops) + offset}": f"{op.position}/#{offset}" for offset in range(len(body))}
        ops += _renumbered(body, numbers)
        state = _renumbered(end["I"][1:], numbers)
        for value in left_behind(op.blocks[block]):
            copy, column = next(fresh), len(fetches)  # The next trip may overwrite the value itself.
            ops.append(op_json("1.assign", [numbers[value.id or 0]], [(copy, value.type)], {}))
            fetches.append(fetch_json(copy, next(fresh), value.type, f"{column} of its body", column))
    given = [later for later in saved[index:] if later["#"] in _GIVEN]
    return Unrolled(with_ops(document, [*ops, *given, *fetches]), positions)


def given_name(value: Value) -> str:
    return f"given.{value.id}"


def feed_json(number: int, kind: Type, name: str, column: int) -> Json:
    return op_json("1.feed", [], [(number, kind)], {"name": tagged("0.a_str", name), "col": tagged("0.a_i32", column)})


def left_behind(block: Block) -> list[Value]:
    """What a block computes, and then yields or puts into lists."""
    writers = [op for op in block.ops if any(isinstance(result.type, ArrayType) for result in op.results)]
    values = dict.fromkeys(value for op in (*writers, block.ops[-1]) for value in op.operands)
    return [value for value in values if value and value.producer in block.ops and is_saved_tensor(value)]


def _needed_by(last: Json, earlier: list[Json]) -> list[int]:
    """The positions of the operators that make what `last` reads, or that may change it in place."""
    wanted, kept = set(_operands(last)), []
    for position, op in reversed(list(enumerate(earlier))):
        may_write = op["#"].endswith("_") or "regions" in op
        if (
            op["#"] in _GIVEN
            or wanted.intersection(_numbers([op]))
            or (may_write and wanted.intersection(_operands(op)))
        ):
            kept.append(position)
            wanted.update(_operands(op))
    return kept[::-1]


def _operands(op: Json) -> Iterator[int]:
    """At any depth. A block's own arguments have negative numbers, and an absent operand has 0."""
    yield from (operand["%"] for operand in op.get("I", []) if operand["%"] > 0)
    for block in (block for region in op.get("regions", []) for block in region["blocks"]):
        yield from (number for inner in block["ops"] for number in _operands(inner))


def _loop_without_trips(loop: Json, op: Op, state: list[Json], false: int) -> list[Json]:
    """Hands `state` on as the body gets it: in the declared types, and with no sizes that it may rely on."""
    assert op.operands[0] is not None
    condition, region = loop["I"][0]["%"], loop["regions"][0]
    block = region["blocks"][0]
    end = block["ops"][-1] | {"I": [{"%": false}, *({"%": arg["#"]} for arg in block["args"])]}
    return [
        op_json("1.logical_xor", [condition, condition], [(false, op.operands[0].type)], {}),
        loop | {"I": [{"%": false}, *state], "regions": [region | {"blocks": [block | {"ops": [end]}]}]},
    ]


def _numbers(ops: list[Json]) -> Iterator[int]:
    """Those of the values that the operators define, at any depth. A block's arguments have negative ones."""
    for op in ops:
        yield from (result["%"] for result in ([op["O"]] if op["#"] == "p" else op["O"]) if result["%"])
        for block in (block for region in op.get("regions", []) for block in region["blocks"]):
            yield from (arg["#"] for arg in block["args"])
            yield from _numbers(block["ops"])


def _renumbered(item: Any, numbers: dict[int, int]) -> Any:
    """A value's number stands under "%", and a block argument's under "#"."""
    if isinstance(item, list):
        return [_renumbered(part, numbers) for part in item]
    if not isinstance(item, dict):
        return item
    return {
        key: numbers.get(part, part) if key in ("%", "#") else _renumbered(part, numbers) for key, part in item.items()
    }
