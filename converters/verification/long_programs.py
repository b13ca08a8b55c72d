"""Runs a long program on Paddle a part at a time, since its time and memory grow with the square of the length."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from converters.options import Feeds
from converters.paddle_model import native
from converters.paddle_model.program import (
    Json,
    Op,
    Program,
    TensorType,
    Value,
    fetch_json,
    parse_program,
    top_block,
    with_ops,
)
from converters.runtime.memory_files import memory_files
from converters.verification.dataflow import read_by
from converters.verification.unrolling import feed_json

PART_LENGTH = 1000  # Operators.
FRESH_IDS = 10**8
_EDGES = ("parameter", "data", "feed", "fetch")


def can_run_in_parts(program: Program) -> bool:
    """An operator that works in place may change a value through another name, which a copy would hide."""
    is_long = sum(op.name not in _EDGES for op in program.body.ops) > 2 * PART_LENGTH
    return is_long and not any(op.name.endswith("_") for op in program.body.walk())


def run_in_parts(
    document: Json, weights: Mapping[str, np.ndarray], feeds: Feeds, inner: Sequence[Value]
) -> list[np.ndarray]:
    """The outputs, then the values of `inner`."""
    program = parse_program(document)
    saved = dict(zip(program.body.ops, top_block(document)["ops"]))
    ops = [op for op in program.body.ops if op.name not in _EDGES]
    wanted = [value.id for value in (*(op.operands[0] for op in program.outputs), *inner) if value]
    last_read = {value.id: index for index, op in enumerate(ops) for value in read_by(op)}
    last_read |= dict.fromkeys(wanted, len(ops))
    known = {op.results[0].id: feeds[op.attrs["name"]] for op in program.inputs}
    known |= {op.results[0].id: weights[op.attrs["name"]] for op in program.body.ops if op.name == "parameter"}
    for start, end in _parts(ops, last_read):
        part = ops[start:end]
        read = dict.fromkeys(value for op in part for value in read_by(op) if value.id in known)
        kept = [value for op in part for value in op.results if last_read.get(value.id, 0) >= end]
        results = _run(document, [saved[op] for op in part], {value: known[value.id] for value in read}, kept)
        known = {key: array for key, array in known.items() if last_read.get(key, 0) >= end}
        known |= {value.id: array for value, array in zip(kept, results)}
    return [known[key] for key in wanted]


def _parts(ops: list[Op], last_read: Mapping[int | None, int]) -> Iterator[tuple[int, int]]:
    """Each ends where only plain tensors pass to the next."""
    start = busy_until = 0
    for index, op in enumerate(ops):
        if index - start >= PART_LENGTH and index > busy_until:
            yield start, index
            start = index
        others = [last_read.get(value.id, 0) for value in op.results if not isinstance(value.type, TensorType)]
        busy_until = max([busy_until, *others])
    yield start, len(ops)


def _run(document: Json, ops: list[Json], given: dict[Value, np.ndarray], kept: list[Value]) -> list[np.ndarray]:
    inputs = [feed_json(value.id or 0, value.type, f"in.{column}", column) for column, value in enumerate(given)]
    fetches = [
        fetch_json(v.id or 0, FRESH_IDS + column, v.type, f"out.{column}", column) for column, v in enumerate(kept)
    ]
    document = with_ops(document, [*inputs, *ops, *fetches])
    with memory_files({"part.json": json.dumps(document).encode(), "params": b""}) as folder:
        feeds = {f"in.{column}": array for column, array in enumerate(given.values())}
        return native.run_fresh(folder / "part.json", folder / "params", feeds)
