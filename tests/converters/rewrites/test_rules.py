"""Each rewrite fires where it should and nowhere else, and either way the answer is Paddle's."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters import graphs
from converters.rewrites import rewrite, stages
from converters.rewrites.blocked.machine import block_size
from tests.oracle import assert_same, export, floats, paddle_outputs, plain_graph, session_for, weight

IMAGES = [floats(2, 4, 6, 8), floats(1, 4, 10, 4)]
TOKENS = [floats(2, 5, 8), floats(1, 3, 8)]
blocked_kernels = pytest.mark.skipif(not block_size(), reason="this processor has no blocked kernels")


def w(*shape, seed=0):
    return weight(floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]))))


def conv(x, outputs, size=1, groups=1, bias=True, seed=0, **options):
    kernel = w(outputs, x.shape[1] // groups, size, size, seed=seed)
    return F.conv2d(x, kernel, w(outputs) if bias else None, groups=groups, **{"padding": size // 2} | options)


def deconv(x, outputs, size=2, stride=2, groups=1):
    return F.conv2d_transpose(x, w(x.shape[1], outputs // groups, size, size), w(outputs), stride=stride, groups=groups)


def norm(x):
    mean, variance = w(x.shape[1]), weight(floats(x.shape[1], low=0.5))
    return F.batch_norm(x, mean, variance, w(x.shape[1], seed=1), w(x.shape[1], seed=2))


def gate(x):
    return F.hardsigmoid(conv(F.relu(conv(F.adaptive_avg_pool2d(x, 1), 3)), x.shape[1]))


def up(x, factor=2, mode="nearest"):
    return F.interpolate(x, scale_factor=factor, mode=mode)


def shuffle(x, flipped=False):
    height, width = paddle.shape(x)[2], paddle.shape(x)[3]
    grouped = x.reshape([0, 2, x.shape[1] // 2, height, width]).transpose([0, 2, 1, 3, 4])
    return grouped.reshape([0, x.shape[1], *((width, height) if flipped else (height, width))])


def heads(x, seed):
    return F.linear(x, w(8, 8, seed=seed), w(8, seed=seed)).reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3])


def attend(q, k, v, mask=0.0, axis=-1):
    return (F.softmax(paddle.matmul(q * 0.5, k, transpose_y=True) + mask, axis) @ v).transpose([0, 2, 1, 3])


def fused_projection(x):
    qkv = F.linear(x, w(8, 24)).reshape([-1, paddle.shape(x)[1], 3, 2, 4]).transpose([2, 0, 3, 1, 4])
    return (F.softmax(qkv[0] @ qkv[1].transpose([0, 1, 3, 2]) / 3) @ qkv[2]).transpose([0, 2, 1, 3])


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + paddle.tanh(0.7978845608 * (x + cubic * paddle.pow(x, 3))))


def shared(x):
    y = conv(x, 4, bias=False)
    return y * 3, y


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
    "transposed_conv_as_pointwise": (IMAGES, [lambda x: deconv(x, 3, 3, 3)], [lambda x: deconv(x, 3, 3, 2)]),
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
    "pointwise_conv_as_matmul": (
        IMAGES,
        [lambda x: conv(x, 6)],
        [lambda x: conv(x, 6, stride=2), lambda x: conv(x, 6, 3)],
    ),
    "softmax_over_planes": (IMAGES, [lambda x: F.softmax(x * 60, 1)], [lambda x: F.softmax(x, -1)]),
    "linear_as_gemm": (TOKENS, [lambda x: F.linear(x, w(8, 6), w(6))], [lambda x: x @ w(8, 8) + x]),
}


def rewritten(tmp_path, function, inputs, target="cpu"):
    """The counts and the graph, once it has given Paddle's answer on every input."""
    export(tmp_path, function, inputs[0], dynamic=(0, 2, 3) if inputs[0].ndim == 4 else (0, 1))
    graph = plain_graph(tmp_path)
    counts = rewrite(graph, target)
    session = session_for(graph)
    for x in inputs:
        assert_same(session.run(None, {"x0": x}), paddle_outputs(tmp_path, {"x0": x}))
    return counts, graph


def test_every_rule_has_a_row():
    assert {rule.name for stage in stages("cpu") + stages("gpu") for rule in stage} == set(RULES)


@pytest.mark.parametrize(
    ("name", "fires", "index"),
    [(name, fires, k) for name, row in RULES.items() for fires in (True, False) for k in range(len(row[2 - fires]))],
)
def test_rule(name, fires, index, tmp_path):
    inputs, *functions = RULES[name]
    counts, _ = rewritten(tmp_path, functions[not fires][index], inputs, "gpu" if "as_matmul" in name else "cpu")
    assert (name in counts) == fires


def stem(x, channels=40, seed=0):
    return F.relu(conv(x, channels, seed=seed))


def shuffle_unit(x):
    kept, changed = paddle.split(x, 2, axis=1)
    return shuffle(paddle.concat([kept, F.relu(conv(changed, changed.shape[1], 3, groups=changed.shape[1]))], axis=1))


def pyramid_level(x):
    lateral = conv(stem(x, 6), 40, bias=False)
    return lateral + lateral * gate(lateral) + up(F.max_pool2d(stem(x), 2))


# Between two convolutions, each of these stays blocked.
STAYS_BLOCKED = {
    "affine": lambda x: F.hardswish(norm(stem(x, 18)) * 2) + 1,
    "residual": lambda x: F.relu(conv(stem(x), 40, 3) + stem(x, seed=1)),
    "broadcast": lambda x: stem(x) - F.adaptive_max_pool2d(stem(x, seed=1), 1) + F.adaptive_avg_pool2d(stem(x), 1),
    "gate": lambda x: (lambda y: y * gate(y))(stem(x)),
    "swish": lambda x: F.gelu(F.swish(conv(x, 20))),
    "pools": lambda x: F.avg_pool2d(F.max_pool2d(stem(x), 3, 2, 1), 3, 1, 1),
    "ceil_pool": lambda x: F.avg_pool2d(F.max_pool2d(stem(x), 3, 2, ceil_mode=True, padding=1), 2, ceil_mode=True),
    "bilinear": lambda x: up(stem(x), 2, "bilinear"),
    "concat": lambda x: conv(paddle.concat([stem(x, 5), stem(x, 18)], axis=1), 23, 3, groups=23, stride=2),
    "slice": lambda x: stem(x)[:, 35:2:-2],
    "shuffle": lambda x: shuffle_unit(shuffle_unit(stem(x, 44))),
    "groups": lambda x: conv(stem(x, 32), 64, 3, groups=8, dilation=2, padding=2),
    "upsampled": lambda x: up(stem(x), 4),
    "joined_levels": lambda x: paddle.concat([up(F.avg_pool2d(stem(x), 2)), stem(x, 5)], axis=1),
    "pyramid_level": pyramid_level,
}
LEAVES = {
    "channel_softmax": lambda x: F.softmax(stem(x), 1),
    "division": lambda x: stem(x) / (stem(x, seed=1) + 1),
    "channel_multiplier": lambda x: conv(stem(x, 20), 60, 3, groups=20),
    "spatial_gate": lambda x: stem(x) * F.sigmoid(conv(x, 1)),
}


@blocked_kernels
@pytest.mark.parametrize("name", [*STAYS_BLOCKED, *LEAVES])
def test_blocked_layout(name, tmp_path):
    middle = (STAYS_BLOCKED | LEAVES)[name]
    _, graph = rewritten(
        tmp_path, lambda x: conv(middle(x), 7, 3), [*IMAGES, floats(3, 4, 2, 2)][: 2 + ("pool" not in name)]
    )
    graphs.prune(graph)
    assert (sum(node.op_type == "ReorderOutput" for node in graph) == 1) == (name in STAYS_BLOCKED)


@blocked_kernels
@pytest.mark.parametrize(
    ("factor", "mode", "halved"), [(2, "nearest", True), (3, "nearest", False), (2, "bilinear", False)]
)
def test_a_convolution_moves_before_an_even_nearest_upsampling(factor, mode, halved, tmp_path):
    _, graph = rewritten(tmp_path, lambda x: conv(up(stem(x), factor, mode), 7, 3), IMAGES)
    assert all(node.op_type != "Upsample" for node in graph) == halved


@pytest.mark.parametrize("target", ["portable", "gpu"])
def test_other_targets_get_nothing_blocked(target, tmp_path):
    _, graph = rewritten(tmp_path, lambda x: conv(pyramid_level(x), 7, 3), IMAGES, target)
    assert {node.domain for node in graph.all_nodes()} == {""}
