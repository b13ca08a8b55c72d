"""Convolutions, pools and linear layers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph.formulas import Size
from converters.graph.size_rules import Operation
from converters.kernels.layers.layer import MAX_WEIGHT_BYTES, Slide, Tensor
from converters.kernels.layers.windows import AveragePool, Depthwise, MaxPool
from converters.kernels.readers.dense import Geometry, convolved, multiplied
from converters.kernels.readers.levels import grid_of
from converters.kernels.readers.registry import inside, operand, reads
from converters.kernels.views import Network, View

_MIN_CHANNELS = 4  # For a layer to start a region.
_NARROW_GROUPS = (1, 2, 4, 8)
_MAX_GROUPS = 64
_MAX_WINDOW = 32


def _geometry(network: Network, node: Operation, window: tuple[int, ...]) -> Geometry:
    sides, result = network.shape(operand(node))[2:], network.shape(node.raw.outputs[0])[2:]
    if len(sides) > 2 or max(window) > _MAX_WINDOW * (1 if "Pool" in node.op_type else 16):
        raise Decline("it has three axes of pixels, or a very long window")
    slides = []
    for axis, size in enumerate(window):
        stride, dilation = (node.attrs.get(name, [1] * len(window))[axis] for name in ("strides", "dilations"))
        slide = Slide(size, stride, node.attrs.get("pads", [0, 0])[axis], dilation if size > 1 else 1)
        slides.append(replace(slide, before=_same_padding(node, slide, sides[axis], result[axis])))
    if len(sides) == 1 or (sides[0] == result[0] == 1 and slides[0] == Slide(stride=slides[0].stride)):
        return Geometry((sides[-1], 1), (result[-1], 1), slides[-1], Slide(), True)
    return Geometry((sides[0], sides[1]), (result[0], result[1]), slides[0], slides[1])


def _same_padding(node: Operation, slide: Slide, side: Size, result: Size) -> int:
    mode = node.attrs.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return slide.before
    total = (result - 1) * slide.stride + slide.reach - side
    if not isinstance(total, int) or total < 0:
        raise Decline("its padding depends on the size")
    return total // 2 if mode == "SAME_UPPER" else total - total // 2


def _without_idle_rows(kernel: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, Geometry]:
    """On a map of few rows, such as a line of text, some of the window's rows meet nothing but padding."""
    rows, height, results = geometry.rows, geometry.sides[0], geometry.result_sides[0]
    if not isinstance(height, int) or not isinstance(results, int) or not np.isfinite(kernel).all():
        return kernel, geometry
    tops = np.arange(rows.size) * rows.dilation - rows.before
    used = np.flatnonzero((tops < height) & (tops + (results - 1) * rows.stride >= 0))
    if not used.size or tops[used[0]] > 0:
        return kernel, geometry
    return kernel[used], replace(geometry, rows=replace(rows, size=len(used), before=-int(tops[used[0]])))


def _constant(node: Operation, index: int) -> np.ndarray:
    tensor = operand(node, index).const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or not tensor.size:
        raise Decline("its weights are not constant float32")
    if tensor.nbytes > MAX_WEIGHT_BYTES:
        raise Decline("its weights are too large for a region")
    return tensor.numpy()


def _is_sole_reader(node: Operation) -> bool:
    raw = operand(node).producer()
    return raw is not None and raw.op_type in ("Conv", "MatMul", "Gemm") and len(operand(node).uses()) == 1


@reads("Conv")
def convolution(network: Network, node: Operation) -> View:
    kernel, groups, shape = _constant(node, 1), node.attrs.get("group", 1), network.shape(node.raw.outputs[0])
    bias = _constant(node, 2) if 2 in node.given else np.zeros(len(kernel), np.float32)
    geometry, roles = _geometry(network, node, kernel.shape[2:]), "ncpp"[: kernel.ndim]
    if len(kernel) < _MIN_CHANNELS and not network.is_for_gpu:
        inside(network, node)
    view = network.entered(operand(node), roles)
    if view.channels.size != groups * kernel.shape[1]:
        raise Decline("its weights do not fit")
    # As [height, width, inputs, outputs].
    kernel = (kernel.reshape(*kernel.shape[:2], -1, 1) if geometry.is_turned else kernel).transpose(2, 3, 1, 0)
    kernel, geometry = _without_idle_rows(kernel, geometry)
    if groups > 1 and kernel.shape[2] in _NARROW_GROUPS:
        if kernel.shape[2] == 1:  # Several outputs of one channel each read a copy of it.
            view = view.with_channels(view.channels.repeat(len(bias) // groups, axis=1))
        if view.channels.size == len(bias) and kernel.shape[1] <= _MAX_WINDOW:
            read, output = (
                network.read(view, geometry.rows, geometry.sides),
                Tensor(shape[0], *geometry.result_sides, len(bias)),
            )
            return network.view_of(
                network.add(Depthwise(output, [read], geometry.columns, kernel, bias)).output, roles, shape
            )
    if groups > _MAX_GROUPS or view.channels.size != groups * kernel.shape[2]:
        raise Decline("it has many groups")
    results = []
    for channels, weights, offsets in zip(
        np.split(view.channels, groups, 1), np.split(kernel, groups, 3), np.split(bias, groups)
    ):
        part = view.with_channels(channels)
        if not (grid := grid_of(operand(node), weights)) and geometry.is_pointwise:
            output = multiplied(network, part, weights[0, 0], offsets, groups == 1 and _is_sole_reader(node))
        else:
            output = convolved(network, part, weights, offsets, geometry, grid)
        results.append(network.view_of(output, roles, (shape[0], len(offsets), *shape[2:])))
    return results[0].with_channels(np.concatenate([result.channels for result in results], 1))


@reads("MatMul", "Gemm")
def linear(network: Network, node: Operation) -> View:
    matrix, shape = _constant(node, 1), network.shape(node.raw.outputs[0])
    if (
        matrix.ndim != 2
        or node.attrs.get("transA")
        or (node.attrs.get("alpha", 1), node.attrs.get("beta", 1)) != (1, 1)
    ):
        raise Decline("it is not a plain linear layer")
    matrix = matrix.T if node.attrs.get("transB") else matrix
    bias = _constant(node, 2) if 2 in node.given else np.zeros(1, np.float32)
    if matrix.shape[1] < _MIN_CHANNELS:
        inside(network, node)
    if network.is_for_gpu and len(shape) == 2:  # cuBLAS needs no plan, and such models have little to fuse.
        inside(network, node)
    view = network.views.get(operand(node))
    if view is None or "c" in view.roles[:-1] or view.roles[-1] not in "c1":
        view = network.entered(operand(node), ("n" * (len(shape) > 2)).ljust(len(shape) - 1, "p") + "c")
    if view.channels.size != len(matrix) or bias.size not in (1, bias.shape[-1] if bias.ndim else 1):
        raise Decline("its weights do not fit")
    bias, sides = np.broadcast_to(bias.ravel(), matrix.shape[1]), network.tensor_of(view).sizes[1:]
    if grid := grid_of(operand(node), matrix):
        output = convolved(network, view, matrix[None, None], bias, Geometry(sides, sides, Slide(), Slide()), grid)
    else:
        output = multiplied(network, view, matrix, bias, _is_sole_reader(node))
    return network.view_of(output, view.roles[:-1] + "c", shape)


@reads("MaxPool", "AveragePool")
def pool(network: Network, node: Operation) -> View:
    view, shape = inside(network, node), network.shape(node.raw.outputs[0])
    geometry, roles = _geometry(network, node, tuple(node.attrs["kernel_shape"])), "ncpp"[: len(shape)]
    if node.raw.outputs[1:] or node.attrs.get("ceil_mode") or set(node.attrs.get("dilations", [1])) != {1}:
        raise Decline("it is not a plain pool")
    if not view.fits(roles):
        raise Decline("it does not pool pixels")
    output, sources = (
        Tensor(shape[0], *geometry.result_sides, view.channels.size),
        [network.read(view, geometry.rows, geometry.sides)],
    )
    if node.op_type == "MaxPool":
        return network.view_of(network.add(MaxPool(output, sources, geometry.columns)).output, roles, shape)
    layer = AveragePool(output, sources, geometry.columns, bool(node.attrs.get("count_include_pad")))
    return network.view_of(network.add(layer).output, roles, shape)
