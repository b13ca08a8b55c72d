"""Paddle runs each 1-D convolution as a 2-D one, a pixel high. These keep what lies between them that way too."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.kinds import AFFINE, ARITHMETIC, UNARY
from converters.graph.matching import Node, maker, rule

_HEIGHT = 2


def _is_height(axes: np.ndarray | None) -> bool:
    return axes is not None and (np.ravel(axes) % 4).tolist() == [_HEIGHT]


def _image_of(x: Var) -> Var | None:
    """[N, C, 1, T], if `x` is that without its height."""
    squeeze = maker(x, "Squeeze", shared=True)
    return squeeze[0] if squeeze and squeeze[0].rank == 4 and _is_height(squeeze.const(1)) else None


@rule(*UNARY, *AFFINE, "Concat")
def squeeze_later(g: Builder, node: Node) -> Var | None:
    is_variadic = node.op_type in (*ARITHMETIC, "Concat")
    operands = [x for x in node.inputs[: None if is_variadic else 1] if x is not None]
    images = {x.value: _image_of(x) for x in operands if x.const is None}
    if not images or None in images.values() or node.out.rank != 3 or len(node.raw.outputs) > 1:
        return None
    if node.op_type == "Concat" and node.attrs["axis"] % 3 != 1:
        return None

    def lifted(x: Var) -> Var | None:
        return images[x.value] if x.const is None else x.unsqueeze(-2) if x.rank > 1 else x

    attrs = {"axis": 1} if node.op_type == "Concat" else {}
    return node.on(*map(lifted, operands), **attrs).squeeze(_HEIGHT)


@rule("Unsqueeze", "Size", "ReduceMean")
def read_before_squeeze(g: Builder, node: Node) -> Var | None:
    if (image := _image_of(node[0])) is None:
        return None
    if node.op_type == "Size":
        return node.on(image)
    axes = node.const(1)
    if node.op_type == "Unsqueeze":
        return image if _is_height(axes) else None
    if axes is None or (np.ravel(axes) % 3).tolist() != [2]:
        return None
    mean = node.on(image, [2, 3])
    return mean.squeeze(_HEIGHT) if mean.rank == 4 else mean


@rule("Squeeze")
def pad_without_depth(g: Builder, node: Node) -> Var | None:
    """Paddle likewise pads an image or a signal as a volume."""
    pad = maker(node[0], "Pad")
    lift = pad and maker(pad[0], "Unsqueeze")
    if not pad or not lift or (amounts := pad.const(1)) is None or pad.optional(3) is not None:
        return None
    added, dropped = lift.const(1), node.const(1)
    if added is None or dropped is None or {*added % pad.out.rank} != {*dropped % pad.out.rank}:
        return None
    amounts = amounts.reshape(2, -1)
    return None if amounts[:, added].any() else pad.on(lift[0], np.delete(amounts, added, axis=1).ravel())


RULES = [squeeze_later, read_before_squeeze, pad_without_depth]
