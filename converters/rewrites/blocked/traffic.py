"""Makes blocked convolutions move less memory, which is what they wait for on large maps."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked.geometry import likely_pixels
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import recorded_extent
from converters.rewrites.engine import Node, rule

_MIN_PIXELS = 6000
_MIN_ROW = 48
_MIN_ELEMENTS = 800_000  # Of the input and the result together.
_MAX_CHANNELS = 400  # Likewise. Wider layers do enough with each pixel to hide the wait.
_FAR = 2**20
_ADDEND = 3


@rule(f"{NCHWC}.Conv")
def pointwise_by_rows(g: Builder, conv: Node) -> Var | None:
    """The kernel for 1x1 convolutions walks a dozen whole channel blocks in step. The general one finishes each row.

    A second tap, which always falls in the padding and so is skipped, selects that one.
    """
    x, kernel, attrs = conv[0], conv.const(1), conv.attrs
    if kernel is None or kernel.shape[2:] != (1, 1) or kernel.shape[1] % block_size() or "extent" not in x.value.meta:
        return None
    is_plain = attrs.get("group", 1) == 1 and set(attrs.get("strides", [1])) == {1} and not any(attrs.get("pads", ()))
    pixels, channels = likely_pixels(recorded_extent(x)), sum(kernel.shape[:2])
    if not is_plain or attrs.get("auto_pad", "NOTSET") != "NOTSET" or channels > _MAX_CHANNELS:
        return None
    if pixels < _MIN_PIXELS or pixels * channels < _MIN_ELEMENTS or (x.shape[3] or _MIN_ROW) < _MIN_ROW:
        return None
    taps = np.pad(kernel.reshape(-1, 1, block_size() ** 2), [(0, 0), (0, 1), (0, 0)])
    return conv.on(x, taps.reshape(*kernel.shape[:2], 2, 1), dilations=[_FAR, 1], pads=[0, 0, _FAR, 0])


def add_in_place(graph: ir.Graph) -> int:
    """A convolution first copies its addend, on one thread, unless the two are declared with the same named sizes."""
    names, count = (f"addend.{index}" for index in itertools.count()), 0
    for raw in graph:
        addend = raw.inputs[_ADDEND] if (raw.domain, raw.op_type) == (NCHWC, "Conv") and raw.inputs[_ADDEND:] else None
        if addend is not None and addend.shape is not None:
            sizes = [size if isinstance(size, int) or size.value else next(names) for size in addend.shape]
            addend.shape, raw.outputs[0].shape = ir.Shape(sizes), ir.Shape(sizes)
            raw.outputs[0].type = addend.type
            count += 1
    return count
