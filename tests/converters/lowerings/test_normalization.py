import json

import numpy as np
import paddle.nn.functional as F
import pytest
from paddle import _C_ops

from converters.paddle_model.program import tagged
from tests.oracle import (
    assert_same,
    case,
    check,
    export,
    floats,
    legacy_op,
    paddle_outputs,
    plain_graph,
    session_for,
    since,
    weight,
)


def parameters(x, count, *shape):
    dtype = x.dtype.name.lower().replace("fp", "float")
    return [weight(floats(*shape, low=0.5, dtype=dtype, seed=seed)) for seed in range(count)]


def batch(x):
    stats, last = parameters(x, 4, 4), x.transpose([0, 2, 3, 1])
    return [
        F.batch_norm(x, *stats, epsilon=0.1),
        F.batch_norm(x, *stats[:2]),
        F.batch_norm(x[:, :, 0, 0], *stats, data_format="NC"),
        F.batch_norm(last, *stats, data_format="NHWC"),
        F.batch_norm(last[:, 0], *stats, data_format="NLC"),
    ]


def batch_statistics(x):
    return F.batch_norm(x, *parameters(x, 4, 4), use_global_stats=False)


def per_sample(x):
    scale, bias = parameters(x, 2, 4)
    return [
        F.group_norm(x, 2, 0.5, scale, bias),
        F.group_norm(x[:, :, 0], 4, weight=scale, data_format="NCL"),
        F.group_norm(x[:, :, 0, 0], 2, bias=bias),
        F.group_norm(x.transpose([0, 2, 3, 1]), 2, 1e-5, scale, bias, "NHWC"),
        F.instance_norm(x, weight=scale, bias=bias, eps=0.1),
        F.instance_norm(x[:, :, 0]),
    ]


def layer(x):
    scale, bias = parameters(x, 2, 15)
    return [
        F.layer_norm(x / 30, [3, 5], scale, bias, 1e-3),
        F.layer_norm(x, [3, 5], None, bias),
        F.layer_norm(x, 5, *parameters(x, 1, 5)),
        F.layer_norm(x + 100, 5),
    ]


def spectral(x):
    return [_C_ops.spectral_norm(x, *parameters(x, 1, 4), *parameters(x, 1, 30), 1, trips, 1e-12) for trips in (0, 2)]


def fused_rms(x):
    scale, shift, bias = parameters(x, 3, 16)
    return _C_ops.fused_rms_norm_quant(x, bias, x * x, scale, shift, 0.1, 1, -1.0, 0, 0.0, 0.0)[:2]


def legacy(x):
    scale, bias = parameters(x, 2, 4)
    two = {"dtypes": ["float32"] * 2}
    return [
        [legacy_op("affine_channel", {"X": x, "Scale": scale, "Bias": bias}, data_layout=layout) for layout in LAYOUTS],
        [
            legacy_op("lrn", {"X": x}, ["Out", "MidOut"], **two, n=3, alpha=0.1, data_format=layout)[0]
            for layout in LAYOUTS
        ],
    ]


X, FREE, LAYOUTS = floats(2, 4, 3, 5), (0, 2, 3), ("NCHW", "NHWC", "AnyLayout")
OTHERS, EMPTY = [(floats(1, 4, 6, 2),)], (floats(0, 4, 3, 5),)

CASES = [
    case("batch", batch, X, dynamic=FREE, more=[*OTHERS, EMPTY]),
    case("batch_float64", batch, X.astype("float64")),
    case("batch_statistics", batch_statistics, X),
    case("per_sample", per_sample, X, dynamic=FREE, more=[*OTHERS, EMPTY]),
    case("per_sample_float64", per_sample, X.astype("float64")),
    case("layer", layer, X, more=[EMPTY]),
    case("layer_float64", layer, X.astype("float64")),
    case("l2", lambda x: _C_ops.norm(x, 1, 0.1, False)[0], X),
    case("spectral", spectral, X, dynamic=()),
    case("fused_rms", fused_rms, floats(3, 16), marks=since(3, 3)),
    case("legacy", legacy, floats(2, 4, 3, 4), legacy=True),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_sync_batch_norm_is_batch_norm(tmp_path):
    """Paddle has no CPU kernel for it."""
    export(tmp_path, batch, X)
    want = paddle_outputs(tmp_path, {"x0": X})
    program = tmp_path / "inference.json"
    assert '"1.batch_norm_"' in program.read_text()
    program.write_text(program.read_text().replace('"1.batch_norm_"', '"1.sync_batch_norm_"'))
    assert_same(session_for(plain_graph(tmp_path)).run(None, {"x0": X}), want)


def test_rms_norm(tmp_path):
    """A CPU build of Paddle can neither export nor run it, so a saved layer_norm is edited into one."""
    scale = floats(3, 5)
    program = export(tmp_path, lambda x: F.layer_norm(x, [3, 5], weight(scale.ravel())), X) / "inference.json"
    document = json.loads(program.read_text())
    (op,) = (op for op in document["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] == "1.layer_norm")
    shape, epsilon = tagged("0.a_i64", [3, 5]), tagged("0.a_f64", 0.1)
    attrs = [{"N": "normalized_shape", "AT": shape}, {"N": "epsilon", "AT": epsilon}]
    op.update({"#": "1.rms_norm", "I": op["I"][:2], "A": attrs})
    program.write_text(json.dumps(document))
    want = X / np.sqrt((X * X).mean(axis=(2, 3), keepdims=True) + 0.1) * scale
    assert_same(session_for(plain_graph(tmp_path)).run(None, {"x0": X}), [want])
