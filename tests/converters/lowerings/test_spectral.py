import paddle
import pytest
from paddle import fft, signal

from tests.oracle import case, check, floats, weight

X = floats(2, 6, 7)
SIZES = [(floats(1, 4, 16),), (floats(3, 5, 30),), (floats(3, 5, 27),)]


def real_outputs(function):
    def flatten(x):
        return [paddle.as_real(item) if item.is_complex() else item for item in function(x)]

    return flatten


@real_outputs
def one_axis(x):
    z = paddle.complex(x, x.sin())
    pairs = [(fft.fft, x), (fft.ifft, x), (fft.rfft, x), (fft.ihfft, x), (fft.fft, z), (fft.ifft, z), (fft.irfft, z)]
    return [f(item, norm=norm) for f, item in [*pairs, (fft.hfft, z)] for norm in ("backward", "ortho", "forward")]


@real_outputs
def several_axes(x):
    z = paddle.complex(x, x.sin())
    return fft.fftn(x), fft.rfftn(x, axes=[2, 1]), fft.ifft2(z), fft.irfft2(z), fft.hfftn(z, axes=[2, 1]), fft.ihfft2(x)


@real_outputs
def resized(x):
    z = fft.rfft(x, n=10)
    return z, fft.irfft(z, n=9), fft.irfft(z, n=16), fft.fft(z, n=4, axis=1), fft.fftshift(z, axes=[1, 2])


@real_outputs
def round_trip(x):
    return fft.rfft(x), fft.irfft(fft.rfft(x))


def frames(x):
    cut = (
        signal.frame(x, 3, 2),
        signal.frame(x, 2, 1, axis=0),
        signal.frame(x[0, 0], 3, 2),
        signal.frame(x[0, 0], 3, 2, 0),
    )
    return *cut, *(signal.overlap_add(item, hop, axis) for item in (x, x[0]) for hop in (2, 5) for axis in (0, -1))


@real_outputs
def short_time(x):
    window = weight(floats(16, low=0.5))
    plain = signal.stft(x, 16, 4)
    spectrum = signal.stft(x, 16, 4, normalized=True, center=False)
    fused = [paddle._C_ops.stft(x, window, 16, 5, flag, True) for flag in (False, True)]
    return spectrum, signal.istft(plain, 16, 4), signal.stft(x, 16, onesided=False), *fused


CASES = [
    case("static", one_axis, X),
    case("dynamic", one_axis, X, dynamic="all", more=SIZES),
    case("float64", one_axis, X.astype("float64")),
    case("several_axes", several_axes, X, dynamic=()),
    case("several_axes_dynamic", several_axes, X, dynamic="all", more=SIZES),
    case("resized", resized, X),
    case("shifted_dynamic", real_outputs(lambda x: [fft.fftshift(fft.rfft(x), axes=[2])]), X, dynamic="all"),
    case("long_power_of_two", round_trip, floats(2, 2048)),
    case("long", round_trip, floats(2, 6000)),
    case("frames", frames, X, dynamic="all", more=SIZES[1:2]),
    case("stft", short_time, floats(2, 64), dynamic=()),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
