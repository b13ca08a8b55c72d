"""Winograd's minimal filtering for wide 3x3 convolutions, built from blocked kernels.

Four outputs of a 3-tap filter g over six inputs d are A ((G g) * (B d)): six products instead of twelve. Along the
height that halves the multiplications, and along both axes it leaves a quarter. B is six depthwise convolutions, the
products are a convolution with a group for each, and A is a matrix product. Those passes over memory cost the same at
any width, so only wide layers gain.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked.geometry import likely_pixels
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import recorded_extent, typed
from converters.rewrites.engine import Node, try_rule

_TILE = 4
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # And infinity. These round less than the usual 1 and 2.
_PRODUCTS = len(_POINTS) + 1
_MAX_EXTRA_BYTES = 128 * 2**20  # Of weights, in a model: the transformed kernels are two or four times as large.
_MIN_SIDE = 8
_MAX_DILATION = 4


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A, _G, _B = _evaluation(_TILE).T, _evaluation(3), np.linalg.inv(_evaluation(_PRODUCTS)).T


@dataclass(frozen=True)
class _Form:
    axes: int
    min_width: int  # Of inputs * outputs / (inputs + outputs), which weighs the work saved against the passes.
    min_pixels: int  # With fewer, reading the larger kernels takes longer than using them.


_FORMS = (_Form(axes=2, min_width=80, min_pixels=640), _Form(axes=1, min_width=32, min_pixels=190))


def use_winograd(graph: ir.Graph) -> int:
    """The largest maps go first, since they save the most for each byte of weights."""
    convs = [Node(Builder(), raw) for raw in graph if (raw.domain, raw.op_type) == (NCHWC, "Conv")]
    sized = [(conv, likely_pixels(recorded_extent(conv[0]))) for conv in convs if _is_plain_3x3(conv)]
    count, room = 0, _MAX_EXTRA_BYTES
    for conv, pixels in sorted(sized, key=lambda item: -item[1]):
        kernel = conv[1].known("the kernel")
        width = kernel.shape[0] * kernel.shape[1] / sum(kernel.shape[:2])
        for form in _FORMS if _dilation(conv) == 1 else _FORMS[1:]:
            extra = kernel.nbytes * 2**form.axes
            is_worthwhile = width >= form.min_width and pixels >= form.min_pixels and extra <= room
            if is_worthwhile and try_rule(functools.partial(_on_large_maps, form=form), conv.raw):
                count, room = count + 1, room - extra
                break
    return count


def _is_plain_3x3(conv: Node) -> bool:
    kernel, attrs = conv.const(1), conv.attrs
    if kernel is None or kernel.shape[2:] != (3, 3) or attrs.get("group", 1) != 1 or kernel.shape[1] % block_size():
        return False
    keeps_size = {*attrs.get("dilations", [1]), *attrs.get("pads", [0])} == {_dilation(conv)}
    is_plain = set(attrs.get("strides", [1])) == {1} and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    return keeps_size and is_plain and _dilation(conv) <= _MAX_DILATION and bool(np.isfinite(kernel).all())


def _dilation(conv: Node) -> int:
    return conv.attrs.get("dilations", [1])[0]


def _on_large_maps(g: Builder, conv: Node, form: _Form) -> Var | None:
    x, outputs = conv[0], conv[1].shape[0]
    height, width = x.size(2), x.size(3)
    is_large = (height * width >= form.min_pixels) & (g.Min(height, width) >= _MIN_SIDE * _dilation(conv))
    if _dilation(conv) > 1:
        is_large = is_large & g.Equal(height % _dilation(conv), 0)
    if is_large.const is not None and not is_large.const:
        return None
    (result,) = g.cond(
        is_large, lambda: [typed(_convolved(g, conv, form.axes), outputs)], lambda: [typed(conv.on(), outputs)]
    )
    return result


def _convolved(g: Builder, conv: Node, axes: int) -> Var:
    x, size, dilation = conv[0], block_size(), _dilation(conv)
    packed = conv[1].known("the kernel")
    outputs, inputs = packed.shape[:2]
    kernel = np.einsum("py,oiyxab->poixab", _G, packed.reshape(outputs // size, inputs // size, 3, 3, size, size))

    def products(x: Var, kernel: np.ndarray, taps: int) -> Var:
        weights = kernel.astype(np.float32).reshape(_PRODUCTS * outputs, inputs, 1, taps)
        window = {"dilations": [1, dilation], "pads": [0, taps // 2 * dilation] * 2}
        result = g.Conv(x, weights, group=_PRODUCTS, domain=NCHWC, **window)
        return typed(result, _PRODUCTS * outputs)

    def regrouped(x: Var, height: Var, width: Var) -> Var:
        return x if dilation == 1 else g.Reshape(x, g.ints(0, 0, height, width))

    # With `dilation` rows side by side, a column's taps are neighbours again.
    height, width = x.size(2) / dilation, x.size(3) * dilation
    rows = g.Concat(*_transformed(g, regrouped(x, height, width), inputs, axis=0), axis=1)
    rows = regrouped(rows, _tiles(height) * dilation, x.size(3))
    if axes == 1:
        stacked, inverse = products(rows, kernel, 3), _A
    else:
        columns = zip(_transformed(g, rows, _PRODUCTS * inputs, axis=1), np.einsum("qx,poixab->qpoiab", _G, kernel))
        stacked, inverse = g.Concat(*(products(*pair, 1) for pair in columns), axis=1), np.kron(_A, _A)
    result = regrouped(_untiled(g, stacked, inverse, outputs, height, width), x.size(2), x.size(3))
    # The bias, the addend and the activation, in one pass.
    finishing = {name: value for name, value in conv.attrs.items() if name.startswith("activation")}
    ones = np.ones((outputs, 1, 1, 1), np.float32)
    return g.Conv(result, ones, *conv.inputs[2:], group=outputs, domain=NCHWC, **finishing)


def _transformed(g: Builder, x: Var, channels: int, axis: int) -> list[Var]:
    """B d for every tile along one axis, as a tensor for each row of B. Its zero taps are left out."""

    def pair(along: int, across: int) -> list[int]:
        return [across, along] if axis else [along, across]

    results = []
    for row in _B:
        taps = np.flatnonzero(np.abs(row) > 1e-9)
        kernel = np.broadcast_to(row[taps, None], (channels // block_size(), len(taps), block_size()))
        before = 1 - int(taps[0])  # A tile starts one pixel before its first output.
        result = g.Conv(
            x,
            kernel.astype(np.float32).reshape(channels, 1, *pair(len(taps), 1)),
            group=channels,
            strides=pair(_TILE, 1),
            dilations=pair(int(taps[1] - taps[0]), 1),
            pads=pair(before, 0) + pair(int(taps[-1] - taps[0]) - before, 0),
            domain=NCHWC,
        )
        results.append(typed(result, channels))
    return results


def _untiled(g: Builder, products: Var, inverse: np.ndarray, channels: int, height: Var, width: Var) -> Var:
    """Applies A, puts each result in its pixel, and drops those of tiles that overhang."""
    size, blocks, is_2d = block_size(), channels // block_size(), len(inverse) > _TILE
    across = _tiles(width) if is_2d else g.const(1)
    tiles = _tiles(height) * across
    cell = size if is_2d else width * size
    cells = g.const(inverse, np.float32) @ g.Reshape(products, g.ints(0, inverse.shape[1], tiles * blocks * cell))
    y = g.arange(height)
    sources = y % _TILE * (tiles * blocks) + y / _TILE * across + np.arange(blocks)[:, None] * tiles
    if is_2d:
        x = g.arange(width)
        sources = sources.unsqueeze(2) + (x % _TILE * (tiles * (blocks * _TILE)) + x / _TILE)
    placed = g.Gather(g.Reshape(cells, g.ints(0, tiles * (blocks * len(inverse)), cell)), sources, axis=1)
    return g.Reshape(placed, g.ints(0, channels, height, width))


def _tiles(side: Var) -> Var:
    return (side + (_TILE - 1)) / _TILE
