"""What convolution, pooling and interpolation share: layouts, padding rules and sliding windows.

Sizes are 0-D int64 Vars, so one formula serves both static shapes, where it folds to constants, and dynamic ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import Int


def is_channels_last(layout: str) -> bool:
    return layout.upper() in ("NHWC", "NDHWC", "NWC", "NLC")


def channels_first(x: Var, layout: str) -> Var:
    return x.moveaxis(-1, 1) if is_channels_last(layout) else x


def in_layout(x: Var, layout: str) -> Var:
    """Undoes `channels_first`."""
    return x.moveaxis(1, -1) if is_channels_last(layout) else x


def along(values: Var, axis: int, rank: int) -> Var:
    """A vector shaped to broadcast along one axis of a tensor."""
    return values.reshape(-1, [1] * (rank - 1 - axis % rank))


def spatial_sizes(x: Var, layout: str = "NCHW") -> list[Var]:
    first = 1 if is_channels_last(layout) else 2
    return [x.size(first + axis) for axis in range(x.rank - 2)]


def static(size: Int) -> int | None:
    if isinstance(size, Var):
        return None if size.const is None else int(size.const.item())
    return size


def all_static(sizes: Sequence[Int]) -> list[int] | None:
    known = [size for size in map(static, sizes) if size is not None]
    return known if len(known) == len(sizes) else None


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    size: Var
    kernel: Var
    stride: int
    before: Int = 0
    after: Int = 0
    dilation: int = 1

    @property
    def span(self) -> Var:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Var:
        """Division truncates, so a window a little larger than the input still fits once."""
        return (self.size + self.before + self.after - self.span) / self.stride + 1

    @property
    def least_size(self) -> Var:
        """The smallest input that holds one whole window."""
        return self.span - self.before - self.after

    @property
    def transposed_size(self) -> Var:
        """Of a transposed convolution's result, before any output padding."""
        return (self.size - 1) * self.stride + self.span - self.before - self.after


def slides_over(
    sizes: Sequence[Var],
    kernel: Sequence[Var],
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str = "EXPLICIT",
    dilations: Sequence[int] = (1, 1, 1),
) -> list[Slide]:
    """Paddle's padding rules. `paddings` has one entry or a (before, after) pair for each spatial axis."""
    slides = []
    for axis, (size, width, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations)):
        if algorithm == "SAME":  # Paddle drops the dilation here.
            slides.append(Slide(size, width, stride, *_same_padding(size.g, size, width, stride)))
            continue
        pair = paddings[2 * axis : 2 * axis + 2] if len(paddings) == 2 * len(kernel) else [paddings[axis]] * 2
        before, after = (0, 0) if algorithm == "VALID" else pair
        slides.append(Slide(size, width, stride, before, after, dilation))
    return slides


def _same_padding(g: Builder, size: Var, kernel: Var, stride: int) -> tuple[Var, Var]:
    depends_on_size = stride != 1 and static(kernel) != 1
    total = g.Max((size - 1) / stride * stride + kernel - size, 0) if depends_on_size else kernel - 1
    return total / 2, total - total / 2


def onnx_padding(slides: Sequence[Slide], is_same: bool) -> dict[str, Any] | None:
    """The padding as attributes of a Conv or pooling node, if it can be."""
    pads = all_static([slide.before for slide in slides] + [slide.after for slide in slides])
    if pads is not None:
        return {"pads": pads} if min(pads) >= 0 else None
    # With a stride beyond the kernel, ONNX Runtime crops where Paddle pads nothing.
    if is_same and all((static(slide.kernel) or 0) >= slide.stride for slide in slides):
        return {"auto_pad": "SAME_UPPER"}
    return None


def zero_padded(g: Builder, x: Var, slides: Sequence[Slide]) -> Var:
    pads = g.ints(0, 0, [slide.before for slide in slides], 0, 0, [slide.after for slide in slides])
    if pads.const is not None and not pads.const.any():
        return x
    return g.Pad(x, pads).hint([*x.shape[:2], *[None] * len(slides)])


def patches(g: Builder, x: Var, slides: Sequence[Slide]) -> Var:
    """Every window of [N, C, *sizes], as [N, C, *kernel, *counts]."""
    x = zero_padded(g, x, slides)
    for axis, slide in reversed(list(enumerate(slides, 2))):
        taps = g.arange(slide.kernel) * slide.dilation
        x = g.Gather(x, taps[:, None] + g.arange(slide.count) * slide.stride, axis=axis)
    return x.transpose(0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2))
