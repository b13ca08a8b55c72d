import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.oracle import case, check, floats, legacy_op, weight

# Kernel, stride, padding.
WINDOWS = [(2, 2, 0), (3, 2, 1), (2, 2, 1), (4, 3, 1), (2, 3, 0), (3, 1, [0, 2, 2, 1]), (3, 2, "SAME"), (2, 4, "SAME")]


def sliding(x):
    results = []
    for (kernel, stride, padding), ceil in itertools.product(WINDOWS, (False, True)):
        window = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil}
        results += [F.max_pool2d(x, **window), F.avg_pool2d(x, **window), F.avg_pool2d(x, exclusive=False, **window)]
    # An empty window's maximum would hide every other error in its tensor.
    return [result.clip(-9, 9) for result in results]


def after_convolution(x):
    """ONNX Runtime runs these in its blocked layout, with other kernels."""
    x = F.conv2d(x, weight(floats(16, 3, 1, 1)))
    return sliding(x), beyond_input(x)


def beyond_input(x):
    return [
        F.max_pool2d(x, 3, 2),
        F.avg_pool2d(x, (3, 2), (3, 2)),
        F.avg_pool2d(x, 3, 2, exclusive=False),
        F.avg_pool2d(x, 5, 3, 1, exclusive=False),
    ]


def adaptive(x):
    sizes = [1, (2, 4), (3, 5), (9, 11), (1, 3)]
    return [(F.adaptive_avg_pool2d(x, size), F.adaptive_max_pool2d(x, size, return_mask=True)) for size in sizes]


def other_layouts(x):
    last, row = x.transpose([0, 2, 3, 1]), x[:, :, 0]
    return [
        F.max_pool2d(last, 3, 2, 1, data_format="NHWC"),
        F.avg_pool2d(last, 2, ceil_mode=True, data_format="NHWC"),
        *(F.adaptive_avg_pool2d(last, size, data_format="NHWC") for size in (1, 3)),
        F.max_pool1d(row, 3, 2, 1, return_mask=True),
        F.avg_pool1d(row, 3, 2, 1, exclusive=False),
        F.adaptive_max_pool1d(row, 3),
    ]


def volumes(x):
    return [
        F.max_pool3d(x, 2, ceil_mode=True),
        F.max_pool3d(x, 3, 2, 1, return_mask=True),
        F.avg_pool3d(x, 3, 2, 1, ceil_mode=True, exclusive=False),
        F.avg_pool3d(x.transpose([0, 2, 3, 4, 1]), 3, 2, "SAME", data_format="NDHWC"),
        *(F.adaptive_avg_pool3d(x, size) for size in (1, (3, 2, 2))),
        F.adaptive_max_pool3d(x, (3, 2, 2), return_mask=True),
        F.fractional_max_pool3d(x, (3, 2, 2), random_u=0.4, return_mask=True),
    ]


def indices(x):
    return [
        F.max_pool2d(x, *window, return_mask=True, ceil_mode=ceil) for window in WINDOWS[:5] for ceil in (False, True)
    ]


def unpooled(x):
    volume = x.unsqueeze(1)
    return [
        F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2),
        F.max_unpool2d(*F.max_pool2d(x, 3, 2, 1, return_mask=True), 3, 2, 1, output_size=[6, 8]),
        F.max_unpool1d(*F.max_pool1d(x[:, :, 0], 2, return_mask=True), 2),
        F.max_unpool3d(*F.max_pool3d(volume, (3, 2, 2), return_mask=True), (3, 2, 2)),
    ]


def powers(x):
    return [F.lp_pool2d(x, p, 3, 2, 1, ceil_mode=True) for p in (1, 2, 3, float("inf"))], F.lp_pool1d(x[:, 0], 2, 2)


def fractional(x):
    return [F.fractional_max_pool2d(x, (4, 3), kernel, u, True) for kernel in (None, 2) for u in (0.3, 0.9)]


def sized_by_input(x, y):
    return F.adaptive_avg_pool2d(x, [paddle.shape(y)[2], paddle.shape(y)[3] - 1])


def legacy_global(x):
    return [
        legacy_op("pool2d", {"X": x}, pooling_type=kind, ksize=[2, 2], global_pooling=True) for kind in ("max", "avg")
    ]


def legacy_global_and_adaptive(x):
    return legacy_op("pool2d", {"X": x}, pooling_type="avg", ksize=[1, 1], global_pooling=True, adaptive=True)


def legacy_adaptive_max(x):
    return legacy_op("pool2d", {"X": x}, pooling_type="max", ksize=[2, 2], adaptive=True)


X, ODD, VOLUME, FREE = floats(2, 3, 6, 8), floats(1, 3, 7, 5), floats(2, 2, 4, 5, 3), (0, 2, 3)
OTHERS = [(ODD,), (floats(1, 3, 9, 10),)]
EMPTY = (floats(0, 3, 6, 8),)

CASES = [
    case("sliding", sliding, X, more=[EMPTY]),
    case("sliding_odd", sliding, ODD),
    case("sliding_dynamic", sliding, X, dynamic=FREE, more=OTHERS),
    case("sliding_float64", sliding, ODD.astype("float64")),
    case("after_convolution", after_convolution, X, dynamic=FREE, more=[(ODD,), (floats(1, 3, 2, 2),)]),
    case("beyond_input", beyond_input, floats(2, 16, 2, 8)),
    case("beyond_input_dynamic", beyond_input, floats(2, 16, 2, 8), dynamic=FREE, more=[(floats(1, 16, 2, 2),)]),
    case("adaptive", adaptive, X, more=[(np.round(X),), EMPTY]),
    case("adaptive_dynamic", adaptive, X, dynamic=FREE, more=OTHERS),
    case("adaptive_float64", adaptive, X.astype("float64")),
    case("adaptive_size_as_input", sized_by_input, X, ODD, dynamic=FREE, more=[(ODD, X)]),
    case("other_layouts", other_layouts, X, dynamic=FREE, more=OTHERS),
    case("volumes", volumes, VOLUME),
    case("volumes_dynamic", volumes, VOLUME, dynamic=(0, 2, 3, 4), more=[(floats(1, 2, 5, 4, 6),)]),
    case("indices", indices, X, dynamic=FREE, more=[*OTHERS, (np.round(X),)]),
    case("unpool", unpooled, X),
    case("lp", powers, X, dynamic=FREE, more=OTHERS),
    case("fractional", fractional, X, dynamic=FREE, more=OTHERS),
    case("fractional_random", lambda x: F.fractional_max_pool2d(x, 3), X, declines="at random"),
    case("legacy_global", legacy_global, X, dynamic=FREE, legacy=True),
    case("legacy_global_and_adaptive", legacy_global_and_adaptive, X, dynamic=FREE, legacy=True),
    case("legacy_adaptive_max", legacy_adaptive_max, X, legacy=True, declines="fixed window"),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def with_indices(x):
    return [
        F.max_pool2d(x, 2, return_mask=True),
        F.adaptive_max_pool2d(x, 1, return_mask=True),
        F.adaptive_max_pool2d(x, 3, return_mask=True),
        F.fractional_max_pool2d(x, 2, random_u=0.3, return_mask=True),
    ]


HOLED = floats(17, 1, 4, 4)
HOLED.reshape(17, 16)[range(16), range(16)] = HOLED[16] = float("nan")  # At each position in turn, then at all.


@pytest.mark.parametrize("row", [case(dtype, with_indices, HOLED.astype(dtype)) for dtype in ("float32", "float64")])
def test_indices_pass_over_nan(row):
    check(row)


def maxima(x):
    flat = x.flatten(2)
    return [
        F.max_pool2d(x, 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(F.relu(x), 2),
        F.max_pool1d(flat, 4),
        F.max_pool3d(x[:, None], [1, 2, 2]),
        paddle._C_ops.pool2d(x, [1, 1], [1, 1], [0, 0], False, True, "NCHW", "max", True, False, "EXPLICIT"),
    ]


MASKED = floats(2, 2, 6, 6)
MASKED[0], MASKED[1, :, :3] = -float("inf"), -float("inf")


@pytest.mark.parametrize("row", [case(dtype, maxima, MASKED.astype(dtype), dynamic=FREE) for dtype in ("f4", "f8")])
def test_a_window_of_only_minus_infinity(row):
    check(row)
