"""Removes shape arithmetic and needless copies."""

from __future__ import annotations

import numpy as np

from converters.builder import Builder, Var
from converters.rewrites.engine import Node, maker, rule
from converters.rewrites.sizes import Sizes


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


RULES = [channel_shuffle_as_gather, merge_transposes, constant_reshape_target]
