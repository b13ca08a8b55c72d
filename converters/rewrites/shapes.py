"""Removes shape arithmetic and needless copies."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters.graph import graphs
from converters.graph.builder import Builder, Var
from converters.graph.kinds import ARITHMETIC
from converters.graph.matching import Node, is_float32, maker, rule, same, size_of
from converters.graph.sizes import items_of


@rule("Reshape")
def constant_reshape_target(g: Builder, node: Node) -> Var | None:
    """A size that the operand already has on the same axis can be written as 0."""
    x = node[0]
    target = items_of(node[1].value) if node.const(1) is None else None
    if target is None or (0 in target and node.attrs.get("allowzero")):
        return None
    kept = [
        axis < x.rank and not isinstance(size, int) and size == size_of(x, axis) for axis, size in enumerate(target)
    ]
    target = [0 if keep else size for keep, size in zip(kept, target)]
    return g.Reshape(x, target) if all(isinstance(size, int) for size in target) else None


@rule("Expand")
def drop_idle_expand(g: Builder, node: Node) -> Var | None:
    """Only if the target is no more than 1 or the size itself, since any other may fail."""
    x, target = node[0], items_of(node[1].value)
    if target is None or len(target) > x.rank:
        return None
    return x if all(size in (1, size_of(x, axis)) for axis, size in enumerate(target, -len(target))) else None


@rule("Transpose")
def merge_transposes(g: Builder, node: Node) -> Var | None:
    inner = maker(node[0], "Transpose")
    return inner[0].transpose(*(inner.attrs["perm"][axis] for axis in node.attrs["perm"])) if inner else None


@rule("Reshape")
def channel_shuffle_as_gather(g: Builder, node: Node) -> Var | None:
    """Splitting channels into groups, swapping the two axes and joining them again only picks channels."""
    swap = maker(node[0], "Transpose")
    split = swap and maker(swap[0], "Reshape")
    if not swap or not split or tuple(swap.attrs["perm"]) != (0, 2, 1, 3, 4) or {split[0].rank, node.out.rank} != {4}:
        return None
    x, (groups, members) = split[0], split.out.shape[1:3]
    if not groups or not members or not x.shape[1] == node.out.shape[1] == groups * members:
        return None
    # With two of the three other sizes kept, the third must be.
    for reshaped in (split.out, node.out):
        if sum(size_of(reshaped, axis) == size_of(x, axis) for axis in (0, -2, -1)) < 2:
            return None
    return g.Gather(x, np.arange(groups * members).reshape(groups, members).T.ravel(), axis=1)


@rule(*ARITHMETIC)
def widen_scalar(g: Builder, node: Node) -> Var | None:
    """Beside a 0-D operand ONNX Runtime pays a call for each row, which is each element if the last size is 1."""
    if not is_float32(node.out) or node.out.rank < 2 or node.out.shape[-1] != 1:
        return None
    operands = [x if x.const is None or x.rank else x.reshape([1] * node.out.rank) for x in (node[0], node[1])]
    return None if all(map(same, operands, node.inputs)) else node.on(*operands)


def share_sizes(graph: ir.Graph) -> int:
    """Works out each size, and each list of sizes, once. Returns the repeats dropped."""

    def visit(graph: ir.Graph, known: dict[object, ir.Value]) -> int:
        count = 0
        for raw in graph:
            count += sum(visit(inner, dict(known)) for inner in graphs.subgraphs(raw))
            value = raw.outputs[0]
            if value.shape is None or value.is_graph_output() or not (held := items_of(value)):
                continue
            if (first := known.setdefault((value.dtype, len(value.shape), *held), value)) is not value:
                value.replace_all_uses_with(first)
                count += 1
        return count

    count = visit(graph, {})
    graphs.prune(graph)
    return count


RULES = [drop_idle_expand, channel_shuffle_as_gather, merge_transposes, constant_reshape_target]
