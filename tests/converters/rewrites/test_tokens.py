"""Linear layers run as convolutions where that pays, and the answer is Paddle's."""

import paddle
import paddle.nn.functional as F
import pytest

from tests.converters.rewrites.networks import IMAGES, blocked_kernels, conv, count, linear, rewritten, w
from tests.oracle import floats, session_for

pytestmark = blocked_kernels

WIDE = [floats(2, 5, 70), floats(1, 13, 70)]


def twice(x):
    weight = w(70, 70)
    return x @ weight @ weight


def stage(x):
    tokens = F.layer_norm(conv(x, 20).flatten(2).transpose([0, 2, 1]), 20)
    return tokens.reshape([0, paddle.shape(x)[2], paddle.shape(x)[3], 20]).transpose([0, 3, 1, 2])


def normalized(x):
    return F.layer_norm(x, x.shape[-1], w(x.shape[-1]), w(x.shape[-1], seed=1))


def convnext_block(x):
    y = normalized(conv(x := conv(x, 48), 48, 3, groups=48).transpose([0, 2, 3, 1]))
    return x + (linear(F.gelu(linear(y, 80)), 48) * w(48)).transpose([0, 3, 1, 2])


def mix_block(x):
    """SegFormer's, with a convolution inside the feed-forward layer."""
    tokens = conv(x, 32).flatten(2).transpose([0, 2, 1])
    hidden = (
        linear(normalized(tokens), 48).transpose([0, 2, 1]).reshape([0, 48, paddle.shape(x)[2], paddle.shape(x)[3]])
    )
    return normalized(tokens + linear(conv(hidden, 48, 3, groups=48).flatten(2).transpose([0, 2, 1]), 32))


def tokens_of(x, channels=32, **options):
    return conv(x, channels, **options).flatten(2).transpose([0, 2, 1])


def sized_by_the_middle(x):
    hidden = linear(x, 90)
    return linear(F.relu(hidden), 66), paddle.shape(hidden)


# Name: (function, inputs, products that remain, times that the blocked layout is left).
CASES = {
    "feed_forward": (lambda x: linear(F.gelu(linear(x, 130)), 70) + x, WIDE, 0, 1),
    "gated": (lambda x: linear(F.gelu(linear(x, 96)) * linear(x, 96, seed=1), 8), WIDE, 0, 1),
    "scaled": (lambda x: linear(2 - F.relu6(linear(x, 96)) * w(96), 8), WIDE, 0, 1),
    "shape_of_a_hidden_layer": (sized_by_the_middle, WIDE, 0, 1),
    "layer_read_only_for_its_shape": (lambda x: (paddle.shape(linear(x, 64)), linear(x, 66)), WIDE, 0, 1),
    "matrix": (lambda x: linear(x[:, 0], 64), WIDE, 0, 1),
    "bias_by_position": (lambda x: linear(linear(x[:, :1].tile([1, 64, 1]), 64) + w(64, 1), 64), WIDE, 0, 2),
    "from_a_flat_map": (lambda x: linear(conv(x, 20).flatten(2).transpose([0, 2, 1]), 6), IMAGES, 0, 1),
    "from_an_activated_map": (
        lambda x: linear(F.gelu(conv(x, 20) + conv(x, 20, 3)).flatten(2).transpose([0, 2, 1]), 6),
        IMAGES,
        0,
        1,
    ),
    "from_a_stage_of_tokens": (lambda x: linear(stage(x).flatten(2).transpose([0, 2, 1]), 6), IMAGES, 0, 2),
    "from_channels_last": (lambda x: linear(conv(x, 20).transpose([0, 2, 3, 1]), 6), IMAGES, 0, 1),
    "batch_joined_to_pixels": (
        lambda x: linear(conv(x, 20).reshape([1, 20, -1]).transpose([0, 2, 1]), 6),
        IMAGES,
        1,
        1,
    ),
    "convnext_block": (convnext_block, IMAGES, 0, 1),
    "mix_block": (mix_block, IMAGES, 0, 1),
    "norm_of_a_large_mean": (lambda x: F.layer_norm(tokens_of(x, 64) + 30, 64), IMAGES, 0, 1),
    "norm_over_two_axes": (
        lambda x: F.layer_norm(tokens_of(x, 16, stride=16).reshape([0, 1, 16]), [1, 16]),
        IMAGES,
        0,
        1,
    ),
    "one_token_broadcasts": (lambda x: linear(tokens_of(x) * tokens_of(x[:1], stride=16), 8), IMAGES, 0, 1),
    "joins_a_map": (lambda x: (y := tokens_of(x)) + linear(F.softmax(y), 32), IMAGES, 0, 2),
    "rows_become_images": (
        lambda x: conv(tokens_of(x).reshape([-1, 2, 2, 32]).transpose([0, 3, 1, 2]), 6, 3),
        IMAGES,
        0,
        2,
    ),
    "narrow": (lambda x: linear(x, 8), WIDE, 1, 0),
    "shared_weight": (twice, WIDE, 2, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_linear_layers(name, tmp_path):
    function, inputs, products, exits = CASES[name]
    _, graph = rewritten(tmp_path, function, inputs)
    assert (count(graph, "MatMul") + count(graph, "Gemm"), count(graph, "ReorderOutput")) == (products, exits)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_tokens(shape, tmp_path):
    _, graph = rewritten(tmp_path, CASES["feed_forward"][0], WIDE)
    assert session_for(graph).run(None, {"x0": floats(*shape, 70)})[0].shape == (*shape, 70)


def test_a_map_with_no_pixels(tmp_path):
    maps = [floats(2, 64, 2, 3), floats(2, 64, 0, 3)]
    _, graph = rewritten(tmp_path, lambda x: linear(F.relu(x).flatten(2).transpose([0, 2, 1]), 64), maps)
    assert count(graph, "Conv") == 1


def test_an_empty_batch_of_maps(tmp_path):
    functions = [CASES[name][0] for name in ("convnext_block", "mix_block", "joins_a_map")]
    _, graph = rewritten(tmp_path, lambda x: [function(x) for function in functions], IMAGES)
    results = session_for(graph).run(None, {"x0": IMAGES[0][:0]})
    assert [result.shape for result in results] == [(0, 48, 6, 8), (0, 48, 32), (0, 48, 32)]
