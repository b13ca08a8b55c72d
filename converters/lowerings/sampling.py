"""Reading feature maps at computed positions."""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering
from converters.lowerings.releases import paddle_before


@lowering("grid_sample")
def grid_sample(g: Builder, x: Var, grid: Var, *, mode: str, padding_mode: str, align_corners: bool) -> Var:
    if mode == "nearest" and paddle_before(3, 2):
        raise Decline("Paddle 3.1 picks other nearest pixels than ONNX at ties and borders; use Paddle 3.2 or later")
    if mode == "nearest" and padding_mode == "reflection":
        # ONNX Runtime rounds before it reflects, which sends a tie to the other pixel.
        folded = g.Mod(g.Abs(grid + 1), 4, fmod=1)
        grid, padding_mode = g.Min(folded, 4 - folded) - 1, "border"
    mode = "linear" if mode == "bilinear" else mode
    return g.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=int(align_corners))


@lowering("affine_grid")
def affine_grid(g: Builder, theta: Var, output_shape: Var | list[Var], *, align_corners: bool) -> Var:
    if theta.shape[1] is None:
        raise Decline("the number of spatial axes is not known until run time")
    rank, shape = theta.shape[1], g.ints(output_shape)
    terms = []
    for axis in reversed(range(rank)):  # Theta's columns run the other way: x, y, z.
        steps = _centres(g, shape[2 + axis], theta.dtype, align_corners).unsqueeze(*range(1, rank - axis + 1))
        terms.append(steps * theta[:, :, rank - 1 - axis].unsqueeze(*range(1, rank + 1)))
    # Summed in Paddle's order, since sampling a large image magnifies the last digit.
    return sum(terms[1:], terms[0]) + theta[:, :, rank].unsqueeze(*range(1, rank + 1))


def _centres(g: Builder, size: Var, dtype: np.dtype, align_corners: bool) -> Var:
    """The positions of an axis's pixels, from -1 to 1."""
    steps, count = g.arange(size).astype(dtype), size.astype(dtype)
    return steps * (2 / (count - 1)) - 1 if align_corners else steps * (2 / count) - (count - 1) / count


@lowering("deformable_conv")
def deformable_conv(
    g: Builder,
    x: Var,
    offset: Var,
    weight: Var,
    mask: Var | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    deformable_groups: int,
    groups: int,
) -> Var:
    return g.DeformConv(
        x,
        weight,
        offset,
        None,
        mask,
        strides=strides,
        pads=paddings[:2] * 2,
        dilations=dilations,
        group=groups,
        offset_group=deformable_groups,
    )


@lowering("temporal_shift")
def temporal_shift(g: Builder, x: Var, *, seg_num: int, shift_ratio: float, data_format: str) -> Var:
    """The first channels come from the previous frame, as many again from the next, and the rest stay."""
    axis = 2 if data_format == "NCHW" else 4
    clips = x.reshape(x.size(0) / seg_num, seg_num, x.sizes(1))
    channels = clips.size(axis).astype(np.float32)
    first, second = ((channels * k * shift_ratio).astype(np.int64) for k in (1, 2))

    def part(frames: slice, start: Var | None, stop: Var | None) -> Var:
        return clips[(slice(None), frames, *[slice(None)] * (axis - 2), slice(start, stop))]

    previous = g.Pad(part(slice(None, -1), None, first), [1, 0], None, [1])
    following = g.Pad(part(slice(1, None), first, second), [0, 1], None, [1])
    return g.Concat(previous, following, part(slice(None), second, None), axis=axis).reshape(x.sizes())
