"""Proves that two feature maps have the same size, when the sizes themselves are known only at run time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from converters.builder import Var
from converters.errors import Decline
from converters.rewrites.engine import Node


@dataclass(frozen=True)
class Unknown:
    """(root + offset) // divisor. Any chain of windows over one root comes to this form."""

    root: Hashable
    offset: int = 0
    divisor: int = 1


_LIKELY_SIDE, _LIKELY_LINE = 512, 48

Size = int | Unknown
Extent = tuple[Size, Size, Size]  # Batch, height and width.


def extent_of(x: Var, fallback: Sequence[Size] | None = None) -> Extent:
    """What the graph knows for certain, else `fallback`, else sizes equal to no other tensor's."""
    if x.value.shape is None:
        raise Decline("the rank of an operand is not known until run time")
    sizes: list[Size] = []
    for position, axis in enumerate((0, 2, 3)):
        size = x.value.shape[axis]
        if isinstance(size, int):
            sizes.append(size)
        else:
            sizes.append(fallback[position] if fallback else Unknown(size.value or (x.value, axis)))
    return sizes[0], sizes[1], sizes[2]


def after_window(extent: Extent, node: Node, kernel: Sequence[int]) -> Extent:
    attrs = node.attrs
    pads, auto_pad = attrs.get("pads", [0] * 4), attrs.get("auto_pad", "NOTSET")
    sizes: list[Size] = [extent[0]]
    for axis, size in enumerate(extent[1:]):
        stride, dilation = attrs.get("strides", [1, 1])[axis], attrs.get("dilations", [1, 1])[axis]
        lost = 1 if auto_pad.startswith("SAME") else dilation * (kernel[axis] - 1) + 1 - pads[axis] - pads[axis + 2]
        if isinstance(size, int) or attrs.get("ceil_mode"):
            sizes.append(Unknown((node.raw, axis)))
        else:
            sizes.append(Unknown(size.root, size.offset + (stride - lost) * size.divisor, size.divisor * stride))
    return extent_of(node.out, sizes)


def scaled(size: Size, factor: int) -> Size:
    return size * factor if isinstance(size, int) else Unknown((size, factor))


def likely_pixels(extent: Extent) -> float:
    """A guess, for choosing between forms that are all right."""

    def side(size: Size, of_image: int) -> float:
        if isinstance(size, int):
            return size
        match size.root:
            case (Unknown() as source, int() as factor):
                return side(source, of_image) * factor / size.divisor
        return of_image / size.divisor

    _, height, width = extent
    # Only a reader of text lines shrinks the height faster than the width.
    is_line = isinstance(height, Unknown) and isinstance(width, Unknown) and height.divisor > width.divisor
    return side(height, _LIKELY_LINE if is_line else _LIKELY_SIDE) * side(width, _LIKELY_SIDE)
