"""Maps of one channel, as in spatial attention and layer norms: making them, and spreading them over other channels."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked import convolution
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import Blocked, EveryLane, dense, is_channel_axis
from converters.rewrites.engine import Node

_FEW_BLOCKS = 2  # More are first added up lane by lane, which takes a sixteenth of the multiplications.


def reduce_channels(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    """The sum, mean or maximum over the channels."""
    if not is_channel_axis(node.const(1)):
        return None
    count, size, blocks = len(x.positions), block_size(), x.width // block_size()
    if node.op_type == "ReduceMax":
        return None if x.has_filler else _maximum(g, x)
    weights = np.full(count, 1 / count if node.op_type == "ReduceMean" else 1)
    if blocks > _FEW_BLOCKS:
        kernel = x.spread(weights).reshape(size, 1, blocks, 1)  # Already in the packed order.
        lanes = g.Conv(_block_by_block(g, x), kernel, group=size, domain=NCHWC)
        lanes.value.type = x.value.type
        x, weights = dense(g.Reshape(lanes, g.ints(0, size, x.var(g).sizes(2))), size, x.extent), np.ones(size)
    return _weighted_sum(g, x, weights)


def square_root(g: Builder, node: Node, x: Blocked) -> Blocked | None:
    """Other filler may be negative."""
    return x.holding(node.on(x.var(g)), origin=x.origin) if isinstance(x.origin, EveryLane) else None


def in_every_lane(g: Builder, plane: Blocked) -> Var:
    """As a view by blocks that broadcasts over any channels."""
    return (plane if isinstance(plane.origin, EveryLane) else _weighted_sum(g, plane, np.ones(1))).by_blocks(g)


def _weighted_sum(g: Builder, x: Blocked, weights: np.ndarray) -> Blocked:
    kernel = np.tile(weights, (block_size(), 1))[:, :, None, None]
    result = convolution.full(g, x, kernel, np.zeros(len(kernel)), x.extent)
    return replace(result, positions=np.arange(1), origin=EveryLane())


def _maximum(g: Builder, x: Blocked) -> Blocked:
    lanes = g.MaxPool(_block_by_block(g, x), kernel_shape=[x.width // block_size(), 1], domain=NCHWC)
    lanes.value.type = x.value.type
    plane = g.ReduceMax(g.Reshape(lanes, g.ints(0, 1, x.var(g).sizes(2), block_size())), [4], keepdims=0)
    return convolution.from_plain(g, plane, np.ones((1, 1, 1, 1)), np.zeros(1), x.extent)


def _block_by_block(g: Builder, x: Blocked) -> Var:
    """As a blocked image of one block, with a row for each of the blocks of `x`."""
    sides = x.var(g).sizes(2)
    # Beside a 0, ONNX Runtime would turn the product into -1, which fails on an empty batch.
    return x.var(g).reshape(x.var(g).sizes(0, 1), block_size(), x.width // block_size(), sides[:1] * sides[1:])
