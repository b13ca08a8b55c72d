"""How ONNX's values lie in our channels-last tensors.

Reshaping, transposing, slicing, joining and shuffling channels only change a view. Data moves when a layer needs it to.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import formulas, size_rules, sizes
from converters.graph.formulas import Size
from converters.kernels.layers.layer import Layer, Read, Slide, Tensor
from converters.kernels.layers.pixels import Arrange, Transpose

L = TypeVar("L", bound=Layer)
Sides = tuple[Size, Size]
_CHANNELS_LAST, _IN_PLANES = re.compile("n?p*c*"), re.compile("n?c*p*")


@dataclass(frozen=True)
class View:
    """`roles` has a letter for each axis: n for images, p for pixels (in order), c for channels, and 1 for a size of 1.

    `channels` has the value's rank, and numbers the channels of all tensors in one run.
    """

    roles: str
    shape: tuple[Size, ...]
    channels: np.ndarray

    def fits(self, roles: str) -> bool:
        return len(roles) == len(self.roles) and all(own in (role, "1") for own, role in zip(self.roles, roles))

    def sizes_of(self, role: str) -> list[Size]:
        return [size for size, own in zip(self.shape, self.roles) if own == role]

    def transposed(self, order: Sequence[int]) -> View:
        pixels = [axis for axis in order if self.roles[axis] == "p"]
        if pixels != sorted(pixels):
            raise Decline("it reorders pixels")
        roles, shape = "".join(self.roles[axis] for axis in order), tuple(self.shape[axis] for axis in order)
        return View(roles, shape, self.channels.transpose(order))

    def reshaped(self, shape: Sequence[Size]) -> View:
        """Each run of axes with one role must become a run of the new ones."""
        kept = [(role, size) for role, size in zip(self.roles, self.shape) if role != "1"]
        runs = [
            (role, formulas.product(size for _, size in run)) for role, run in itertools.groupby(kept, lambda x: x[0])
        ]
        roles, so_far = "", formulas.product([])
        for size in shape:
            if size != 1 and not runs:
                raise Decline("it mixes images, pixels and channels")
            roles, so_far = roles + ("1" if size == 1 else runs[0][0]), so_far * size
            if runs and so_far == runs[0][1]:
                runs, so_far = runs[1:], 1
        if runs or roles.count("n") > 1:
            raise Decline("it mixes images, pixels and channels")
        return View(roles, tuple(shape), self.channels.reshape(channel_shape(roles, shape)))

    def with_channels(self, channels: np.ndarray) -> View:
        """After some were picked or joined."""
        roles = ["c" if count > 1 else role.replace("c", "1") for role, count in zip(self.roles, channels.shape)]
        shape = [size if role in "np" else count for role, size, count in zip(roles, self.shape, channels.shape)]
        if not channels.size:
            raise Decline("it has no channels")
        return View("".join(roles), tuple(shape), channels)


def channel_shape(roles: str, shape: Sequence[Size]) -> list[int]:
    counts = [size if role == "c" else 1 for role, size in zip(roles, shape)]
    if not all(isinstance(count, int) and count > 0 for count in counts):
        raise Decline("its channels are not known")
    return counts  # type: ignore[return-value]


def with_ones(roles: str, shape: Sequence[Size]) -> str:
    return "".join("1" if size == 1 else role for role, size in zip(roles, shape, strict=True))


def natural_sides(pixels: Sequence[Size]) -> Sides:
    """A single run of pixels is a column, since threads share out rows."""
    return (formulas.product(pixels), 1) if len(pixels) < 2 else (formulas.product(pixels[:-1]), pixels[-1])


class Network:
    """The layers found so far, and the views of the values that they make."""

    def __init__(self, gpu_layers: Collection[type[Layer]] = ()) -> None:
        """For a GPU, the kinds of layer that it has kernels for."""
        self._gpu_layers, self.is_for_gpu = gpu_layers, bool(gpu_layers)
        self.analysis = sizes.Analysis()
        self.views: dict[ir.Value, View] = {}
        self.layers: list[Layer] = []
        self.position, self.label = 0, ""  # Of the node being read.
        self.origins: dict[ir.Value, tuple[int, str]] = {}
        self._tensors: list[Tensor] = []
        self._starts = [0]  # The number of each tensor's first channel.
        self._made: dict[object, View] = {}

    def shape(self, value: ir.Value) -> tuple[Size, ...]:
        if (shape := self.analysis.shape(value)) is None:
            raise Decline("its rank is not known")
        return tuple(shape)

    def add(self, layer: L) -> L:
        if self.is_for_gpu and type(layer) not in self._gpu_layers:
            raise Decline("a GPU has no kernel for it")
        layer.position, layer.label = self.position, self.label
        self.layers.append(layer)
        return layer

    def view_of(self, tensor: Tensor, roles: str, shape: Sequence[Size]) -> View:
        """All its channels, in order."""
        self._tensors.append(tensor)
        self._starts.append((start := self._starts[-1]) + tensor.channels)
        channels = np.arange(start, start + tensor.channels).reshape(channel_shape(roles, shape))
        return View(with_ones(roles, shape), tuple(shape), channels)

    def tensor_of(self, view: View) -> Tensor:
        """That of its first channel."""
        return self._locate(view.channels.flat[0])[0]

    def entered(self, value: ir.Value, roles: str) -> View:
        """Its view, with these roles. If it has none such, it comes from ONNX Runtime."""
        if (view := self.views.get(value)) is not None and view.fits(roles):
            return view
        if value.dtype != ir.DataType.FLOAT or len(shape := self.shape(value)) != len(roles):
            raise Decline("it is not of float32, or has another rank")
        if (key := (value, roles := with_ones(roles, shape))) not in self._made:
            self._made[key] = self._imported(value, roles, shape)
        return self._made[key]

    def reads(self, view: View, rows: Slide | None = Slide()) -> list[Read]:  # noqa: B008
        """Its channels in order, as runs that lie together."""
        numbers = view.channels.ravel()
        first, stop = (bisect.bisect(self._starts, int(number)) for number in (numbers.min(), numbers.max()))
        tensors = np.searchsorted(self._starts[first:stop], numbers, side="right")
        cuts = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(tensors) != 0)) + 1
        return [Read(*self._locate(run[0]), len(run), rows) for run in np.split(numbers, cuts)]

    def read(self, view: View, rows: Slide | None = Slide(), sides: Sides | None = None) -> Read:  # noqa: B008
        """As one run, with this height and width. If it does not lie so, it is copied."""
        view = self.with_sides(view, sides) if sides else view
        if len(self.reads(view)) > 1:
            view = self._copied(view, self.tensor_of(view).sizes[1:])
        return self.reads(view, rows)[0]

    def with_sides(self, view: View, sides: Sides) -> View:
        return view if self.tensor_of(view).sizes[1:] == sides else self._copied(view, sides)

    def exported(self, view: View) -> Tensor | None:
        """A tensor that lies as the ONNX value does, if one can."""
        order, read = view.roles.replace("1", ""), self.reads(view)[0]
        if _CHANNELS_LAST.fullmatch(order):
            is_whole = read.count == read.tensor.channels == view.channels.size
            is_free = read.tensor.layer is not None and read.tensor.value is None
            return read.tensor if is_whole and is_free else self._arranged(view, read.tensor.sizes[1:])
        if _IN_PLANES.fullmatch(order):
            read = self.read(view)
            return self.add(Transpose(Tensor(*read.tensor.sizes, read.count), [read], to_planes=True)).output
        return None

    def _imported(self, value: ir.Value, roles: str, shape: Sequence[Size]) -> View:
        order, node = roles.replace("1", ""), value.producer()
        if not _CHANNELS_LAST.fullmatch(order) and node is not None and node.op_type == "Transpose" and node.inputs[0]:
            permutation = size_rules.Operation(self.analysis, node).permutation()
            before = "".join(roles[permutation.index(axis)] for axis in range(len(roles)))
            pixels = [axis for axis in permutation if before[axis] == "p"]
            if _CHANNELS_LAST.fullmatch(before.replace("1", "")) and pixels == sorted(pixels):
                return self.entered(node.inputs[0], before).transposed(permutation)
        by_role = {role: [size for size, own in zip(shape, roles) if own == role] for role in "np"}
        count = int(np.prod(channel_shape(roles, shape)))
        tensor = Tensor(formulas.product(by_role["n"]), *natural_sides(by_role["p"]), count, value=value)
        if _CHANNELS_LAST.fullmatch(order):
            return self.view_of(tensor, roles, shape)
        if not _IN_PLANES.fullmatch(order):
            raise Decline("its channels are neither first nor last")
        layer = Transpose(Tensor(*tensor.sizes, count), [Read(tensor, 0, count)], to_planes=False)
        return self.view_of(self.add(layer).output, roles, shape)

    def _copied(self, view: View, sides: Sides) -> View:
        if (key := (view.channels.tobytes(), sides)) not in self._made:
            self._made[key] = self.view_of(self._arranged(view, sides), view.roles, view.shape)
        return replace(view, channels=self._made[key].channels.reshape(view.channels.shape))

    def _arranged(self, view: View, sides: Sides) -> Tensor:
        first, origins = self.tensor_of(view), [self._locate(number) for number in view.channels.flat]
        tensors = list(dict.fromkeys(tensor for tensor, _ in origins))
        reads = [Read(tensor, 0, tensor.channels, Slide() if first.sizes[1:] == sides else None) for tensor in tensors]
        places = [(tensors.index(tensor), channel) for tensor, channel in origins]
        return self.add(Arrange(Tensor(first.batch, *sides, len(places)), reads, places)).output

    def _locate(self, number: int) -> tuple[Tensor, int]:
        index = bisect.bisect(self._starts, number) - 1
        return self._tensors[index], int(number) - self._starts[index]
