"""Which function reads each operator."""

from __future__ import annotations

import collections
from collections.abc import Callable

import onnx_ir as ir

from converters.errors import Decline
from converters.graph.size_rules import Operation
from converters.kernels.views import Network, View

Reader = Callable[[Network, Operation], View | list[View]]
READERS: dict[str, list[Reader]] = collections.defaultdict(list)


def reads(*op_types: str) -> Callable[[Reader], Reader]:
    """Registers a function that gives the views of a node's results, or raises Decline to leave it to ONNX Runtime."""

    def register(function: Reader) -> Reader:
        for op_type in op_types:
            READERS[op_type].append(function)
        return function

    return register


def operand(node: Operation, index: int = 0) -> ir.Value:
    if (value := node.raw.inputs[index]) is None:
        raise Decline("it lacks an operand")
    return value


def inside(network: Network, node: Operation, index: int = 0) -> View:
    """For operators that go on with a region, but are not worth starting one."""
    if (view := network.views.get(operand(node, index))) is None:
        raise Decline("its operand is outside")
    return view
