"""Kernels in which a team of threads combines a pixel's channels, or an image's pixels."""

from __future__ import annotations

import functools
from collections.abc import Callable

from converters.kernels.functions import exp_of_negative
from converters.kernels.gpu.blocks import (
    LANES,
    SHARED,
    VECTOR_BYTES,
    Block,
    Kernel,
    Launch,
    Place,
    lane_of,
    load_channels,
    load_from,
    store_to,
    with_lanes_past,
)
from converters.kernels.language import (
    Int,
    Value,
    as_floats,
    at_most,
    ceiling,
    fold_lanes,
    loop,
    on_floats,
    when,
)
from converters.kernels.layers.reductions import (
    KINDS,
    ChannelReduction,
    LayerNorm,
    PixelReduction,
    Softmax,
    combined,
)

_VECTORS_FOR_A_THREAD = 4
_WIDEST_TEAM = 64
_VECTORS_SIDE_BY_SIDE = 8  # One line of the cache.


def of_team(block: Block, kind: str, own: Value, first: Int, members: int, step: int = 1) -> Value:
    """Combines the vectors of `members` threads, `step` apart. Each thread of the block must take part."""
    store_to(SHARED, block.shared + block.thread * VECTOR_BYTES, own)
    block.barrier()
    start, load = block.shared + first * VECTOR_BYTES, functools.partial(load_from, SHARED)
    total = combined(kind, start, members, step * VECTOR_BYTES, LANES, load)
    block.barrier()
    return total


class PerPixelKernel(Kernel[ChannelReduction | LayerNorm | Softmax]):
    shared_bytes = Kernel.THREADS * VECTOR_BYTES

    @property
    def _team(self) -> int:
        vectors = ceiling(self.layer.sources[0].count, LANES)
        return min(_WIDEST_TEAM, 1 << (vectors // _VECTORS_FOR_A_THREAD).bit_length())

    def launch(self, output: Place, processors: Int) -> Launch:
        return Launch(ceiling(output.pixels * self._team, self.THREADS))

    def write(self, block: Block) -> None:
        layer, (read,) = self.layer, self.layer.sources
        pixel = (block.index * self.THREADS + block.thread) // self._team
        own = functools.partial(load_channels, read, block[read].at(at_most(pixel, block.output.pixels - 1)))
        over_channels = functools.partial(self._over_channels, block)
        if isinstance(layer, ChannelReduction):
            total = over_channels(layer.kind, own)
            result: Callable[[Int], Value] = lambda _: total  # noqa: E731
        elif isinstance(layer, LayerNorm):
            mean = over_channels("mean", own)
            variance = over_channels("mean", lambda channel: (x := own(channel) - mean) * x)
            factor = 1.0 / on_floats("sqrt", variance + layer.epsilon)
            result = lambda channel: (own(channel) - mean) * factor  # noqa: E731
        else:
            top = over_channels("max", own)
            factor = 1.0 / over_channels("sum", lambda channel: exp_of_negative(own(channel) - top))
            result = lambda channel: exp_of_negative(own(channel) - top) * factor  # noqa: E731
        with when(pixel < block.output.pixels):
            for channel in loop(block.thread % self._team * LANES, layer.output.channels, self._team * LANES):
                block.finish(result(channel), pixel, channel)

    def _over_channels(self, block: Block, kind: str, item: Callable[[Int], Value]) -> Value:
        """In every lane."""
        (combine, initial), channels, member = KINDS[kind], self.layer.sources[0].count, block.thread % self._team

        def counted_once(channel: Int) -> Value:
            return with_lanes_past(item(channel), channel, channels, initial)

        count = ceiling(ceiling(channels, LANES) - member, self._team)
        own = combined(kind, member * LANES, count, self._team * LANES, LANES, counted_once)
        total = fold_lanes(of_team(block, kind, own, block.thread - member, self._team), combine)
        return lane_of(total / float(channels) if kind == "mean" else total, 0)


class PixelReductionKernel(Kernel[PixelReduction]):
    """A block makes a few vectors of one result."""

    shared_bytes = Kernel.THREADS * VECTOR_BYTES

    def launch(self, output: Place, processors: Int) -> Launch:
        return Launch(output.pixels * ceiling(self.vectors, _VECTORS_SIDE_BY_SIDE))

    def write(self, block: Block) -> None:
        (read,), kind, side = self.layer.sources, self.layer.kind, _VECTORS_SIDE_BY_SIDE
        source, panels, team = block[read], ceiling(self.vectors, side), self.THREADS // side
        count = source.width if read.rows else source.width * source.height
        result, column, member = block.index // panels, block.thread % side, block.thread // side
        vector = block.index % panels * side + column
        load = functools.partial(load_channels, read, channel=at_most(vector, self.vectors - 1) * LANES)
        share = (count + (team - 1) - member) // team
        own = combined(kind, source.at(result * count + member), share, team * source.pitch, LANES, load)
        total = of_team(block, kind, own, column, team, side)
        with when((member == 0) & (vector < self.vectors)):
            block.finish(total / as_floats(count, LANES) if kind == "mean" else total, result, vector * LANES)
