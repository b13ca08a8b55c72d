"""Old layers and tensor operators that take a few of today's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from paddle.base import core

from converters.paddle_model.legacy.respellings.registry import respelling
from converters.paddle_model.legacy.writing import LeaveAsSaved, Tensor, Writer


@respelling("flatten", "flatten2")
def flatten(w: Writer, X: Tensor, axis: int = 1) -> Tensor:
    return _merged(_merged(X, axis, X.rank), 0, axis)


def _merged(x: Tensor, start: int, stop: int) -> Tensor:
    """With the axes from `start` up to `stop` as one."""
    if stop - start < 2:
        return x.unsqueeze(start) if stop == start else x
    sizes = x.shape[start:stop]
    merged = x.apply("flatten_contiguous_range", start_axis=start, stop_axis=stop - 1)
    return merged.declared([*x.shape[:start], -1 if -1 in sizes else math.prod(sizes), *x.shape[stop:]])


@respelling("mul")
def mul(w: Writer, X: Tensor, Y: Tensor, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    """The translator's reshapes around it misdeclare its rank and cannot take two unknown sizes."""
    product = _merged(X, x_num_col_dims, X.rank) @ flatten(w, Y, y_num_col_dims)
    columns = Y.shape[y_num_col_dims:]
    return product.reshape(*[0] * x_num_col_dims, *columns) if len(columns) > 1 else product


@respelling("reshape", "reshape2")
def reshape(w: Writer, op: core.OpDesc, shape: list[int] | None = None, **saved: Any) -> Tensor:
    """Beside a tensor of sizes, 1.x took a list of made-up ones, and declared the result by that list."""
    is_misdeclared = shape and "Shape" in saved
    if op.type() == "reshape2" and not is_misdeclared:
        raise LeaveAsSaved
    result = w.op("reshape2", shape=shape or [], **saved)
    return result.declared([-1] * len(shape or [])) if is_misdeclared else result


@respelling("expand_as")
def expand_as(w: Writer, X: Tensor, target_tensor: Tensor) -> Tensor:
    """It tiles, so an axis need not have size 1."""
    return X.apply("tile", RepeatTimes=target_tensor.sizes() // X.sizes()).declared(target_tensor.shape)


@respelling("crop")
def crop(w: Writer, X: Tensor, Y: Tensor | None = None, Offsets: Tensor | None = None, **attrs: Any) -> Tensor:
    """Its first size, if unknown, is the batch."""
    shape = Y.shape if Y else attrs["shape"]
    sizes = Y.sizes() if Y else w.ints(X.size(0) if shape[0] < 0 else shape[0], *shape[1:])
    starts = Offsets or w.const(attrs.get("offsets") or [0] * X.rank, "int32")
    return X.apply("crop_tensor", Shape=sizes, Offsets=starts).declared(shape)


@respelling("pad2d")
def pad2d(
    w: Writer,
    X: Tensor,
    paddings: list[int],
    Paddings: Tensor | None = None,
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
) -> Tensor:
    top, bottom, left, right = paddings or [0] * 4
    depth = 2 if data_format == "NCHW" else 1
    padded = X.unsqueeze(depth).apply(
        "pad3d",
        Paddings=Paddings and w.ints(Paddings[2:], Paddings[:2], 0, 0),
        paddings=[left, right, top, bottom, 0, 0],
        mode="replicate" if mode == "edge" else mode,
        value=pad_value,
        data_format="NCDHW" if data_format == "NCHW" else "NDHWC",
    )
    shape = X.shape
    for axis, added in ((depth, top + bottom), (depth + 1, left + right)):
        shape[axis] = -1 if Paddings or shape[axis] < 0 else shape[axis] + added
    return padded.squeeze(depth).declared(shape)


@respelling("pad_constant_like")
def pad_constant_like(w: Writer, X: Tensor, Y: Tensor, pad_value: float = 0.0) -> Tensor:
    for axis in range(X.rank):
        sizes = [X.size(axis) - Y.size(axis) if other == axis else Y.size(other) for other in range(X.rank)]
        Y = w.concat([Y, w.full(sizes, pad_value, Y.dtype)], axis)
    return Y.declared(X.shape)


@respelling("nearest_interp", "bilinear_interp")
def interpolate_by_ratio(w: Writer, op: core.OpDesc, X: Tensor, scale: float = 0.0, **saved: Any) -> Tensor:
    """Today's Paddle runs these as their second version."""
    return _interpolated(op, X, scale=[scale] * 2 if scale > 0 else [], **saved)


@respelling("linear_interp", "bicubic_interp", "trilinear_interp")
def interpolate_to_size(
    w: Writer, op: core.OpDesc, X: Tensor, Scale: Tensor | None = None, scale: float = 0.0, **saved: Any
) -> Tensor:
    """A scale only sets the result's size. In the second version it also places the samples."""
    if (Scale or scale > 0) and "OutSize" not in saved and "SizeTensor" not in saved:
        sizes = X.sizes()[1:-1] if saved.get("data_layout") == "NHWC" else X.sizes()[2:]
        saved["OutSize"] = (sizes.astype("float32") * (Scale or scale)).astype("int32")
    return _interpolated(op, X, **saved)


def _interpolated(op: core.OpDesc, x: Tensor, **arguments: Any) -> Tensor:
    method = op.type().removesuffix("_interp")
    if "OutSize" in arguments:  # It overrides these, from which the result would be declared.
        arguments |= {"out_d": -1, "out_h": -1, "out_w": -1}
    return x.apply(f"{method}_interp_v2", **arguments | {"interp_method": method})


@respelling("space_to_depth")
def space_to_depth(w: Writer, X: Tensor, blocksize: int = 2) -> Tensor:
    """Darknet's reorg: it moves depth to space, and then reads the result with the opposite shape."""
    height, width, channels, area = X.size(2), X.size(3), X.shape[1], blocksize**2
    moved = X.reshape(0, blocksize, blocksize, channels // area, height, width).transpose(0, 3, 4, 1, 5, 2)
    return moved.reshape(0, channels * area, height // blocksize, width // blocksize)


@respelling("spp")
def pyramid_pool(w: Writer, X: Tensor, pyramid_height: int, pooling_type: str) -> Tensor:
    """Each level has twice the bins along each axis."""
    levels = []
    for bins in (2**level for level in range(pyramid_height)):
        columns = _binned(w, X, bins, pooling_type).transpose(0, 1, 3, 2)
        levels.append(flatten(w, _binned(w, columns, bins, pooling_type).transpose(0, 1, 3, 2)))
    return w.concat(levels, 1)


def _binned(w: Writer, x: Tensor, bins: int, how: str) -> Tensor:
    """Pools the last axis in equal windows, which overhang both ends alike. Their size is known only at run time."""
    size = x.size(3)
    window = (size + (bins - 1)) // bins
    bin_of_pixel = (w.arange(size) + (window * bins - size + 1) // 2) // window
    is_member = bin_of_pixel.equals(np.arange(bins)[:, None]).astype(x.dtype)
    if how == "max":
        limit = (is_member * 2 - 1) * np.finfo(x.dtype).max
        return x.unsqueeze(3).at_most(limit).reduce("max", 4).squeeze(4)
    return x @ (is_member / is_member.reduce("sum", 1)).transpose(1, 0)


@respelling("unpool")
def unpool(
    w: Writer, X: Tensor, Indices: Tensor, ksize: list[int], strides: list[int], paddings: list[int], output_size: Any
) -> Tensor:
    if output_size != [0, 0]:
        raise LeaveAsSaved
    height, width = ((X.size(2 + k) - 1) * strides[k] + (ksize[k] - 2 * paddings[k]) for k in (0, 1))
    planes = w.full([X.size(0), X.size(1), height * width], 0, X.dtype)
    places = Indices.declared(dtype="int32").reshape(0, 0, -1)
    filled = w.op("put_along_axis", Input=planes, Index=places, Value=X.reshape(0, 0, -1), Axis=2, Reduce="assign")
    return filled.reshape(0, 0, height, width)


@respelling("inplace_abn")
def activated_batch_norm(w: Writer, activation: str = "", alpha: float = 0.1, **saved: Any) -> dict[str, Tensor]:
    normalised = w.op("batch_norm", **saved)
    return {"Y": normalised if activation in ("", "identity") else normalised.apply(activation, alpha=alpha)}


@respelling("data_norm")
def data_norm(
    w: Writer,
    X: Tensor,
    BatchSize: Tensor,
    BatchSum: Tensor,
    BatchSquareSum: Tensor,
    slot_dim: int = -1,
    enable_scale_and_shift: bool = False,
) -> dict[str, Tensor]:
    if slot_dim > 0 or enable_scale_and_shift or X.rank != 2:
        raise LeaveAsSaved
    return {"Y": (X - BatchSum / BatchSize) * (BatchSize / BatchSquareSum).apply("sqrt")}


@respelling("add_position_encoding")
def add_position_encoding(w: Writer, X: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """Sines for the first half of the features, and cosines for the second."""
    if X.has_lod or X.rank != 3 or X.shape[2] < 0:
        raise LeaveAsSaved
    half = X.shape[2] // 2
    periods = np.logspace(0, 4, half) if half > 1 else [1e4]
    angles = w.arange(X.size(1)).astype(X.dtype).unsqueeze(1) / periods
    return X * alpha + w.concat([angles.apply("sin"), angles.apply("cos")], 1) * beta


@respelling("soft_relu")
def soft_relu(w: Writer, X: Tensor, threshold: float = 40.0) -> Tensor:
    return (X.apply("clip", min=-threshold, max=threshold).apply("exp") + 1).apply("log")


@respelling("cos_sim")
def cosine_similarity(w: Writer, X: Tensor, Y: Tensor) -> Tensor:
    x, y = flatten(w, X), flatten(w, Y)
    return (x * y).reduce("sum", 1) / ((x * x).reduce("sum", 1).apply("sqrt") * (y * y).reduce("sum", 1).apply("sqrt"))


@respelling("isfinite", "isinf", "isnan")
def test_whole_tensor(w: Writer, op: core.OpDesc, X: Tensor) -> Tensor:
    each = _merged(X, 0, X.rank).apply(f"{op.type()}_v2").declared(dtype="bool")
    return each.reduce("all" if op.type() == "isfinite" else "any", 0)


@respelling("one_hot")
def one_hot(w: Writer, X: Tensor, **saved: Any) -> Tensor:
    return X.squeeze(-1).apply("one_hot_v2", **saved)


@respelling("lookup_table")
def lookup_table(w: Writer, W: Tensor, Ids: Tensor, padding_idx: int = -1) -> Tensor:
    return w.op("lookup_table_v2", W=W, Ids=Ids.squeeze(-1), padding_idx=padding_idx).declared(dtype=W.dtype)
