import numpy as np
import paddle.nn.functional as F
import pytest

from tests.oracle import case, check, floats, ints

MODES = ("constant", "reflect", "replicate", "circular")


def every_mode(x):
    return [
        (
            F.pad(x, [1, 2, 0, 3], mode, 2.5),
            F.pad(x, [-2, 3, 1, -1], mode),
            F.pad(x, [1, 0, 2, 1], mode, data_format="NHWC"),
            F.pad(x[:, :, 0], [2, 1], mode, data_format="NCL"),
            F.pad(x.unsqueeze(1), [1, 2, 0, 1, 2, 0], mode, data_format="NCDHW"),
        )
        for mode in MODES
    ]


def every_axis(x):
    return F.pad(x, [1, 0, 0, 2, 1, 1, 0, 3], value=-1.5), F.pad(x, [0] * 8)


def far(x):
    return [F.pad(x, [7, 12, 9, 0], mode) for mode in ("replicate", "circular")]


def amounts_as_input(x, amounts):
    return [F.pad(x, amounts, mode, 1.0) for mode in MODES]


def before_pooling(x):
    padded = F.pad(x, [0, 0, 0, 0, 1, 1, 1, 1]), F.pad(x, [0, 0, 0, 0, 0, 1, 0, 1])
    return F.max_pool2d(padded[0], 3, 2), F.avg_pool2d(padded[1], 3, 2)


X = floats(2, 3, 4, 5)
AMOUNTS = np.array([[1, 2, 0, 3], [0, -1, 2, 0]], "int32")

CASES = [
    case("every_mode", every_mode, X, dynamic="all", more=[(floats(1, 4, 6, 7),), (floats(0, 3, 4, 5),)]),
    case("float64", lambda x: (every_mode(x), every_axis(x)), X.astype("float64")),
    case("int64", lambda x: (every_mode(x), every_axis(x)), ints(2, 3, 4, 5, high=2**62)),
    case("every_axis", every_axis, X, dynamic="all"),
    case("beyond_the_input", far, X),
    case("amounts_as_input", amounts_as_input, X, AMOUNTS[0], dynamic=[(0,), ()], more=[(X, AMOUNTS[1])]),
    case("before_pooling", before_pooling, floats(1, 2, 4, 4, high=-1)),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
