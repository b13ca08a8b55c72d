"""Checks ids on the CPU, where they come from. On a GPU that takes a dozen launches, and a wait for the verdict.

ONNX Runtime keeps a node on the CPU if it reads a size, and otherwise only inputs, small constants and such nodes.
"""

from __future__ import annotations

import numpy as np

from converters.graph import sizes
from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, maker, rule


@rule("Less", "GreaterOrEqual")
def check_ids_on_the_host(g: Builder, node: Node) -> Var | None:
    """The comparison reads the input itself, plus its size times 0."""
    ids = node[0]
    if not g.label.startswith("embedding") or ids.dtype != np.int64:
        return None
    while (step := maker(ids, "Reshape", "Cast", shared=True)) and _keeps_ids(step):
        ids = step[0]
    if not ids.value.is_graph_input():
        return None
    return node.on(g.Add(ids, g.Mul(g.Size(ids), 0).astype(ids.dtype)).astype(np.int64))


def _keeps_ids(step: Node) -> bool:
    return step[0].dtype == np.int32 if step.op_type == "Cast" else sizes.checked_by(step.raw) is not None
