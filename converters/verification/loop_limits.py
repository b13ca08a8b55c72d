"""A made-up input can keep a loop from ever ending. Trips are counted, so that no verdict depends on a clock."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from converters.converted import Buffer
from converters.runtime import CHECK_MARK

MOST_TRIPS = 5000
ENDLESS = "it does not end"


def with_limited_loops(graph: Buffer) -> Buffer:
    """The serialised graph, changed to fail in a loop that waits for a condition and has made MOST_TRIPS."""
    if b"Loop" not in (serialised := bytes(graph)):
        return serialised
    model = onnx.load_from_string(serialised)
    for number, body in enumerate(list(_loop_bodies(model.graph))):
        if not _keeps_its_condition(body):
            _limit(body, f"@limit.{number}")
    return model.SerializeToString()


def _loop_bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    for node in graph.node:
        for inner in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            yield from itertools.chain([inner] if node.op_type == "Loop" else [], _loop_bodies(inner))


def _keeps_its_condition(body: onnx.GraphProto) -> bool:
    copied = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    name = body.output[0].name
    while name in copied:
        name = copied[name]
    return name == body.input[1].name


def _limit(body: onnx.GraphProto, name: str) -> None:
    """The condition is joined with an item of a list of one, whose index rises to 1 on the trip that is too many."""
    most, true, index, item = (f"{name}.{part}" for part in ("most", "true", "index", "item"))
    body.node.extend([
        helper.make_node("Constant", [], [most], value=numpy_helper.from_array(np.array(MOST_TRIPS, np.int64))),
        helper.make_node("Constant", [], [true], value=numpy_helper.from_array(np.array([True]))),
        helper.make_node("Div", [body.input[0].name, most], [index]),
        helper.make_node("Gather", [true, index], [item], name=f"a loop/{CHECK_MARK}{ENDLESS}~0"),
        helper.make_node("And", [body.output[0].name, item], [name]),
    ])  # fmt: skip
    body.output[0].name = name
    body.output[0].type.tensor_type.ClearField("shape")
