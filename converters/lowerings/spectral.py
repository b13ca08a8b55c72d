"""Fourier transforms, and the framing of signals."""

from __future__ import annotations

import functools

import numpy as np

from converters.graph.builder import Builder, Complex, Var
from converters.lowerings.registry import lowering

# Up to this length, a product with the transform's matrix beats ONNX Runtime's DFT kernel.
_LONGEST_MATRIX = 1024


@functools.lru_cache(maxsize=8)
def _fourier_matrix(length: int, forward: bool) -> np.ndarray:
    roots = np.exp((-2j if forward else 2j) * np.pi * np.arange(length) / length)
    roots = roots.round(15)  # Quarter turns must be exact, or real bins get a phase of either sign.
    return roots[np.outer(np.arange(length), np.arange(length)) % length]


def _transform(g: Builder, x: Var | Complex, axis: int, forward: bool, length: Var, count: Var) -> Complex:
    """The first `count` terms of the unscaled transform of `x`, padded with zeros to `length`."""
    parts = [part.moveaxis(axis, -1) for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]
    given = parts[0].shape[-1]
    if given is not None and length.const is not None and length.const <= _LONGEST_MATRIX:
        matrix = _fourier_matrix(int(length.const), forward)[:given, : int(count.known("the length"))]
        cosine, sine = (g.const(np.ascontiguousarray(half), parts[0].dtype) for half in (matrix.real, matrix.imag))
        real, imag = parts[0] @ cosine, parts[0] @ sine
        if len(parts) == 2:
            real, imag = real - parts[1] @ sine, imag + parts[1] @ cosine
    else:
        real, imag = _transform_by_kernel(g, parts, forward, length, count)
    return Complex(real.moveaxis(-1, axis), imag.moveaxis(-1, axis))


def _transform_by_kernel(g: Builder, parts: list[Var], forward: bool, length: Var, count: Var) -> tuple[Var, Var]:
    first = parts[0]
    if not forward and len(parts) == 2:  # The inverse is the forward transform between two conjugations.
        parts = [first, -parts[1]]
    signal = g.Concat(*(part[..., None] for part in parts), axis=-1)
    if length.const is None or int(length.const).bit_count() != 1:
        signal = signal.astype(np.float64)  # For other lengths the float32 kernel loses several digits.
    signal = g.Pad(signal, g.ints(0, length - first.size(-1)), None, [-2])
    spectrum = g.DFT(g.Reshape(signal, g.ints(-1, length, len(parts))).hint([None, None, len(parts)]), None, 1)
    kept = spectrum.hint([None, None, 2])[:, :count].astype(first.dtype)
    real, imag = (kept[..., index].reshape(first.sizes(0, -1), count) for index in (0, 1))
    return real, imag if forward else -imag


def _normalised(g: Builder, x: Var, lengths: list[Var], normalization: str, forward: bool) -> Var:
    """Both "forward" and "backward" name the direction that divides by the number of points."""
    if normalization == ("backward" if forward else "forward"):
        return x
    points = functools.reduce(g.Mul, lengths).astype(x.dtype)
    return x / (g.Sqrt(points) if normalization == "ortho" else points)


def _transform_axes(g: Builder, x: Complex, axes: list[int], forward: bool) -> Complex:
    for axis in axes:
        x = _transform(g, x, axis, forward, x.real.size(axis), x.real.size(axis))
    return x


@lowering("fft_c2c", complex=True)
def fft_c2c(g: Builder, x: Complex, *, axes: list[int], normalization: str, forward: bool) -> Complex:
    lengths = [x.real.size(axis) for axis in axes]
    x = _transform_axes(g, x, axes, forward)
    return Complex(*(_normalised(g, part, lengths, normalization, forward) for part in (x.real, x.imag)))


@lowering("fft_r2c", complex=True)
def fft_r2c(g: Builder, x: Var, *, axes: list[int], normalization: str, forward: bool, onesided: bool) -> Complex:
    lengths = [x.size(axis) for axis in axes]
    x = _normalised(g, x, lengths, normalization, forward)
    spectrum = _transform(g, x, axes[-1], forward, lengths[-1], lengths[-1] / 2 + 1 if onesided else lengths[-1])
    return _transform_axes(g, spectrum, axes[:-1], forward)


@lowering("fft_c2r", complex=True)
def fft_c2r(g: Builder, x: Complex, *, axes: list[int], normalization: str, forward: bool, last_dim_size: int) -> Var:
    """Each bin but the first and the middle one also stands for its conjugate, which doubles its real part."""
    *others, axis = axes
    length = g.const(last_dim_size) if last_dim_size else (x.real.size(axis) - 1) * 2
    lengths = [*(x.real.size(other) for other in others), length]
    bins = g.arange(x.real.size(axis))
    weights = (bins * 2 <= length).astype(x.real.dtype) + ((bins > 0) & (bins * 2 < length)).astype(x.real.dtype)
    weights = _normalised(g, weights, lengths, normalization, forward)
    weights = weights.unsqueeze(*range(1, x.real.rank - axis % x.real.rank))
    x = _transform_axes(g, x, others, forward)
    return _transform(g, Complex(x.real * weights, x.imag * weights), axis, forward, length, length).real


def _frames(g: Builder, x: Var, length: int, hop: int, axis: int) -> Var:
    """Replaces an axis by two: frames, then samples."""
    starts = g.arange((x.size(axis) - length) / hop + 1) * hop
    return g.Gather(x, starts[:, None] + np.arange(length), axis=axis)


@lowering("frame")
def frame(g: Builder, x: Var, *, frame_length: int, hop_length: int, axis: int) -> Var:
    frames = _frames(g, x, frame_length, hop_length, axis)
    return frames if axis == 0 else frames.moveaxis(-1, -2)


@lowering("overlap_add")
def overlap_add(g: Builder, x: Var, *, hop_length: int, axis: int) -> Var:
    """Cuts each frame into pieces of one hop. The same piece of all frames joins into one unbroken signal."""
    frames = x.transpose(*range(2, x.rank), 0, 1) if axis == 0 else x.moveaxis(-1, -2)
    batch, count, length = frames.sizes(0, -2), frames.size(-2), frames.size(-1)
    pieces = (length + hop_length - 1) / hop_length
    padded = g.Pad(frames, g.ints(0, pieces * hop_length - length), None, [-1]).hint([None] * x.rank)

    def add_piece(index: Var, signal: Var) -> list[Var]:
        start = index * hop_length
        joined = padded[..., start : start + hop_length].reshape(batch, count * hop_length)
        return [signal + g.Pad(joined, g.ints(start, (pieces - 1) * hop_length - start), None, [-1])]

    silence = g.full([batch, (count + pieces - 1) * hop_length], 0, x.dtype).hint([None] * (x.rank - 1))
    signal = g.loop(add_piece, [silence], count=pieces)[0][..., : (count - 1) * hop_length + length]
    return signal.moveaxis(-1, 0) if axis == 0 else signal


@lowering("stft", complex=True)
def stft(g: Builder, x: Var, window: Var, *, n_fft: int, hop_length: int, normalized: bool, onesided: bool) -> Complex:
    frames = _frames(g, x, n_fft, hop_length, -1) * window
    normalization = "ortho" if normalized else "backward"
    spectrum = fft_r2c(g, frames, axes=[-1], normalization=normalization, forward=True, onesided=onesided)
    return Complex(spectrum.real.moveaxis(-1, -2), spectrum.imag.moveaxis(-1, -2))
