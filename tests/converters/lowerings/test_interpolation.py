import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.oracle import case, check, export, floats, ints, legacy_op, plain_graph, session_for, since, weight

SCALES = [2, 3, 0.5, 0.7, 1.1, 1.7, 1 / 3]
MODES = {3: ["linear"], 4: ["nearest", "bilinear", "bicubic"], 5: ["nearest", "trilinear"]}


def resized(x, mode, **target):
    """One result for each way to align the samples."""
    alignments = [{}] if mode == "nearest" else [{}, {"align_corners": True}, {"align_mode": 1}]
    return [F.interpolate(x, mode=mode, **target, **alignment) for alignment in alignments]


def every_target(x):
    rank = x.ndim - 2
    targets = [{"scale_factor": scale} for scale in [*SCALES, [1.2, 2.5, 1][:rank]]]
    targets += [{"size": size[:rank]} for size in ([11, 4, 7], [1, 9, 1], [10, 14, 6], [5, 7, 3], [14, 46, 2])]
    layout = {1: "NCW", 2: "NCHW", 3: "NCDHW"}[rank]
    return [resized(x, mode, data_format=layout, **target) for mode in MODES[x.ndim] for target in targets]


def after_convolution(x):
    """ONNX Runtime runs these in its blocked layout, with other kernels."""
    x = F.conv2d(x, weight(floats(16, 2, 1, 1)))
    return [resized(x, mode, **target) for mode in MODES[4][:2] for target in ({"scale_factor": 3}, {"size": [10, 7]})]


def run_time_targets(x, size, scale):
    targets = [{"size": size}, {"size": [size[0], 6]}, {"scale_factor": scale}, {"size": paddle.shape(x)[2:] * 2}]
    return [resized(x, mode, **target) for mode in MODES[4] for target in targets]


def channels_last(x):
    targets = [{"scale_factor": 2}, {"size": [7, 3]}]
    return [resized(x, mode, data_format="NHWC", **target) for mode in MODES[4] for target in targets]


def nearest(x):
    return F.interpolate(x, scale_factor=2), F.interpolate(x, size=[3, 9])


def antialiased(x):
    targets = [{"size": [3, 4]}, {"size": [9, 3]}, {"size": [1, 2088]}, {"scale_factor": 0.7}]
    targets += [{"size": [5, 4], "align_corners": True}]
    return [F.interpolate(x, mode=mode, antialias=True, **target) for mode in MODES[4][1:] for target in targets]


def long_axes(x):
    """Each spatial axis in turn is long, so that a position's last digit is a visible part of a pixel."""
    rank, results = x.ndim - 2, []
    layout = {1: "NCW", 2: "NCHW", 3: "NCDHW"}[rank]
    for axis in range(rank):
        sizes = [[new if k == axis else 2 for k in range(rank)] for new in (2177, 1920)]
        targets = [{"scale_factor": 1.5}, {"scale_factor": 2}, *({"size": size} for size in sizes)]
        y = x.moveaxis(-1, 2 + axis)
        results += [resized(y, mode, data_format=layout, **target) for mode in MODES[x.ndim] for target in targets]
    return results


def legacy(x):
    def op(mode, **attrs):
        return legacy_op(f"{mode}_interp_v2", {"X": x}, interp_method=mode, **attrs)

    scales = [[scale] * 2 for scale in (2.0, 0.7, 1.5)]
    targets = [{"out_h": 9, "out_w": 4}, *({"scale": scale} for scale in scales)]
    return [
        op(mode, align_corners=corners, **target)
        for mode in MODES[4][:2]
        for corners in (True, False)
        for target in targets
    ]


X, FREE = floats(2, 2, 5, 7), (0, 2, 3)
OTHERS = [(floats(1, 2, 10, 3),), (floats(1, 2, 4, 26),)]


def targets(height, width, *scales):
    return np.array([height, width], "int32"), np.array(scales, "float32")


CASES = [
    case("images", every_target, X, more=[(floats(0, 2, 5, 7),)]),
    case("images_dynamic", every_target, X, dynamic=FREE, more=OTHERS),
    case("images_float64", every_target, X.astype("float64")),
    case("volumes_float64", every_target, floats(1, 1, 5, 7, 3, dtype="float64")),
    case("rows_float64", every_target, floats(1, 2, 30, dtype="float64")),
    case("rows", every_target, floats(2, 2, 10), dynamic=(0, 2), more=[(floats(1, 2, 5),)]),
    case("volumes", every_target, floats(1, 2, 5, 7, 3), dynamic=(0, 2, 3, 4), more=[(floats(2, 2, 3, 4, 10),)]),
    case(
        "run_time",
        run_time_targets,
        X,
        *targets(8, 3, 1.5, 0.7),
        dynamic=[FREE, (), ()],
        more=[(X, *targets(1, 7, 1.1, 1.1))],
    ),
    case("after_convolution", after_convolution, X),
    case("channels_last", channels_last, X, dynamic=(0, 1, 2)),
    case("integers", nearest, ints(1, 2, 4, 4, high=2**62)),
    case("bytes", nearest, ints(1, 2, 4, 4, high=255, dtype="uint8")),
    case(
        "blended_bytes",
        lambda x: resized(x, "bilinear", size=[3, 3]),
        ints(1, 1, 4, 4, dtype="uint8"),
        declines="truncates",
    ),
    case("antialias", antialiased, X, dynamic=FREE, more=[(floats(1, 2, 4, 3841),)], marks=since(3, 3)),
    case("antialias_float64", antialiased, X.astype("float64"), marks=since(3, 3)),
    case("long_row", long_axes, floats(1, 1, 3841)),
    case("long_image", long_axes, floats(1, 1, 2, 3841)),
    case("long_volume", long_axes, floats(1, 1, 2, 2, 3841)),
    case("long_image_dynamic", long_axes, X, dynamic=FREE, more=[(floats(1, 2, 2, n),) for n in (3840, 3841, 70001)]),
    case("legacy_v2", legacy, X, dynamic=FREE, more=OTHERS, legacy=True),
    case("legacy_v2_static", legacy, *OTHERS[0], legacy=True),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


@pytest.mark.parametrize(
    "target, dynamic, kinds",
    [
        ({"scale_factor": 2}, FREE, {"Resize"}),
        ({"size": [9, 1000]}, (0,), {"Resize"}),
        ({"size": [9, 999]}, (0,), {"Sum"}),
        ({"size": [9, 999]}, FREE, {"If"}),
    ],
)
def test_one_resize_where_it_is_accurate(tmp_path, target, dynamic, kinds):
    export(tmp_path, lambda x: F.interpolate(x, mode="bilinear", **target), floats(1, 1, 5, 500), dynamic=dynamic)
    assert {node.op_type for node in plain_graph(tmp_path)} & {"Resize", "Sum", "If"} == kinds


def test_channels_last_needs_a_channel(tmp_path):
    export(tmp_path, lambda x: F.interpolate(x, scale_factor=2, data_format="NHWC"), X, dynamic="all")
    with pytest.raises(Fail, match="check: "):
        session_for(plain_graph(tmp_path)).run(None, {"x0": X[..., :0]})


def scaled(scale):
    return lambda x: legacy_op("nearest_interp_v2", {"X": x}, interp_method="nearest", scale=[scale] * 2)


TEN_ROWS = floats(1, 2, 10, 3)


@pytest.mark.parametrize("row", [case("1.5", scaled(1.5), TEN_ROWS, dynamic=FREE, more=[(TEN_ROWS[:0],)], legacy=True)])
def test_an_empty_batch_has_paddles_shape(row):
    check(row)


@since(3, 3, "its kernels round as it infers")
@pytest.mark.parametrize("dynamic", [(0,), FREE])
def test_an_empty_batch_fails_where_paddle_misshapes_it(tmp_path, dynamic):
    """Paddle makes 10 x 0.7 rows 6, but 7 if the batch is empty."""
    session = session_for(plain_graph(export(tmp_path, scaled(0.7), TEN_ROWS, dynamic=dynamic, legacy=True)))
    assert session.run(None, {"x0": TEN_ROWS})[0].shape == (1, 2, 6, 2)
    with pytest.raises(Fail, match="check: "):
        session.run(None, {"x0": TEN_ROWS[:0]})
