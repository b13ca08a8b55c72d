"""Attention gives Paddle's answer in each of its forms, whatever broadcasts against what."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.converters.rewrites.networks import attend, blocked_kernels, count, heads, linear, rewritten, w
from tests.oracle import floats, since

MASKED = [(0, 1), (0, 1, 2, 3)]


@pytest.mark.parametrize(
    ("features", "form"),
    [(8, "fuse_attention"), pytest.param(64, "project_heads_by_convolution", marks=blocked_kernels)],
)
def test_masks_broadcast_both_ways(features, form, tmp_path):
    causal = np.triu(np.full((1, 1, 5, 5), -np.inf, "f"), 1)
    masks = {(2, 5): [floats(2, 1, 1, 5), floats(1, 2, 5, 1), causal], (1, 5): [floats(3, 1, 1, 5)]}
    masks[1, 1] = [floats(1, 1, 4, 1)]
    inputs = [(floats(*rows, features), mask) for rows in masks for mask in masks[rows]]
    counts, _ = rewritten(
        tmp_path, lambda x, mask: attend(*(heads(x, n) for n in range(3)), mask), inputs, dynamic=MASKED
    )
    assert counts[form] == 1


def test_a_mask_with_more_heads_than_the_scores(tmp_path):
    def attention(x, mask):
        return attend(*(linear(x, 4, seed).reshape([0, 0, 1, 4]).transpose([0, 2, 1, 3]) for seed in range(3)), mask)

    counts, _ = rewritten(tmp_path, attention, [(floats(2, 5, 8), floats(2, 3, 5, 5))], dynamic=MASKED)
    assert "fuse_attention" not in counts


@blocked_kernels
def test_long_attention_goes_tile_by_tile(tmp_path):
    def attention(x, y):
        return F.softmax(paddle.matmul(heads(x, 0), heads(y, 1), transpose_y=True) / 2) @ heads(y, 2)

    sizes = [((2, 3), (2, 5)), ((2, 3), (1, 5)), ((2, 800), (2, 700)), ((1, 800), (2, 700))]
    _, graph = rewritten(tmp_path, attention, [(floats(*queries, 8), floats(*keys, 8)) for queries, keys in sizes])
    assert count(graph.all_nodes(), "MultiHeadAttention") == 1


def by_window(scores):
    """Swin's: a bias for each head, and a mask for each of two windows."""
    return ((w(2, 4, 4) + scores).reshape([-1, 2, 2, 4, 4]) + w(2, 1, 4, 4)).reshape([-1, 2, 4, 4])


def causal(scores):
    return paddle.masked_fill(scores, paddle.triu(paddle.ones([4, 4]), 1) > 0, -1e4)


@blocked_kernels
@pytest.mark.parametrize(
    ("adjust", "fires"), [(by_window, True), pytest.param(causal, True, marks=since(3, 3)), (paddle.tanh, False)]
)
@pytest.mark.parametrize("features", [8, 64])
def test_scores_may_be_adjusted_in_several_steps(adjust, fires, features, tmp_path):
    def attention(x):
        return F.softmax(adjust(paddle.matmul(heads(x, 0), heads(x, 1), transpose_y=True) / 2)) @ heads(x, 2)

    counts, _ = rewritten(tmp_path, attention, [floats(2, 4, features), floats(4, 4, features)], dynamic=(0,))
    assert "fuse_attention" not in counts
    assert ("project_heads_by_convolution" in counts) == (fires and features == 64)
