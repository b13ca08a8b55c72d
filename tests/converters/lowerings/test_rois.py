import numpy as np
import paddle.nn.functional as F
import pytest
from paddle.vision import ops

from tests.converters.lowerings.detection import boxes, counts
from tests.oracle import case, check, floats, legacy_op, weight


def align(x, b, n):
    return [ops.roi_align(x, b, n, (2, 3), 0.5, ratio, aligned) for ratio in (-1, 2) for aligned in (False, True)]


def pool(x, b, n):
    return ops.roi_pool(x, b, n, (2, 3), 0.5), ops.roi_pool(x, b, n, 7)


def position_sensitive(x, b, n):
    return ops.psroi_pool(x, b, n, (2, 3), 0.5), ops.psroi_pool(x, b, n, 2, 0.3)


X, B, N = floats(3, 12, 9, 11), boxes(7) - 3, counts(3, 0, 4)
HALVES, NONE = (X, np.round(B * 2) / 2, N), (X[:1], boxes(0), counts(0))
FLAT = (X[:1], np.float32([[0, 0, 0, 0], [2, 3, 2, 9], [1, 1, 8, 8], [50, 50, 60, 60]]), counts(4))
NO_DATA = np.pad(X[..., 1:], [(0, 0)] * 3 + [(1, 0)], constant_values=np.nan)
EDGE = floats(1, 2, 3, 4), np.float32([[0, 44, 58, 44], [58, 44, 58, 44]]), counts(2)  # A sample falls on y = 3.
FREE = [(0, 2, 3), (0,), (0,)]
LARGE = floats(2, 2, 30, 4000), np.r_[boxes(7) * 3 + [7000, 0, 7000, 0], FLAT[1]].astype("float32"), counts(5, 6)

CASES = [
    case("roi_align", align, X, B, N, dynamic=FREE, more=[HALVES, NONE, FLAT]),
    case("roi_align_large", align, *LARGE, dynamic=FREE, more=[(LARGE[0], boxes(0), counts(0, 0))]),
    case("relu_clears_flat_boxes", lambda *inputs: F.relu(align(*inputs)[1].flatten(1) @ weight(floats(72, 5))), *FLAT),
    case("roi_align_on_the_edge", lambda *inputs: ops.roi_align(*inputs, 14, 1 / 16, aligned=False), *EDGE),
    case("roi_align_float64", align, X.astype("float64"), B.astype("float64"), N),
    case("roi_pool", pool, X, B, N, dynamic=FREE, more=[HALVES, NONE, FLAT]),
    case("psroi_pool", position_sensitive, X, B, N, dynamic=FREE, more=[HALVES, NONE, FLAT, (NO_DATA, B, N)]),
    case("lod", lambda x, b: legacy_op("roi_align", {"X": x, "ROIs": b}), X, B, legacy=True, declines="LoD"),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
