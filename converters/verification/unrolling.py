"""Moves the body of a loop or branch to the top level of a program, the only place where Paddle shows its values."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from converters.paddle_model.program import ArrayType, Block, Json, Op, Value, fetch_json, op_json, top_block, with_ops
from converters.verification.inner_values import is_saved_tensor

_GIVEN = ("p", "1.data", "1.feed")


@dataclass
class Unrolled:
    document: Json
    positions: dict[str, str]  # Where the operators that moved are in the model.

    def as_in_the_model(self, message: str) -> str:
        return re.sub(r"(?<=operator )#\d+", lambda match: self.positions.get(match[0], match[0]), message)


def unroll(document: Json, op: Op, block: int, trips: int) -> Unrolled:
    """The program up to `op`, then one of its blocks `trips` times over. It outputs what each trip leaves behind."""
    saved, index = top_block(document)["ops"], int(op.position.removeprefix("#"))
    ops, owner = saved[:index], saved[index]
    source = owner["regions"][block]["blocks"][0]
    *body, end = source["ops"]
    fresh = itertools.count(1 + max(map(abs, _numbers(saved))))
    state = owner["I"][1:]
    positions: dict[str, str] = {}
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


def left_behind(block: Block) -> list[Value]:
    """What a block computes, and then yields or puts into lists."""
    writers = [op for op in block.ops if any(isinstance(result.type, ArrayType) for result in op.results)]
    values = dict.fromkeys(value for op in (*writers, block.ops[-1]) for value in op.operands)
    return [value for value in values if value and value.producer in block.ops and is_saved_tensor(value)]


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
