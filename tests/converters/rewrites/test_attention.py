"""Attention gives Paddle's answer in each of its forms, whatever broadcasts against what."""

import numpy as np

from tests.converters.rewrites.networks import attend, heads, linear, rewritten
from tests.oracle import floats

MASKED = [(0, 1), (0, 1, 2, 3)]


def test_masks_broadcast_both_ways(tmp_path):
    causal = np.triu(np.full((1, 1, 5, 5), -np.inf, "f"), 1)
    masks = {(2, 5): [floats(2, 1, 1, 5), floats(1, 2, 5, 1), causal], (1, 5): [floats(3, 1, 1, 5)]}
    masks[1, 1] = [floats(1, 1, 4, 1)]
    inputs = [(floats(*rows, 8), mask) for rows in masks for mask in masks[rows]]
    counts, _ = rewritten(
        tmp_path, lambda x, mask: attend(*(heads(x, n) for n in range(3)), mask), inputs, "gpu", MASKED
    )
    assert counts["fuse_attention"] == 1


def test_a_mask_with_more_heads_than_the_scores(tmp_path):
    def attention(x, mask):
        return attend(*(linear(x, 4, seed).reshape([0, 0, 1, 4]).transpose([0, 2, 1, 3]) for seed in range(3)), mask)

    counts, _ = rewritten(tmp_path, attention, [(floats(2, 5, 8), floats(2, 3, 5, 5))], "gpu", MASKED)
    assert "fuse_attention" not in counts
