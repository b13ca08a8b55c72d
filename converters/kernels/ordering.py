"""Orders layers so that what must wait between them is small."""

from __future__ import annotations

import collections

from converters.kernels.layers.layer import Layer, Tensor, likely


def _size(tensor: Tensor) -> int:
    return likely(tensor.height * tensor.width) * tensor.channels


def ordered(layers: list[Layer]) -> list[Layer]:
    """A layer that shrinks a tensor goes as early as it can, and one that enlarges a tensor as late."""
    places: dict[Layer, tuple[int, ...]] = {layer: (index,) for index, layer in enumerate(layers)}
    readers = collections.defaultdict(list)
    for index, layer in enumerate(layers):
        sources = [read.tensor.layer for read in layer.reads if read.tensor.layer]
        for source in sources:
            readers[source].append(layer)
        if sources and _size(layer.output) < max(_size(source.output) for source in sources):
            places[layer] = (*max(places[source] for source in sources), index)
    order = sorted(layers, key=places.__getitem__)
    places = {layer: (index, 0) for index, layer in enumerate(order)}
    for index, layer in reversed(list(enumerate(order))):
        if readers[layer] and _size(layer.output) > sum(
            _size(tensor) for tensor in {read.tensor for read in layer.reads}
        ):
            *first, _ = min(places[reader] for reader in readers[layer])
            places[layer] = (*first, index - len(order), 0)
    return sorted(layers, key=places.__getitem__)
