import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.vision.ops import deform_conv2d

from converters.lowerings.releases import paddle_before
from tests.oracle import case, check, floats, legacy_op, weight


def sample(mode):
    def model(x, grid):
        options = itertools.product(("zeros", "border", "reflection"), (False, True))
        return [F.grid_sample(x, grid, mode, padding, corners) for padding, corners in options]

    return model


def grids(*shape):
    return lambda theta: [F.affine_grid(theta, list(shape), corners) for corners in (False, True)]


def warp(x, theta):
    warped = F.grid_sample(x, F.affine_grid(theta, paddle.shape(x), align_corners=False))
    return warped * 2, warped.mean([2, 3]), warped.sum()


def deform(x, offset, mask):
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "deformable_groups": 2, "groups": 3}
    kernel = weight(floats(12, 2, 3, 2).astype(x.dtype.name.lower()))
    return [deform_conv2d(x, offset, kernel, mask=m, **options) for m in (mask, None)]


def deform_v1(x, offset):
    inputs = {"Input": x, "Offset": offset, "Filter": weight(floats(3, 2, 3, 3))}
    attrs = {"strides": [1, 1], "paddings": [1, 1], "dilations": [1, 1], "groups": 1, "deformable_groups": 1}
    return legacy_op("deformable_conv_v1", inputs, ["Output"], im2col_step=1, **attrs)


def deform_inputs(images, height, width, dtype="float32"):
    shapes = (6, height, width), (24, (height + 1) // 2, width + 2), (12, (height + 1) // 2, width + 2)
    return [floats(images, *shape, dtype=dtype) for shape in shapes]


def shift(x):
    return [F.temporal_shift(x, 3, ratio, data_format=f) for ratio in (0.1, 0.3) for f in ("NCHW", "NHWC")]


X, GRID = floats(2, 3, 4, 5), floats(2, 9, 7, 2, low=-3.5, high=3.5)
VOLUME, GRID_3D = floats(2, 2, 3, 4, 5), floats(2, 4, 5, 6, 3)
OTHERS = [(X, np.round(GRID * 4) / 4), (floats(2, 3, 1, 1), GRID)]
OTHERS_3D = [(VOLUME, np.round(GRID_3D * 4) / 4), (floats(2, 2, 1, 1, 2), GRID_3D)]
MAPS, VOLUMES = [(0, 2, 3), (0, 1, 2)], [(0, 2, 3, 4), (0,)]
# Its products are exact. Paddle's BLAS fuses them with their sum on Intel's processors but not on AMD's.
SLIGHT_TURN = np.float32([[[1, 0.125, 0.02], [-0.125, 1, 0.03]]])
NEAREST_REFUSAL = "use Paddle 3.2" if paddle_before(3, 2) else ""

CASES = [
    case("bilinear", sample("bilinear"), X, GRID, dynamic=MAPS, more=OTHERS),
    case("nearest", sample("nearest"), X, GRID, dynamic=MAPS, more=OTHERS, declines=NEAREST_REFUSAL),
    case("bilinear_3d", sample("bilinear"), VOLUME, GRID_3D, dynamic=VOLUMES, more=OTHERS_3D),
    case("nearest_3d", sample("nearest"), VOLUME, GRID_3D, dynamic=VOLUMES, more=OTHERS_3D, declines=NEAREST_REFUSAL),
    case("bilinear_float64", sample("bilinear"), X.astype("float64"), GRID.astype("float64")),
    case("affine_grid", grids(2, 1, 3, 5), floats(2, 2, 3)),
    case("affine_grid_one_row", grids(2, 1, 1, 5), floats(2, 2, 3, dtype="float64")),
    case("affine_grid_3d", grids(2, 1, 3, 4, 5), floats(2, 3, 4)),
    case("warp", warp, X, floats(2, 2, 3), dynamic=[(0, 2, 3), (0,)], more=[(floats(1, 3, 6, 2), floats(1, 2, 3))]),
    case(
        "warp_wide", lambda x, theta: warp(x, theta)[0], floats(1, 1, 9, 4001), SLIGHT_TURN, dynamic=[(0, 2, 3), (0,)]
    ),
    case("deformable", deform, *deform_inputs(2, 5, 6), dynamic=(0, 2, 3), more=[deform_inputs(1, 8, 3)]),
    case("deformable_float64", deform, *deform_inputs(2, 5, 6, "float64"), dynamic=()),
    case("deformable_v1", deform_v1, floats(2, 2, 4, 5), floats(2, 18, 4, 5), legacy=True),
    case("temporal_shift", shift, floats(6, 10, 2, 7), more=[(floats(3, 10, 2, 7),)]),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
