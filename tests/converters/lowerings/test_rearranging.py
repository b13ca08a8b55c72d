import paddle.nn.functional as F
import pytest

from tests.oracle import case, check, floats, legacy_op


def shuffles(x):
    functions = (F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle)
    return [function(x, 2, layout) for function in functions for layout in ("NCHW", "NHWC")]


WINDOWS = [
    {"kernel_sizes": [2, 3], "strides": 1, "paddings": 0, "dilations": 1},
    {"kernel_sizes": [3, 2], "strides": [2, 3], "paddings": [1, 2], "dilations": [1, 2]},
    {"kernel_sizes": [2, 2], "strides": 2, "paddings": [1, 0, 2, 1], "dilations": [2, 1]},
]


def unfolded(x):
    return [F.unfold(x, **window) for window in WINDOWS]


def folded(x):
    return [F.fold(F.unfold(x, **window), [6, 4], **window) for window in WINDOWS[:2]]


X = floats(2, 8, 6, 4)
OTHERS = [(floats(1, 8, 4, 8),), (floats(0, 8, 6, 4),)]

CASES = [
    case("shuffles", shuffles, X, more=OTHERS[1:]),
    case("shuffles_dynamic", lambda x: F.channel_shuffle(F.pixel_shuffle(x, 2), 2), X, dynamic=(0, 2, 3), more=OTHERS),
    case("unfold", unfolded, X, dynamic=(0, 2, 3), more=OTHERS),
    case("fold", folded, X, dynamic=()),
    case("float64", lambda x: (shuffles(x), unfolded(x), folded(x)), X.astype("float64"), dynamic=()),
    case("shuffle_channel", lambda x: legacy_op("shuffle_channel", {"X": x}, group=4), X, legacy=True),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
