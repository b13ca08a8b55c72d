"""Lays out the tensors between a region's layers. One takes the place of another that no later layer reads."""

from __future__ import annotations

import functools
from collections.abc import Callable

from converters.graph.formulas import Size
from converters.kernels.language import FLOAT_BYTES, Int, Variable, at_least, at_most, repeat, round_up
from converters.kernels.layers.layer import Tensor, likely
from converters.kernels.regions import Region

_ALIGNMENT = 256
_LARGEST_STEP = 128 * 2**20


def scratch_layout(region: Region, size_of: Callable[[Size], Int]) -> tuple[dict[Tensor, Int], Int]:
    """Each one's offset, and the bytes to ask for."""
    offsets: dict[Tensor, Int] = {}
    end = 0
    for sharing in _sharing(region):
        offsets |= dict.fromkeys(sharing, end)
        floats = (size_of(count) for count in dict.fromkeys(map(_floats, sharing)))
        end += round_up(functools.reduce(at_least, floats) * FLOAT_BYTES, _ALIGNMENT)
    # The arena cannot join its blocks, so each request that is larger than all before adds to what it holds.
    rounded = Variable(_ALIGNMENT)
    with repeat() as only_while:
        only_while(rounded.value < end)
        rounded.value += at_most(rounded.value, _LARGEST_STEP)
    return offsets, rounded.value


def _floats(tensor: Tensor) -> Size:
    return tensor.batch * tensor.height * tensor.width * tensor.channels


def _sharing(region: Region) -> list[list[Tensor]]:
    last_read = {read.tensor: index for index, layer in enumerate(region.layers) for read in layer.reads}
    places: list[list[Tensor]] = []
    for index, tensor in enumerate(layer.output for layer in region.layers):
        if tensor.value is not None:
            continue
        free = [place for place in places if last_read.get(place[-1], -1) < index]
        if not free:
            places.append([tensor])
            continue
        wanted = likely(_floats(tensor))
        min(free, key=lambda place: abs(max(likely(_floats(other)) for other in place) - wanted)).append(tensor)
    return places
