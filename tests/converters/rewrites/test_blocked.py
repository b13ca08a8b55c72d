"""Feature maps stay in the blocked layout where they can, and the answer is Paddle's."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters import graphs
from tests.converters.rewrites.networks import (
    IMAGES,
    blocked_kernels,
    conv,
    count,
    deconv,
    gate,
    norm,
    rewritten,
    shuffle,
    stem,
    up,
)
from tests.oracle import floats, session_for


def shuffle_unit(x):
    kept, changed = paddle.split(x, 2, axis=1)
    return shuffle(paddle.concat([kept, F.relu(conv(changed, changed.shape[1], 3, groups=changed.shape[1]))], axis=1))


def pyramid_level(x):
    lateral = conv(stem(x, 6), 40, bias=False)
    return lateral + lateral * gate(lateral) + up(F.max_pool2d(stem(x), 2))


def resized(x, **options):
    return F.interpolate(x, mode="bilinear", **options)


def spatial_attention(x):
    y = conv(x, 48)
    return y * F.tanh(conv(paddle.concat([y.mean(1, keepdim=True), y.max(1, keepdim=True)], axis=1), 1, 3))


def channel_norm(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / paddle.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)


def ghost(x):
    half = conv(stem(x), 12)
    return paddle.concat([half, conv(half, 12, 3, groups=12)], axis=1) + conv(stem(x, seed=1), 24)


# Between two convolutions, each of these stays blocked.
STAYS_BLOCKED = {
    "affine": lambda x: F.hardswish(norm(stem(x, 18)) * 2) + 1,
    "residual": lambda x: F.relu(conv(stem(x), 40, 3) + stem(x, seed=1)),
    "broadcast": lambda x: stem(x) - F.adaptive_max_pool2d(stem(x, seed=1), 1) + F.adaptive_avg_pool2d(stem(x), 1),
    "gate": lambda x: (lambda y: y * gate(y))(stem(x)),
    "activations": lambda x: F.gelu(F.tanh(conv(x, 20))),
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
    "leaky": lambda x: F.leaky_relu(conv(x, 20), 0.3),
    "spatial_gate": lambda x: F.tanh(conv(x, 1)) - stem(x) * F.tanh(conv(x, 1, seed=1)),
    "spatial_attention": spatial_attention,
    "channel_sum": lambda x: stem(x).sum(1, keepdim=True),
    "wide_channel_mean": lambda x: (y := shuffle(stem(x, 70))) - y.mean(1, keepdim=True),
    "channel_norm": lambda x: channel_norm(conv(x, 48)),
    "mean_as_gate": lambda x: (y := stem(x)) * F.sigmoid(conv(y.mean([2, 3], keepdim=True), 40)),
    "ghost": ghost,
    "resize_to_size": lambda x: (
        resized(stem(x), size=[5, 7]) + resized(stem(x, seed=1), size=[5, 7], align_corners=True)
    ),
    "resize_one_axis": lambda x: resized(stem(x), scale_factor=[1, 1.5]),
    "resize_to_a_row": lambda x: resized(stem(x), size=[1, 9]),
    "resize_like_another": lambda x: (y := stem(x)) + resized(conv(x, 40, 3, stride=2), size=paddle.shape(y)[2:]),
    "deconvolution": lambda x: deconv(F.relu(deconv(stem(x), 32)), 16, 3, 3),
}
LEAVES = {
    "channel_softmax": lambda x: F.softmax(stem(x), 1),
    "division": lambda x: stem(x) / (stem(x, seed=1) + 1),
    "norm_with_filler": lambda x: channel_norm(conv(x, 20)),
    "root_of_a_map": lambda x: paddle.sqrt(stem(x) + 1),
    "channel_multiplier": lambda x: conv(stem(x, 20), 60, 3, groups=20),
    "maximum_with_filler": lambda x: stem(x, 20).max(1, keepdim=True),
    "mean_over_rows": lambda x: stem(x).mean(2, keepdim=True),
    "narrow_resize": lambda x: resized(stem(x, 3), size=[5, 7]),
    "narrow_deconvolution": lambda x: deconv(stem(x), 6),
}


@blocked_kernels
@pytest.mark.parametrize("name", [*STAYS_BLOCKED, *LEAVES])
def test_blocked_layout(name, tmp_path):
    middle = (STAYS_BLOCKED | LEAVES)[name]
    _, graph = rewritten(
        tmp_path, lambda x: conv(middle(x), 7, 3), [*IMAGES, floats(3, 4, 2, 2)][: 2 + ("pool" not in name)]
    )
    graphs.prune(graph)
    exits = [node for node in graph if node.op_type == "ReorderOutput" and node.attributes["channels"].value > 1]
    assert (len(exits) == 1) == (name in STAYS_BLOCKED)


@blocked_kernels
@pytest.mark.parametrize(
    ("factor", "mode", "halved"), [(2, "nearest", True), (3, "nearest", False), (2, "bilinear", False)]
)
def test_a_convolution_moves_before_an_even_nearest_upsampling(factor, mode, halved, tmp_path):
    _, graph = rewritten(tmp_path, lambda x: conv(up(stem(x), factor, mode), 7, 3), IMAGES)
    assert all(node.op_type != "Upsample" for node in graph) == halved


@blocked_kernels
def test_an_empty_batch(tmp_path):
    middles = [STAYS_BLOCKED[name] for name in ("spatial_attention", "gate", "shuffle", "deconvolution", "pools")]
    _, graph = rewritten(tmp_path, lambda x: [conv(middle(x), 7, 3) for middle in middles], [IMAGES[0], IMAGES[0][:0]])
    assert count(graph, "MaxPool") == 2


def gated_lateral(x, seed=0):
    lateral = conv(stem(x, 6), 64, bias=False, seed=seed)
    return lateral * gate(lateral)


@blocked_kernels
@pytest.mark.parametrize(
    "other", [lambda y: up(conv(y, 64, 3, stride=2)), lambda y: gated_lateral(y, seed=1)], ids=["upsampled", "gated"]
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_sum_convolved_by_parts_still_broadcasts(other, batch, tmp_path):
    sides = [((6, 8), (6, 8)), ((1, 1), (2, 2)), ((1, 8), (6, 8)), ((2, 2), (1, 1))]
    inputs = [(floats(batch, 4, *one), floats(batch, 4, *two, seed=1)) for one, two in sides]
    _, graph = rewritten(tmp_path, lambda x, y: conv(gated_lateral(x) + other(y), 7, 3), inputs, dynamic=(2, 3))
    assert count(graph.all_nodes(), "Expand") and not count(graph, "Upsample")


@pytest.mark.parametrize("target", ["portable", "gpu"])
def test_other_targets_get_nothing_blocked(target, tmp_path):
    _, graph = rewritten(tmp_path, lambda x: conv(pyramid_level(x), 7, 3), IMAGES, target)
    assert {node.domain for node in graph.all_nodes()} == {""}


@blocked_kernels
def test_the_mean_of_a_large_even_map_does_not_drift(tmp_path):
    _, graph = rewritten(tmp_path, lambda x: stem(x, 16).mean([2, 3]), [*IMAGES, IMAGES[0][:0]])
    session = session_for(graph)
    small, large = (session.run(None, {"x0": np.full((1, 4, side, side), 0.7, "f")})[0] for side in (1, 1000))
    assert not count(graph, "ReduceMean")
    np.testing.assert_allclose(large, small, rtol=5e-5)
