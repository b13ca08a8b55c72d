"""Joins elementwise layers to each other, and to the layers before them."""

from __future__ import annotations

import collections

from converters.kernels.layers.layer import Layer, Read, Slide, Tensor
from converters.kernels.layers.pixels import Elementwise

_MAX_INSTRUCTIONS = 200
_MAX_READS = 6


def fuse(layers: list[Layer]) -> list[Layer]:
    """A joined layer takes the place of the later one, where all that it reads is ready."""
    readers: dict[Tensor, set[Layer]] = collections.defaultdict(set)
    for layer in layers:
        for read in layer.reads:
            readers[read.tensor].add(layer)
    kept: dict[Layer, None] = {}
    for layer in layers:
        while isinstance(layer, Elementwise) and (earlier := _joinable(layer, readers)):
            for member in (earlier, layer):
                for read in member.reads:
                    readers[read.tensor].discard(member)
            del kept[earlier]
            layer = _joined(earlier, layer)
            for read in layer.reads:
                readers[read.tensor].add(layer)
        kept[layer] = None
    return list(kept)


def _joinable(layer: Layer, readers: dict[Tensor, set[Layer]]) -> Layer | None:
    """Other elementwise layers first, since nothing more can join before one that computes. Of those, the latest."""
    sources = [read.tensor.layer for read in layer.reads if read.tensor.layer and readers[read.tensor] == {layer}]
    return max((earlier for earlier in sources if _can_join(earlier, layer)), key=_preference, default=None)


def _preference(layer: Layer) -> tuple[bool, int]:
    return isinstance(layer, Elementwise), layer.position


def _can_join(earlier: Layer, layer: Layer) -> bool:
    between, result = earlier.output, layer.output
    plain = Read(between, 0, between.channels)
    if between.value is not None or between.channels != result.channels:
        return False
    if any(read.tensor is between and read != plain for read in layer.reads):
        return False
    if earlier.epilogue.instructions + layer.epilogue.instructions > _MAX_INSTRUCTIONS:
        return False
    if len(earlier.epilogue.leaves(Read)) + len(layer.reads) > _MAX_READS:
        return False
    if isinstance(earlier, Elementwise):  # Unless it would then be worked out again for each pixel.
        return all((own == 1) == (size == 1) for own, size in zip(between.sizes, result.sizes))
    is_plain = all(read.rows == Slide() and read.count == result.channels for read in layer.reads)
    return earlier.TAKES_EPILOGUE and is_plain and all(read.tensor.sizes == result.sizes for read in layer.reads)


def _joined(earlier: Layer, layer: Layer) -> Layer:
    leaves = [term for term in layer.epilogue.leaves(Read) if term.leaf.tensor is earlier.output]
    earlier.inherited_checks = [*earlier.checks(), *layer.checks()]
    earlier.epilogue = layer.epilogue.replacing(dict.fromkeys(leaves, earlier.epilogue))
    earlier.stated_sizes = layer.stated_sizes
    earlier.output, layer.output.layer, earlier.position = layer.output, earlier, layer.position
    return earlier
