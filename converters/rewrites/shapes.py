"""Removes shape arithmetic and needless copies."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters import graphs, nodes
from converters.builder import Builder, Var
from converters.rewrites.engine import Node, is_float32, maker, rule, same
from converters.rewrites.sizes import ARRANGING, BROADCASTING, Sizes


@rule("Reshape")
def constant_reshape_target(g: Builder, node: Node) -> Var | None:
    """A size that the operand already has on the same axis can be written as 0."""
    sizes, x = Sizes(), node[0]
    target = sizes.held_in(node[1]) if node.const(1) is None else None
    if target is None or (0 in target and node.attrs.get("allowzero")):
        return None
    kept = [
        axis < x.rank and not isinstance(size, int) and size == sizes.of(x, axis) for axis, size in enumerate(target)
    ]
    target = [0 if keep else size for keep, size in zip(kept, target)]
    return g.Reshape(x, target) if all(isinstance(size, int) for size in target) else None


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
    x, (groups, members), sizes = split[0], split.out.shape[1:3], Sizes()
    if not groups or not members or not x.shape[1] == node.out.shape[1] == groups * members:
        return None
    # With two of the three other sizes kept, the third must be.
    for reshaped in (split.out, node.out):
        if sum(sizes.of(reshaped, axis) == sizes.of(x, axis) for axis in (0, -2, -1)) < 2:
            return None
    return g.Gather(x, np.arange(groups * members).reshape(groups, members).T.ravel(), axis=1)


@rule(*BROADCASTING)
def widen_scalar(g: Builder, node: Node) -> Var | None:
    """Beside a 0-D operand ONNX Runtime pays a call for each row, which is each element if the last size is 1."""
    if not is_float32(node.out) or node.out.rank < 2 or node.out.shape[-1] != 1:
        return None
    operands = [x if x.const is None or x.rank else x.reshape([1] * node.out.rank) for x in (node[0], node[1])]
    return None if all(map(same, operands, node.inputs)) else node.on(*operands)


def share_sizes(graph: ir.Graph) -> int:
    """Works out each size, and each list of sizes, once. Returns the repeats dropped."""
    sizes, g = Sizes(), Builder()

    def visit(graph: ir.Graph, known: dict[object, ir.Value]) -> int:
        count = 0
        for raw in graph:
            count += sum(visit(inner, dict(known)) for inner in graphs.subgraphs(raw))
            value = raw.outputs[0]
            if raw.op_type not in ARRANGING or value.shape is None or not (held := sizes.held_in(Var(g, value))):
                continue
            if any(isinstance(item, ir.Value) for item in held):  # Not a size: a cast on the way may have cut it short.
                continue
            if (first := known.setdefault((value.dtype, len(value.shape), *held), value)) is not value:
                value.replace_all_uses_with(first)
                count += 1
        return count

    count = visit(graph, {})
    for scratch in g.nodes:
        nodes.detach(scratch)
    graphs.prune(graph)
    return count


RULES = [channel_shuffle_as_gather, merge_transposes, constant_reshape_target]
