"""Runs 1x1 convolutions of large maps row by row.

ONNX Runtime's kernel for them walks a dozen whole channel blocks in step, several times over, and beyond the cache
mostly waits for memory. Its general kernel finishes each row first. A second tap, which always falls in the padding and
so is skipped, selects that one.
"""

from __future__ import annotations

import numpy as np

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked.geometry import likely_pixels
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import recorded_extent, typed
from converters.rewrites.engine import Node

_MIN_PIXELS = 6000
_MIN_ROW = 48
_MIN_ELEMENTS = 800_000  # Of the input and the result together.
_MIN_LIKELY_PIXELS = 4096  # Smaller maps seldom grow large, and choosing has a cost too.
_FAR = 2**20


def pointwise_by_rows(g: Builder, conv: Node) -> Var | None:
    if conv.op_type != f"{NCHWC}.Conv":
        return None
    x, kernel, attrs = conv[0], conv.const(1), conv.attrs
    if kernel is None or kernel.shape[2:] != (1, 1) or kernel.shape[1] % block_size() or "extent" not in x.value.meta:
        return None
    is_plain = attrs.get("group", 1) == 1 and set(attrs.get("strides", [1])) == {1} and not any(attrs.get("pads", ()))
    if not is_plain or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    _, height, width = extent = recorded_extent(x)
    pixels = _MIN_ELEMENTS // sum(kernel.shape[:2])
    if 1 in (height, width) or likely_pixels(extent) < max(pixels, _MIN_LIKELY_PIXELS):
        return None
    is_large = (x.size(2) * x.size(3) >= max(pixels, _MIN_PIXELS)) & (x.size(3) >= _MIN_ROW)
    if is_large.const is not None and not is_large.const:
        return None

    def by_rows() -> list[Var]:
        taps = np.pad(kernel.reshape(-1, 1, block_size() ** 2), [(0, 0), (0, 1), (0, 0)])
        result = conv.on(x, taps.reshape(*kernel.shape[:2], 2, 1), dilations=[_FAR, 1], pads=[0, 0, _FAR, 0])
        return [typed(result, len(kernel))]

    return g.cond(is_large, by_rows, lambda: [typed(conv.on(), len(kernel))])[0]
