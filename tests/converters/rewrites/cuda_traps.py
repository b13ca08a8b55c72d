"""Functions and inputs on which ONNX Runtime's CUDA kernels go wrong without our repairs."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.oracle import floats, weight

INF, NAN = np.inf, np.nan
ODD = np.float32([[1, NAN, -INF, 0, INF, -2], [-INF] * 6, [INF] * 6])
FACTORS = np.float32([[2, 3, 0, INF, 5, NAN, -INF, 2, -3, 0]])
PLACES = np.array([[0, 0, 1, 1, 1, 2, 3, 3, 4, 4]])


def sorted_both_ways(x):
    return [paddle.argsort(x, descending=descending, stable=True) for descending in (False, True)]


def deformed(x, offsets):
    return paddle.vision.ops.deform_conv2d(x, offsets, weight(floats(3, 2, 2, 2).astype("float64")))


# By name: an operator that only the repair brings, the function, and its inputs.
TRAPS = {
    "batches of as many matrices": ("Expand", paddle.matmul, floats(3, 1, 2, 4), floats(3, 4, 7)),
    "ties in a long sort": ("CumSum", sorted_both_ways, floats(2, 3000).round()),
    "NaN and infinities in a sort": ("IsNaN", sorted_both_ways, ODD),
    "the same in a long sort": ("IsNaN", sorted_both_ways, np.hstack([ODD, floats(3, 600).round()])),
    "extremes of infinities": ("Not", lambda x: (x.max(1), x.min(1)), ODD),
    "the mean of nothing": ("Squeeze", lambda x: x.mean(1), floats(2, 0)),
    "an empty mask": ("NonZero", lambda x: paddle.masked_select(x, x > 0), floats(0, 3)),
    "a mask": ("NonZero", lambda x: paddle.masked_select(x, x > 0), floats(4, 3)),
    "the sign of NaN": ("IsNaN", paddle.sign, ODD),
    "a 0-D gelu": ("Unsqueeze", F.gelu, floats()),
    "one pixel's norm": ("Slice", F.instance_norm, floats(2, 3, 1, 1)),
    "more pixels' norm": ("Slice", F.instance_norm, floats(2, 3, 1, 2)),
    "a float64 norm": ("Sqrt", lambda x: F.layer_norm(x, [5]), floats(2, 5).astype("float64") / 100),
    "products that meet NaN": (
        "Abs",
        lambda x, places, factors: paddle.put_along_axis(x, places, factors, 1, "mul", broadcast=False),
        np.float32([[1, 2, 3, 4, 5, NAN, 7, 8, 9, 10]]),
        PLACES,
        FACTORS,
    ),
    "a NaN offset": ("IsNaN", deformed, floats(1, 2, 3, 3).astype("float64"), np.full((1, 8, 2, 2), NAN)),
}
