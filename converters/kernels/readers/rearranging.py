"""Operators that only change a view."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from converters.errors import Decline
from converters.graph import kinds, size_rules, sizes
from converters.graph.size_rules import Operation
from converters.kernels.readers.registry import inside, operand, reads
from converters.kernels.views import Network, View, natural_sides


@reads(*kinds.RESHAPING)
def reshape(network: Network, node: Operation) -> View:
    if sizes.checked_by(node.raw) is not None:
        raise Decline("it is a check")
    return inside(network, node).reshaped(network.shape(node.raw.outputs[0]))


@reads("Transpose")
def transpose(network: Network, node: Operation) -> View:
    return inside(network, node).transposed(node.permutation())


def _along_channels(view: View, axis: int) -> int:
    if view.roles[axis] not in "c1":
        raise Decline("it does not work along channels")
    return axis


@reads("Slice")
def slice_channels(network: Network, node: Operation) -> View:
    view = inside(network, node)
    cuts, axes = [slice(None)] * len(view.roles), size_rules.sliced_axes(node)
    steps = node.numbers(4) if 4 in node.given else [1] * len(axes)
    for axis, start, stop, step in zip(axes, node.numbers(1), node.numbers(2), steps):
        if step < 0:
            raise Decline("it goes backwards")
        cuts[_along_channels(view, axis)] = slice(start, stop, step)
    return view.with_channels(view.channels[tuple(cuts)])


@reads("Split")
def split_channels(network: Network, node: Operation) -> list[View]:
    view = inside(network, node)
    axis = _along_channels(view, node.axes(default=0)[0])
    counts = [network.shape(value)[axis] for value in node.raw.outputs]
    if not all(isinstance(count, int) for count in counts) or sum(counts) != view.shape[axis]:
        raise Decline("its parts are not known")
    return [view.with_channels(part) for part in np.split(view.channels, np.cumsum(counts)[:-1], axis)]  # type: ignore[arg-type]


@reads("Gather")
def gather_channels(network: Network, node: Operation) -> View:
    view = inside(network, node)
    axis = _along_channels(view, node.axes(default=0)[0])
    if len(node.shape(1)) > 1:
        raise Decline("its index is not a list")
    picked = view.with_channels(view.channels.take(node.numbers(1), axis))
    return picked.reshaped(network.shape(node.raw.outputs[0]))


@reads("Concat")
def concat_channels(network: Network, node: Operation) -> View:
    values, (axis,) = [operand(node, index) for index in node.given], node.axes()
    known = [network.views[value] for value in values if value in network.views]
    if not known:
        raise Decline("its operands are outside")
    model = max(known, key=lambda view: len(view.roles.replace("1", "")))
    if model.roles[_along_channels(model, axis)] == "1" and "c" in model.roles:
        raise Decline("it stacks tensors, which are better left as they are")
    roles = model.roles[:axis] + "c" + model.roles[axis + 1 :]
    views = [network.entered(value, roles) for value in values]
    if len({network.tensor_of(view).sizes[1:] for view in views}) > 1:
        views = [network.with_sides(view, natural_sides(view.sizes_of("p"))) for view in views]
    joined = np.concatenate([view.channels for view in views], axis)
    return replace(model, shape=network.shape(node.raw.outputs[0])).with_channels(joined)
