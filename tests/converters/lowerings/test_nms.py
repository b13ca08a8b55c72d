import numpy as np
import paddle
import pytest
from paddle.vision import ops

from tests.converters.lowerings.detection import boxes, counts, scores
from tests.oracle import case, check, floats

DEFAULTS = {"floor": 0.3, "top": -1, "keep": -1, "threshold": 0.3, "normalized": True, "eta": 1.0, "background": -1}
VARIANTS = [
    {},
    {"top": 7, "keep": 9, "background": 1},
    {"normalized": False, "keep": 30},
    {"threshold": 0.8, "eta": 0.8, "keep": 25},
    {"threshold": 0.0},
    {"keep": 0},
]


def multiclass(*variants):
    def model(b, s, n=None):
        return [paddle._C_ops.multiclass_nms3(b, s, n, *(DEFAULTS | variant).values()) for variant in variants]

    return model


def matrix(b, s):
    common = {"return_index": True, "score_threshold": 0.3, "post_threshold": 0.25}
    return [
        ops.matrix_nms(b, s, nms_top_k=-1, keep_top_k=-1, background_label=-1, **common),
        ops.matrix_nms(b, s, nms_top_k=8, keep_top_k=9, use_gaussian=True, normalized=False, **common),
    ]


def polygons(images, count, corners=4, seed=0):
    """Star-shaped, so some are concave; half run clockwise."""
    turns = (np.arange(corners) + floats(images, count, corners, low=0, high=0.8, seed=seed)) / corners
    angles = 2 * np.pi * turns * np.sign(floats(images, count, 1, seed=seed))
    radii = floats(images, count, corners, 1, low=2, high=9, seed=seed)
    points = floats(images, count, 1, 2, low=0, high=15) + radii * np.stack([np.cos(angles), np.sin(angles)], -1)
    return points.reshape(images, count, -1).astype("float32")


B, S = boxes(3, 40), scores(3, 4, 40)
NOTHING, ONE = (B, S / 10), (boxes(1, 1), scores(1, 4, 1))
EMPTY_IMAGE = (B, S * np.float32([1, 0, 1])[:, None, None])
FLAT_AND_INVERTED = (np.round(boxes(3, 40, extent=4, smallest=-1.4, largest=4)), S)
TINY = (boxes(3, 40, extent=2, smallest=0.01, largest=0.5), S)
TIES = (B, np.round(S, 1))
SIZES = [NOTHING, ONE, EMPTY_IMAGE, TINY]
UPRIGHT = np.round(B)[..., [0, 1, 2, 1, 2, 3, 0, 3]].copy()
FREE = [(0, 1), (0, 2)]

CASES = [
    case("multiclass", multiclass(*VARIANTS), B, S, dynamic=FREE, more=[*SIZES, TIES, FLAT_AND_INVERTED]),
    case("multiclass_static", multiclass(*VARIANTS[:3]), B, S, dynamic=(), more=[NOTHING]),
    case("multiclass_float64", multiclass(*VARIANTS[:2]), B.astype("float64"), S.astype("float64")),
    case(
        "multiclass_many",
        multiclass({"floor": 0.01, "top": 1000, "keep": 100, "threshold": 0.6}),
        boxes(2, 8400, extent=600, largest=200),
        scores(2, 20, 8400) ** 8,
    ),
    case(
        "multiclass_per_roi",
        multiclass(*VARIANTS[:4]),
        boxes(30, 4),
        scores(30, 4),
        counts(12, 0, 18),
        more=[(boxes(30, 4), np.round(scores(30, 4), 1), counts(30)), (boxes(1, 4), scores(1, 4) / 10, counts(0, 1))],
    ),
    case(
        "multiclass_quadrilaterals",
        multiclass({"threshold": 0.11}, {"threshold": 0.6, "eta": 0.7, "keep": 20}, {"threshold": 0.0}),
        polygons(3, 40),
        S,
        more=[(polygons(3, 40), S / 10), (UPRIGHT, S)],
    ),
    case("multiclass_crossed", multiclass({"threshold": 0.05}, {}), floats(3, 40, 8, low=0, high=20), S),
    case("multiclass_octagons", multiclass({}), polygons(3, 40, corners=8), S, declines="quadrilaterals"),
    case("matrix", matrix, B, S, dynamic=FREE, more=[*SIZES, (np.repeat(B[:, :10], 4, axis=1), S), FLAT_AND_INVERTED]),
    case("matrix_counted", lambda b, s: paddle.shape(matrix(b, s)[1][0]), B, S, dynamic=()),
    case("matrix_float64", matrix, B.astype("float64"), S.astype("float64")),
    case("nms", lambda b: (ops.nms(b, 0.3), ops.nms(b, 0.0)), B[0], more=[(B[0, :1],), (FLAT_AND_INVERTED[0][0],)]),
    case("nms_float64", lambda b: ops.nms(b, 0.3), FLAT_AND_INVERTED[0][0].astype("float64")),
    case("nms_by_score", lambda b, s: ops.nms(b, 0.3, s), B[0], S[0, 0]),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
