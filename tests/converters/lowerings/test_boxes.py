import numpy as np
import pytest
from paddle.vision import ops

from tests.converters.lowerings.detection import boxes
from tests.oracle import case, check, floats, legacy_op

VARIANCE = [0.1, 0.1, 0.2, 0.2]


def coded(code_type, axis=0):
    def model(priors, variances, targets):
        return [
            ops.box_coder(priors, variance, targets, code_type, normalized, axis)
            for variance, normalized in ((variances, True), (VARIANCE, False))
        ]

    return model


def priors(x, image):
    return [
        ops.prior_box(x, image, [4.0, 8.0], [9.0, 12.0], [2.0, 0.5, 3.0], flip=True, clip=True),
        ops.prior_box(x, image, [4.0], [9.0], [1.0, 2.0], steps=[3.0, 5.0], min_max_aspect_ratios_order=True),
        ops.prior_box(x, image, [5.0], offset=0.25, steps=[3.0, 0.0]),
    ]


def anchors(x):
    attrs = {"anchor_sizes": [32.0, 64.0], "aspect_ratios": [0.5, 1.0, 2.0], "variances": VARIANCE, "offset": 0.5}
    outputs = ("Anchors", "Variances")
    return legacy_op("anchor_generator", {"Input": x}, outputs, ["float32"] * 2, stride=[16.0, 8.0], **attrs)


def yolo(x, size):
    common = {"anchors": [10, 13, 16, 30], "class_num": 3, "downsample_ratio": 8}
    return [
        ops.yolo_box(x[:, :16], size, conf_thresh=0.4, **common),
        ops.yolo_box(x[:, :16], size, conf_thresh=0.0, clip_bbox=False, scale_x_y=1.2, **common),
        ops.yolo_box(x, size, conf_thresh=0.3, iou_aware=True, iou_aware_factor=0.4, **common),
    ]


PRIORS, VARIANCES = boxes(5), floats(5, 4, low=0.1, high=0.5)
SIZE = np.int32([[60, 90], [48, 32]])
OTHER_MAPS = (floats(2, 1, 1, 6), floats(2, 3, 9, 31))

CASES = [
    case("encode", coded("encode_center_size"), PRIORS, VARIANCES, boxes(3, seed=4)),
    case("decode", coded("decode_center_size"), PRIORS, VARIANCES, floats(3, 5, 4)),
    case("decode_axis_1", coded("decode_center_size", 1), PRIORS, VARIANCES, floats(5, 3, 4)),
    case("prior_box", priors, floats(1, 2, 3, 4), floats(1, 3, 20, 30), dynamic="all", more=[OTHER_MAPS]),
    case("prior_box_float64", priors, floats(1, 2, 3, 4, dtype="float64"), floats(1, 3, 20, 30, dtype="float64")),
    case("anchor_generator", anchors, floats(1, 2, 3, 4), dynamic=(0, 2, 3), legacy=True),
    case(
        "yolo_box",
        yolo,
        floats(2, 18, 3, 4),
        SIZE,
        dynamic=[(0, 2, 3), (0,)],
        more=[(floats(1, 18, 5, 1) * 8, SIZE[:1])],
    ),
    case("yolo_scores_of_one", lambda *inputs: yolo(*inputs)[0][1] == 1, floats(2, 18, 9, 9, low=16, high=19), SIZE),
    case("yolo_box_float64", yolo, floats(2, 18, 3, 3, dtype="float64"), SIZE),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


NAN_SCORES = floats(2, 18, 3, 4)
NAN_SCORES[:, [7, 15]] = np.nan  # A class's score, with and without the leading channels of IoU.


@pytest.mark.parametrize("row", [case("yolo_box", lambda *x: [scores for _, scores in yolo(*x)], NAN_SCORES, SIZE)])
def test_a_dropped_box_scores_zero_even_for_nan(row):
    check(row)
