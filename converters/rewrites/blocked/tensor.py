"""A feature map in ONNX Runtime's blocked layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked.geometry import Extent, extent_of, scaled
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.engine import maker

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_REORDER_ALIGNMENT = 4  # ReorderInput takes channels in fours.


@dataclass(frozen=True)
class Blocked:
    """`value` is typed [N, width, H, W], but its memory is [N, width / block, H, W, block].

    Channel c lies at `positions[c]`. Other positions hold finite filler, which meets only zero weights. Since weights
    can be arranged to match, channels may lie in any order: shuffling, splitting and joining them need move nothing.
    """

    value: ir.Value
    positions: np.ndarray
    width: int
    extent: Extent
    # How it was made, where that can save work.
    origin: Resized | Joined | Total | Pointwise | Gated | EveryLane | None = None

    @property
    def is_dense(self) -> bool:
        return np.array_equal(self.positions, np.arange(len(self.positions)))

    @property
    def is_point(self) -> bool:
        """One pixel, for which the blocked and plain layouts are the same."""
        return self.extent[1:] == (1, 1)

    @property
    def has_filler(self) -> bool:
        return len(self.positions) != self.width

    def var(self, g: Builder) -> Var:
        return Var(g, self.value)

    def lies_like(self, other: Blocked) -> bool:
        return self.width == other.width and np.array_equal(self.positions, other.positions)

    def holding(self, x: Var, origin: Any = None, **changes: Any) -> Blocked:
        result = replace(self, value=x.value, origin=origin, **changes)
        batch, height, width = (size if isinstance(size, int) else None for size in result.extent)
        x.value.type, x.value.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([batch, result.width, height, width])
        x.value.meta["extent"] = result.extent
        return result

    def spread(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """Per-channel values moved to their positions, with zeros for the filler."""
        shape = list(values.shape)
        shape[axis] = self.width
        result = np.zeros(shape, np.float32)
        result[(slice(None),) * axis + (self.positions,)] = values
        return result

    def by_blocks(self, g: Builder) -> Var:
        """A view in the true shape, where ordinary broadcasting is right."""
        return g.Reshape(self.var(g), [0, self.width // block_size(), 0, 0, block_size()])

    def from_blocks(self, x: Var, extent: Extent) -> Blocked:
        return self.holding(x.g.Reshape(x, [0, self.width, 0, 0]), extent=extent)

    def picked(self, g: Builder, channels: np.ndarray) -> Blocked:
        """Some channels, in a new order. Blocks that hold none of them are dropped."""
        size, positions = block_size(), self.positions[channels]
        blocks, renumbered = np.unique(positions // size, return_inverse=True)
        if len(blocks) * size == self.width:
            return replace(self, positions=positions, origin=None)
        kept = replace(self, positions=renumbered * size + positions % size, width=len(blocks) * size)
        return kept.from_blocks(g.Gather(self.by_blocks(g), blocks, axis=1), self.extent)

    def plain(self, g: Builder) -> Var:
        used = int(self.positions.max()) + 1
        if self.is_point:  # A node of its own, since several orders of channels may share one value.
            x, used = g.Reshape(self.var(g), [0, self.width, 1, 1]), self.width
        else:
            x = g.ReorderOutput(self.var(g), channels=used, domain=NCHWC)
            self.holding(x, width=used)
        return x if self.is_dense and used == len(self.positions) else g.Gather(x, self.positions, axis=1)

    def channels_last(self, g: Builder) -> Var | None:
        if not self.is_dense or round_up(len(self.positions)) != self.width:
            return None
        return g.ReorderOutput(self.var(g), channels=len(self.positions), channels_last=1, domain=NCHWC)


@dataclass(frozen=True)
class Resized:
    x: Blocked
    again: Callable[[Builder, Blocked], Blocked]  # Does the same to another map.
    repeats: int = 0  # If it only repeats each pixel, how often along each side.


class EveryLane:
    """The map has one channel, and its filler is copies of that."""


@dataclass(frozen=True)
class Joined:
    parts: Sequence[Blocked]


@dataclass(frozen=True)
class Total:
    parts: Sequence[Blocked]


@dataclass(frozen=True)
class Pointwise:
    x: Blocked
    kernel: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Gated:
    x: Blocked
    gate: Blocked


def join(g: Builder, parts: Sequence[Blocked]) -> Blocked:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.width for part in parts)])
    positions = np.concatenate([part.positions + start for part, start in zip(parts, starts)])
    joined = g.Concat(*(part.var(g) for part in parts), axis=1)
    return parts[0].holding(joined, positions=positions, width=int(starts[-1]), origin=Joined(parts))


def parts_of(x: Blocked, kernel: np.ndarray) -> list[tuple[Blocked, np.ndarray]]:
    """The maps that were joined to make `x`, each with its share of a kernel that reads `x`."""
    parts = x.origin.parts if isinstance(x.origin, Joined) else [x]
    return list(zip(parts, np.split(kernel, np.cumsum([len(part.positions) for part in parts])[:-1], axis=1)))


def upsample(
    g: Builder, x: Blocked, factors: Sequence[int], mode: str = "nearest", mapping: str = "asymmetric"
) -> Blocked:
    if set(factors) == {1}:
        return x
    result = g.Upsample(
        x.var(g), scales=[1, 1, *factors], mode=mode, coordinate_transformation_mode=mapping, domain=NCHWC
    )
    height, width = map(scaled, x.extent[1:], factors)
    again = functools.partial(upsample, factors=factors, mode=mode, mapping=mapping)
    origin = Resized(x, again, factors[0] if mode == "nearest" and factors[0] == factors[1] else 0)
    return x.holding(result, extent=(x.extent[0], height, width), origin=origin)


def interleave(g: Builder, cells: Sequence[Var], like: Var, channels: int) -> Var:
    """A larger map from views by blocks, each the size of `like`: one for each position in a square, row by row."""
    side = math.isqrt(len(cells))
    rows = [g.Concat(*cells[start : start + side], axis=4) for start in range(0, len(cells), side)]
    sizes = g.Shape(like) * [1, 0, side, side] + [0, round_up(channels), 0, 0]
    return g.Reshape(g.Concat(*rows, axis=3), sizes, allowzero=1)


def recorded_extent(x: Var) -> Extent:
    return x.value.meta.get("extent") or extent_of(x)


def is_channel_axis(axes: Any) -> bool:
    """For an operator's axis, or its constant list of axes."""
    return axes is not None and np.ravel(axes).tolist() in ([1], [-3])


def round_up(count: int, multiple: int = 0) -> int:
    multiple = multiple or block_size()
    return -(-count // multiple) * multiple


def dense(x: Var, channels: int, extent: Extent) -> Blocked:
    """Describes `x` as blocked, with its channels in order."""
    return Blocked(x.value, np.arange(channels), round_up(channels), extent).holding(x)


def typed(x: Var, channels: int | None) -> Var:
    """ONNX infers nothing for blocked operators."""
    x.value.type = ir.TensorType(ir.DataType.FLOAT)
    return x.hint([None, channels, None, None])


def to_blocked(g: Builder, x: Var, channels: int) -> Blocked:
    extent, axis = extent_of(x), 1
    if (swap := maker(x, "Transpose", shared=True)) and tuple(swap.attrs["perm"]) == CHANNELS_FIRST:
        x, axis = swap[0], 3
    if missing := round_up(channels, _REORDER_ALIGNMENT) - channels:
        x = g.Pad(x, [0, missing], None, [axis])
    return dense(g.ReorderInput(x, channels_last=int(axis == 3), domain=NCHWC), channels, extent)
