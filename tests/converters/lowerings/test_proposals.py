import numpy as np
import paddle
import pytest
from paddle.vision import ops

from tests.converters.lowerings.detection import boxes, counts, scores
from tests.oracle import case, check, floats


def proposals(*inputs):
    variants = [
        {"pre_nms_top_n": 30, "post_nms_top_n": 8},
        {"pre_nms_top_n": -1, "post_nms_top_n": 0, "pixel_offset": True, "min_size": 4.0},
        {"nms_thresh": 0.8, "eta": 0.7, "pixel_offset": True},
        {"pre_nms_top_n": 0, "post_nms_top_n": 3, "nms_thresh": 0.0},
    ]
    return [ops.generate_proposals(*inputs, return_rois_num=True, **variant) for variant in variants]


def distribute(rois, n):
    return [ops.distribute_fpn_proposals(rois, 2, 5, 4, 224, offset, n) for offset in (False, True)]


def collect(r0, r1, s0, s1, n0, n1):
    return [paddle._C_ops.collect_fpn_proposals([r0, r1], [s0, s1], [n0, n1], top) for top in (9, 100)]


def rpn(*image_shapes):
    images = len(image_shapes)
    maps = scores(images, 3, 4, 5), floats(images, 12, 4, 5)
    return *maps, np.float32(image_shapes), boxes(4, 5, 3), floats(4, 5, 3, 4, low=0.1, high=0.6)


ON_THE_BOUNDS = np.float32([[0, 0, side, side] for side in (0, 111, 112, 223, 224, 447, 448, -5)])
# Paddle's sort keeps the order of up to 16 equal scores, and its suppression then starts from the last.
TIED = np.round(scores(1, 3, 2, 2)), floats(1, 12, 2, 2), np.float32([[24, 30]]), boxes(2, 2, 3), scores(2, 2, 3, 4)
LEVELS = boxes(7), boxes(6), np.round(scores(7, 1), 1), np.round(scores(6, 1), 1), counts(3, 4), counts(4, 2)
MANY_TIES = boxes(90), boxes(70), np.round(scores(90, 1)), np.round(scores(70, 1)), counts(50, 40), counts(30, 40)

CASES = [
    case(
        "generate_proposals",
        proposals,
        *rpn([24, 30], [18, 16]),
        dynamic=[(0, 2, 3), (0, 2, 3), (0,), (0, 1), (0, 1)],
        more=[rpn([30, 30], [0.5, 0.5], [20, 25]), rpn([0.5, 0.5])],
    ),
    case(
        "distribute",
        distribute,
        boxes(20, largest=600),
        counts(12, 8),
        more=[(ON_THE_BOUNDS, counts(8)), (boxes(1), counts(1))],
    ),
    case("collect", collect, *LEVELS, more=[MANY_TIES]),
]


@pytest.mark.parametrize("row", [*CASES, case("tied_proposals", proposals, *TIED)])
def test_matches_paddle(row):
    check(row)
