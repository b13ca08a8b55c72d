"""Convolutions on blocked tensors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from converters.builder import Builder, Var
from converters.nodes import NCHWC
from converters.rewrites.blocked.geometry import Extent
from converters.rewrites.blocked.machine import block_size
from converters.rewrites.blocked.tensor import Blocked, dense, round_up


def from_plain(g: Builder, x: Var, kernel: np.ndarray, bias: np.ndarray, extent: Extent, **attrs: Any) -> Blocked:
    """For an image with fewer channels than a block, there is a kernel that reads the plain layout."""
    return dense(g.Conv(x, _pack_outputs(padded(kernel)), padded(bias), domain=NCHWC, **attrs), len(kernel), extent)


def full(
    g: Builder,
    x: Blocked,
    kernel: np.ndarray,
    bias: np.ndarray,
    extent: Extent,
    plus: Var | None = None,
    **attrs: Any,
) -> Blocked:
    """`plus` is added to the result, and must have exactly its shape."""
    result = g.Conv(x.var(g), packed_for(x, kernel), padded(bias), plus, domain=NCHWC, **attrs)
    return dense(result, len(kernel), extent)


def depthwise(g: Builder, x: Blocked, kernel: np.ndarray, bias: np.ndarray, extent: Extent, **attrs: Any) -> Blocked:
    result = g.Conv(x.var(g), _pack_outputs(x.spread(kernel)), x.spread(bias), group=x.width, domain=NCHWC, **attrs)
    return replace(x, extent=extent).holding(result)


def grouped(
    g: Builder, x: Blocked, kernel: np.ndarray, bias: np.ndarray, extent: Extent, **attrs: Any
) -> Blocked | None:
    """Groups narrower than a block are joined into block-diagonal ones."""
    outputs, inputs = kernel.shape[:2]
    groups = len(x.positions) // inputs
    joined = block_size() // math.gcd(block_size(), inputs, outputs // groups)
    if groups % joined or not x.is_dense or x.has_filler:
        return None
    parts = kernel.reshape(groups // joined, joined, outputs // groups, inputs, -1)
    wide = np.einsum("gjoik,jl->gjolik", parts, np.eye(joined, dtype=np.float32))
    wide = wide.reshape(outputs, joined * inputs, *kernel.shape[2:])
    result = g.Conv(x.var(g), _pack_both(wide), padded(bias), group=groups // joined, domain=NCHWC, **attrs)
    return dense(result, outputs, extent)


def packed_for(x: Blocked, kernel: np.ndarray) -> np.ndarray:
    return _pack_both(x.spread(padded(kernel), axis=1))


def padded(values: np.ndarray) -> np.ndarray:
    """Zeros up to a whole number of blocks, along the first axis."""
    padding = [(0, round_up(len(values)) - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values.astype(np.float32, copy=False), padding)


def _pack_outputs(kernel: np.ndarray) -> np.ndarray:
    """[O, I, H, W] laid out as [O / block, I, H, W, block]."""
    return np.moveaxis(kernel.reshape(-1, block_size(), *kernel.shape[1:]), 1, -1).reshape(kernel.shape)


def _pack_both(kernel: np.ndarray) -> np.ndarray:
    """[O, I, H, W] laid out as [O / block, I / block, H, W, block of I, block of O]."""
    size = block_size()
    split = kernel.reshape(len(kernel) // size, size, -1, size, *kernel.shape[2:])
    return split.transpose(0, 2, 4, 5, 3, 1).reshape(kernel.shape)
