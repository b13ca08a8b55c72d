"""Each rewrite fires where it should and nowhere else, and either way the answer is Paddle's."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters.rewrites import stages
from tests.converters.rewrites.networks import (
    IMAGES,
    TOKENS,
    attend,
    conv,
    conv1d,
    deconv,
    gate,
    heads,
    linear,
    norm,
    rewritten,
    shuffle,
    w,
)
from tests.oracle import floats, weight


def feed_forward(x):
    y = F.layer_norm(x + linear(x, 8), 8, w(8), w(8, seed=1))
    return F.layer_norm(y + linear(F.gelu(linear(y, 12)), 8, seed=1), 8, w(8, seed=2), w(8, seed=3))


def fused_projection(x):
    qkv = F.linear(x, w(x.shape[2], 24)).reshape([-1, paddle.shape(x)[1], 3, 2, 4]).transpose([2, 0, 3, 1, 4])
    return (F.softmax(qkv[0] @ qkv[1].transpose([0, 1, 3, 2]) / 3) @ qkv[2]).transpose([0, 2, 1, 3])


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + paddle.tanh(0.7978845608 * (x + cubic * paddle.pow(x, 3))))


def shared(x):
    y = conv(x, 4, bias=False)
    return y * 3, y


def spelt_out_norm(x, axis=-1):
    centred = x - x.mean(axis, True)
    return centred / paddle.sqrt((centred**2).mean(axis, True) + 1e-5)


SIGNALS = [floats(2, 5, 8), floats(1, 5, 8)]

# Rule: (inputs, functions on which it fires, functions on which it must not).
RULES = {
    "recognize_hard_swish": (
        IMAGES,
        [lambda x: x * F.relu6(x + 3) / 6, lambda x: F.hardsigmoid(x) * x],
        [lambda x: x * F.relu6(x + 2) / 6, lambda x: x * F.hardsigmoid(x, 0.2), lambda x: x * F.hardsigmoid(-x)],
    ),
    "recognize_gelu": (
        TOKENS,
        [lambda x: x * 0.5 * (1 + paddle.erf(x / 2**0.5)), tanh_gelu],
        [lambda x: x * 0.5 * (1 + paddle.erf(x)), lambda x: tanh_gelu(x, 0.05)],
    ),
    "merge_residual_gate": (IMAGES, [lambda x: x + x * gate(x)], [lambda x: x + x * F.sigmoid(x)]),
    "square_as_product": (TOKENS, [lambda x: x**2], [lambda x: x**3, lambda x: x.astype("int64") ** 2]),
    "squeeze_later": (
        SIGNALS,
        [
            lambda x: norm(F.relu(conv1d(x, 6, 3))) * w(6, 1) + w(8),
            lambda x: paddle.concat([conv1d(x, 6), conv1d(x, 6, 3) * F.relu6(conv1d(x, 1))], axis=1),
        ],
        [lambda x: F.relu(x.unsqueeze(1).tanh().squeeze(1)), lambda x: x.unsqueeze(2).tanh().squeeze(2) + x],
    ),
    "read_before_squeeze": (
        SIGNALS,
        [lambda x: conv1d(conv1d(x, 20), 6), lambda x: conv1d(x, 20).mean(2), lambda x: conv1d(x, 6).mean(-1, True)],
        [lambda x: conv1d(x, 6).mean(1), lambda x: conv1d(x, 6).unsqueeze(3)],
    ),
    "merge_parallel_convs": (
        IMAGES,
        [
            lambda x: norm(conv(x, 4)) + norm(conv(x, 4, 3)) + norm(x),
            lambda x: conv(x, 6, 5, groups=2, stride=2) + conv(x, 6, 3, groups=2, stride=2),
            lambda x: x + conv(x, 4, 3, groups=2),
        ],
        [
            lambda x: conv(x, 4, 3) + conv(F.relu(x), 4),
            lambda x: conv(x, 4, 3, groups=2) + conv(x, 4),
            lambda x: conv(x, 4, 3, dilation=2, padding=2) + conv(x, 4, 3, seed=1),
            lambda x: conv(x, 4, 3, padding=[2, 0, 0, 2]) + x,
            lambda x: conv(x, 1, 3) + x,
            lambda x: conv(x, 4, 3, stride=16) + x,
        ],
    ),
    "widen_scalar": (TOKENS, [lambda x: 2 / (x[:, :, :1].abs() + 1)], [lambda x: x * 2, lambda x: x[:, :, :1] * w(8)]),
    "fold_into_previous_conv": (
        IMAGES,
        [lambda x: 2 - norm(conv(x, 6, 3)) / w(6, 1, 1), lambda x: norm(deconv(x, 6, 3, groups=2))],
        [shared, lambda x: w(6, 1, 1) / (conv(x, 6, bias=False).abs() + 1)],
    ),
    "fold_into_next_conv": (
        IMAGES,
        [
            lambda x: conv(norm(x), 6),
            lambda x: conv(x * 3 + 1, 4, 3, groups=4),
            lambda x: conv(norm(x), 6, 3, groups=2),
        ],
        [lambda x: conv(x + 1, 4, 3), lambda x: conv(x * weight(np.zeros((4, 1, 1), "f")) + 1, 4, 3)],
    ),
    "fold_into_previous_matmul": (
        TOKENS,
        [lambda x: F.linear(x, w(8, 6), w(6)) * w(6, seed=1) + 2],
        [lambda x: F.linear(x, w(8, 6), w(6)), lambda x: (x @ x.transpose([0, 2, 1])) * 2],
    ),
    "pool_before_affine": (
        IMAGES,
        [lambda x: F.avg_pool2d(norm(x), 2)],
        [lambda x: F.avg_pool2d(x + 1, 3, padding=1, exclusive=False), lambda x: F.max_pool2d(x * -1, 2)],
    ),
    "transposed_conv_by_phases": (
        IMAGES,
        [
            lambda x: deconv(x, 3, 3, 3),
            lambda x: F.conv2d_transpose(x, w(4, 3, 4, 4), stride=2, padding=1),
            lambda x: F.conv2d_transpose(x, w(4, 3, 3, 3), stride=2, padding=1, output_padding=1, groups=2),
            lambda x: F.conv2d_transpose(x, w(4, 3, 3, 2)),
        ],
        [lambda x: deconv(x, 3, 3, 2), lambda x: F.conv2d_transpose(x, w(4, 3, 2, 2), stride=[2, 1])],
    ),
    "recognize_layer_norm": (TOKENS, [spelt_out_norm], [lambda x: spelt_out_norm(x, axis=1)]),
    "labels_through_floats": (IMAGES, [lambda x: x.argmax(1)], [lambda x: x.argmax(2)]),
    "fold_into_layer_norm": (
        TOKENS,
        [lambda x: F.layer_norm(x, 8, w(8)) * w(8, seed=1) + w(8, seed=2)],
        [lambda x: F.layer_norm(x, 8, w(8)) * x],
    ),
    "pad_without_depth": (
        IMAGES,
        [lambda x: F.pad(x, [0, 1, 2, 0], value=3), lambda x: F.pad(x[:, :, 0], [2, 1], "reflect", data_format="NCL")],
        [lambda x: F.pad(x[:, :, :1].unsqueeze(2), [0, 0, 0, 1, 0, 0], data_format="NCDHW")[:, :, :, :1].squeeze(3)],
    ),
    "fold_padding_into_conv": (
        IMAGES,
        [lambda x: conv(F.pad(x, [0, 1, 2, 0]), 6, 3)],
        [lambda x: conv(F.pad(x, [0, 1, 2, 0], value=1), 6, 3), lambda x: conv(F.pad(x, [1] * 4, "reflect"), 6, 3)],
    ),
    "activate_before_spreading": (IMAGES, [lambda x: F.relu(deconv(x, 3))], [lambda x: F.softmax(deconv(x, 3), 1)]),
    "spread_once": (
        IMAGES,
        [lambda x: F.sigmoid(deconv(F.relu(deconv(x, 5)), 2))],
        [lambda x: deconv(F.relu(deconv(x, 5)), 20)],
    ),
    "zero_denormal_weights": (
        TOKENS,
        [lambda x: x @ weight(np.where(floats(8, 4) > 0, 1e-40, 1).astype("f"))],
        [lambda x: x @ weight(np.where(floats(8, 4) > 0, 0, 1e-30).astype("f"))],
    ),
    "channel_shuffle_as_gather": (IMAGES, [shuffle], [lambda x: shuffle(x, flipped=True)]),
    "merge_transposes": (
        TOKENS,
        [lambda x: x.transpose([1, 2, 0]).transpose([0, 2, 1])],
        [lambda x: F.softmax(x.transpose([1, 2, 0])).transpose([0, 2, 1])],
    ),
    "constant_reshape_target": (
        TOKENS,
        [lambda x: F.relu(x).reshape([paddle.shape(x)[0], paddle.shape(x)[1], 2, 4])],
        [lambda x: x.reshape([paddle.shape(x)[1], paddle.shape(x)[0], 2, 4])],
    ),
    "fuse_attention": (
        TOKENS,
        [lambda x: attend(*(heads(x, n) for n in range(3)), x[:, :, 0].unsqueeze([1, 2])), fused_projection],
        [
            lambda x: attend(heads(x, 0), heads(F.relu(x), 1), heads(x, 2)),
            lambda x: attend(*(heads(x, n) for n in range(3)), axis=2),
        ],
    ),
    "pick_token_early": (
        TOKENS,
        [
            lambda x: feed_forward(x)[:, 0],
            lambda x: (feed_forward(x) + x[:, :1] * x[0])[:, -1],
            lambda x: feed_forward(attend(*(heads(x, n) for n in range(3))).flatten(2))[:, :1],
        ],
        [
            lambda x: feed_forward(x)[:, 1],
            lambda x: feed_forward(x)[:, :, 0],
            lambda x: ((y := feed_forward(x))[:, 0], y),
            lambda x: F.softmax(feed_forward(x), 1)[:, 0],
            lambda x: (x @ x.transpose([0, 2, 1]))[:, 0],
        ],
    ),
    "pointwise_conv_as_matmul": (
        [*IMAGES, floats(0, 4, 6, 8)],
        [lambda x: conv(x, 6)],
        [lambda x: conv(x, 6, stride=2), lambda x: conv(x, 6, 3)],
    ),
    "check_ids_on_the_host": (
        [np.array([[1, 4, 0], [2, 2, 3]], "int32")],
        [lambda ids: F.embedding(ids, weight(floats(5, 8)))],
        [lambda ids: F.embedding(4 - ids, weight(floats(5, 8)))],
    ),
    "drop_idle_expand": (
        TOKENS,
        [lambda x: F.tanh(x).expand([paddle.shape(x)[0], -1, 8])],
        [lambda x: x[:, :1].expand([-1, paddle.shape(x)[1], 8]), lambda x: x.expand([1, -1, -1, 8])],
    ),
    "softmax_over_planes": (
        IMAGES,
        [lambda x: F.softmax(x * 60, 1), lambda x: F.softmax(x.transpose([1, 0, 2, 3]), 0)],
        [lambda x: F.softmax(x, -1)],
    ),
}


def rule_names():
    return {rule.name for stage in stages("cpu") + stages("gpu") if isinstance(stage, list) for rule in stage}


def test_every_rule_has_a_row():
    assert rule_names() == {*RULES, "softmax_without_flattening"}  # That one is for ONNX files, and tested on them.


@pytest.mark.parametrize(
    ("name", "fires", "index"),
    [(name, fires, k) for name, row in RULES.items() for fires in (True, False) for k in range(len(row[2 - fires]))],
)
def test_rule(name, fires, index, tmp_path):
    inputs, *functions = RULES[name]
    target, dynamic = (
        "gpu" if name in ("pointwise_conv_as_matmul", "fuse_attention", "check_ids_on_the_host") else "cpu",
        (0,) if inputs is SIGNALS else None,
    )
    counts, _ = rewritten(tmp_path, functions[not fires][index], inputs, target, dynamic)
    assert (name in counts) == fires
