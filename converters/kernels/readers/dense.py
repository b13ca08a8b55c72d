"""Chooses the cheapest layers for a dense product. It is linear, which gives it a few exact short cuts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from converters.kernels.epilogue import RESULT, Term
from converters.kernels.layers.dense import Dense
from converters.kernels.layers.layer import Check, Read, Slide, Tensor, equal_sizes, likely
from converters.kernels.layers.pixels import Blend, Elementwise
from converters.kernels.layers.rounding import Grid
from converters.kernels.layers.winograd import Winograd
from converters.kernels.views import Network, Sides, View

_MAX_SOURCES = 6  # Runs of channels that a layer reads where they lie. More are first copied together.
_WINOGRAD_MIN_DEPTH = 24
_WINOGRAD_MIN_PIXELS = 150  # With fewer, reading its larger weights takes longer than it saves,
_WINOGRAD_FEW_WEIGHTS = 128 * 128  # unless they are few.
_RESIZING_COST = 40  # Of one element, as products that take as long.


@dataclass(frozen=True)
class Geometry:
    sides: Sides
    result_sides: Sides
    rows: Slide
    columns: Slide
    is_turned: bool = False  # Its one axis of pixels lies as a column.

    @property
    def is_pointwise(self) -> bool:
        return self.rows == self.columns == Slide() and self.sides == self.result_sides


def convolved(
    network: Network, view: View, kernel: np.ndarray, bias: np.ndarray, geometry: Geometry, grid: Grid | None = None
) -> Tensor:
    """`kernel` is [height, width, inputs, outputs]."""
    sources, kernel = _sources(network, network.with_sides(view, geometry.sides), kernel, geometry.rows)
    output = Tensor(sources[0].tensor.batch, *geometry.result_sides, len(bias))
    if not grid and not network.is_for_gpu and _suits_winograd(geometry, kernel, output):
        return network.add(Winograd(output, sources, kernel, bias, geometry.columns.before)).output
    return network.add(Dense(output, sources, kernel, bias, geometry.columns, grid)).output


def multiplied(network: Network, view: View, matrix: np.ndarray, bias: np.ndarray, is_sole_reader: bool) -> Tensor:
    """Each pixel times a matrix. Where the pixels were enlarged, that happens before, on fewer of them."""
    sources, kernel = _sources(network, view, matrix[None, None], Slide())
    parts = dict(zip(sources, np.split(kernel[0, 0], np.cumsum([read.count for read in sources])[:-1])))
    enlarged = [read for read in parts if _gains_before_resizing(read, len(bias))] if len(parts) == len(sources) else []
    if not enlarged:
        return _pointwise(network, sources, kernel[0, 0], bias, is_sole_reader)
    total = None
    if others := [read for read in sources if read not in enlarged]:
        total = _pointwise(network, others, np.concatenate([parts[read] for read in others]), bias, False)
    for read in enlarged:
        resizing = read.tensor.layer
        assert isinstance(resizing, Blend)
        small, *positions = resizing.sources
        own = Read(small.tensor, small.first + read.first, read.count)
        early = _pointwise(network, [own], parts[read], bias if total is None else np.zeros_like(bias), False)
        layer = Blend(Tensor(*read.tensor.sizes, len(bias)), [Read(early, 0, len(bias), None), *positions])
        layer.inherited_checks = [Check(*item[:3], network.label, item[3]) for item in equal_sizes(sources)]
        result = network.add(layer).output
        total = result if total is None else _sum(network, total, result)
    assert total is not None
    return total


def _sum(network: Network, one: Tensor, other: Tensor) -> Tensor:
    operands = tuple(Term(leaf=Read(tensor, 0, tensor.channels)) for tensor in (one, other))
    return network.add(Elementwise(Tensor(*one.sizes, one.channels), [], epilogue=Term("Add", operands))).output


def _gains_before_resizing(read: Read, outputs: int) -> bool:
    if not isinstance(resizing := read.tensor.layer, Blend):
        return False
    small, large = (likely(tensor.height * tensor.width) for tensor in (resizing.sources[0].tensor, read.tensor))
    return small * read.count * outputs + large * outputs * _RESIZING_COST < large * read.count * (
        outputs + _RESIZING_COST
    )


def pointwise_maker(read: Read) -> Dense | None:
    layer = read.tensor.layer
    is_plain = isinstance(layer, Dense) and layer.is_pointwise and layer.epilogue is RESULT
    return layer if is_plain and read.count == read.tensor.channels else None  # type: ignore[return-value]


def _pointwise(
    network: Network, sources: list[Read], matrix: np.ndarray, bias: np.ndarray, is_sole_reader: bool
) -> Tensor:
    """Two in a row are one, if that is less work."""
    if len(sources) == 1 and (first := pointwise_maker(sources[0])) and not first.grid:
        inner = first.kernel[0, 0]
        if len(inner) * len(bias) < matrix.size + inner.size * is_sole_reader:
            exact = matrix.astype(np.float64)
            sources, matrix, bias = first.sources, inner @ exact, first.bias @ exact + bias
    return network.add(
        Dense(Tensor(*sources[0].tensor.sizes, len(bias)), sources, matrix[None, None], bias, Slide())
    ).output


def _sources(network: Network, view: View, kernel: np.ndarray, rows: Slide) -> tuple[list[Read], np.ndarray]:
    """The weights can take the channels in any order, so they are read in the order in which they lie."""
    order = np.argsort(view.channels.ravel(), kind="stable")
    if (np.diff(order) != 1).any():
        view, kernel = (
            replace(view, channels=view.channels.ravel()[order].reshape(view.channels.shape)),
            kernel[:, :, order],
        )
    sources = network.reads(view, rows)
    return sources if len(sources) <= _MAX_SOURCES else [network.read(view, rows)], kernel


def _suits_winograd(geometry: Geometry, kernel: np.ndarray, output: Tensor) -> bool:
    if any((slide.size, slide.stride, slide.dilation) != (3, 1, 1) for slide in (geometry.rows, geometry.columns)):
        return False
    if kernel.shape[2] < _WINOGRAD_MIN_DEPTH or not np.isfinite(kernel).all():
        return False
    return kernel[0, 0].size <= _WINOGRAD_FEW_WEIGHTS or likely(output.height * output.width) >= _WINOGRAD_MIN_PIXELS
