import json

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import _C_ops

from converters.assembly.assembler import Blocked
from tests.oracle import case, check, export, floats, plain_graph

PLAIN = """relu relu6 sigmoid silu swish hardswish hardsigmoid hardtanh hardshrink softshrink softsign softplus
tanhshrink leaky_relu elu selu celu gelu mish log_sigmoid thresholded_relu softmax log_softmax""".split()  # noqa: SIM905


def elementwise(x):
    return [
        [getattr(F, name)(x) for name in PLAIN],
        [F.leaky_relu(x, slope) for slope in (0.3, 2.0, -0.5)],
        [F.celu(x, alpha) for alpha in (1.6, -40.0)],
        F.hardsigmoid(x, 0.3, 0.4),
        F.hardtanh(x, -0.3, 0.4),
        F.hardshrink(x, 2.0),
        F.softshrink(x, 2.0),
        F.softplus(x, 0.5, 1.5),
        F.softplus(x, 3),
        F.elu(x, 0.7),
        F.selu(x, 1.5, 2.0),
        F.gelu(x, approximate=True),
        F.thresholded_relu(x, -2.0, 0.5),
        F.rrelu(x.reshape([-1]), training=False),
        _C_ops.mish(x, 1.0),
        paddle.stanh(x, 0.5, 2.0),
        [F.dropout(x, 0.3, training=False, mode=mode) + 1 for mode in ("upscale_in_train", "downscale_in_infer")],
    ]


def along_axes(x):
    return [
        [(F.softmax(x, axis), F.log_softmax(x, axis)) for axis in (0, 1, -2)],
        [F.maxout(x, 2, axis) for axis in (1, -1)],
        _C_ops.swiglu(x, None),
        _C_ops.swiglu(x, x + 1),
    ]


def log_probabilities(x):
    p = F.softmax(x, 1)
    return p.log(), (p * p.log2()).sum(1), p.transpose([0, 2, 1, 3])[:, 1].log10(), p.mean(-1).log()


def prelu(x, slopes):
    return [
        F.prelu(x, slopes[0, 0, :1]),
        F.prelu(x, slopes[:, 0, 0]),
        F.prelu(x[:, :, 0, 0], slopes[:, 0, 0]),
        F.prelu(x, slopes[0, 0], data_format="NHWC"),
        _C_ops.prelu(x, slopes.unsqueeze(0), "NCHW", "element"),
    ]


def gumbel_softmax(x):
    """The noise cannot outweigh these logits."""
    peaked = (x == x.max(axis=1, keepdim=True)).astype(x.dtype) * 1000
    return F.gumbel_softmax(peaked, 0.5, axis=1), F.gumbel_softmax(peaked, hard=True, axis=1)


X, SLOPES = floats(2, 4, 3, 6, low=-7, high=7), floats(4, 3, 6)
EDGES = np.array([[-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6]], "float32")
INFINITE = np.array([[np.inf, -np.inf, np.nan, 1] * 8], "float32")
EMPTY = (floats(0, 4, 3, 6),)

CASES = [
    case("elementwise", elementwise, X[0, 0], dynamic="all", more=[(EDGES,), (EDGES * 30,), (floats(0, 3),)]),
    case("elementwise_0d", lambda x: [getattr(F, name)(x) for name in PLAIN], floats()),
    case("elementwise_float64", elementwise, floats(3, 20, low=-7, high=7, dtype="float64")),
    case("along_axes", along_axes, X, dynamic=(0, 2), more=[(X * 30,), EMPTY]),
    case("along_axes_float64", along_axes, X.astype("float64")),
    case("log_probabilities", log_probabilities, X, more=[(X * 30,), (np.where(X < -6, -1e4, X),)]),
    case("infinite", lambda x: (F.softshrink(x), F.thresholded_relu(x), F.sigmoid(x), F.silu(x)), INFINITE),
    case("infinite_log_sigmoid", F.log_sigmoid, INFINITE),
    case("prelu", prelu, X, SLOPES, dynamic=[(0,), ()]),
    case("prelu_float64", prelu, X.astype("float64"), SLOPES.astype("float64"), dynamic=[(0,), ()]),
    case("gumbel_softmax", gumbel_softmax, X),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


@pytest.mark.parametrize("function", [F.dropout, F.rrelu])
def test_training_mode_is_declined(tmp_path, function):
    program = export(tmp_path, function, X) / "inference.json"
    document = json.loads(program.read_text())
    for op in document["program"]["regions"][0]["blocks"][0]["ops"]:
        for attr in op["A"]:
            if attr["N"] == "is_test":  # Exporting switches it on.
                attr["AT"]["D"] = False
    program.write_text(json.dumps(document))
    with pytest.raises(Blocked, match="training mode"):
        plain_graph(tmp_path)
