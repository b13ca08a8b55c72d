"""The GPU's kernels, emulated and on a real one."""

import re

import numpy as np
import pytest

from converters.kernels.gpu.library import LAYERS
from converters.runtime.instruction_sets import CUDA_HOST
from tests.converters.kernels.harness import GPU_TARGETS, Fused, compared, graph_of
from tests.converters.kernels.random_networks import conv, linear, normed, random_images, random_network, shuffle
from tests.converters.kernels.test_layers import FUSED, IMAGE
from tests.oracle import floats


def joined(g, x, rng, *counts):
    return g.Concat(*(g.Relu(conv(g, x, rng, count, [1, 1])) for count in counts), axis=1)


def tokens(g, x, rng, channels):
    return conv(g, x, rng, channels).transpose(0, 2, 3, 1)


def bilinear(g, x, rng):
    return g.Resize(conv(g, x, rng, 10), None, np.float32([1, 1, 3, 2]), mode="linear")


def pools(g, x, rng):
    y, options = conv(g, x, rng, 10), {"kernel_shape": [7, 5], "pads": [3, 2] * 2, "strides": [1, 2]}
    return [g.MaxPool(y, **options), *(g.AveragePool(y, count_include_pad=k, **options) for k in (0, 1))]


NETWORKS = {name: network for name, (shape, network, _) in FUSED.items() if shape == IMAGE} | {
    "deep": lambda g, x, rng: conv(g, conv(g, x, rng, 160), rng, 70, [3, 3], strides=[2, 1]),
    "two_tiles": lambda g, x, rng: conv(g, conv(g, x, rng, 64), rng, 126, [3, 1], dilations=[2, 1], pads=[2, 0] * 2),
    "narrow_slices_of_sources": lambda g, x, rng: conv(g, joined(g, x, rng, 8, 24, 16), rng, 33, [3, 3]),
    "odd_sources": lambda g, x, rng: conv(g, joined(g, x, rng, 3, 7, 10)[:, 1:], rng, 1, [3, 3]),
    "groups_of_eight": lambda g, x, rng: conv(g, x, rng, 24, [7, 7], groups=3),
    "pairs": lambda g, x, rng: conv(g, conv(g, x, rng, 10), rng, 10, [3, 3], groups=5),
    "cells": lambda g, x, rng: [g.DepthToSpace(conv(g, x, rng, 4 * count), blocksize=2) for count in (1, 6, 8)],
    "norms": lambda g, x, rng: [normed(g, tokens(g, x, rng, count), rng) for count in (5, 120)],
    "wide_head": lambda g, x, rng: g.Softmax(linear(g, tokens(g, x, rng, 12), rng, 1001)),
    "over_channels": lambda g, x, rng: [g.emit(op, conv(g, x, rng, 37), [1]) for op in ("ReduceMax", "ReduceMean")],
    "over_pixels": lambda g, x, rng: g.GlobalMaxPool(conv(g, x, rng, 37)),
    "shuffled": lambda g, x, rng: shuffle(g, g.Concat(conv(g, x, rng, 14), conv(g, x, rng, 6), axis=1), rng),
    "bilinear": bilinear,
    "pools": pools,
}  # fmt: skip


def graph_for(name):
    return graph_of(lambda g, x: NETWORKS[name](g, x, np.random.default_rng(0)), IMAGE)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("name", NETWORKS)
def test_layers(name, target):
    found = compared(
        lambda: graph_for(name), target, [[floats(1, 24, 13, 21)], [floats(5, 24, 2, 3)], [floats(2, 24, 33, 9)]]
    )
    assert set(found.left) == {"Region"} or name in ("labels", "bilinear")  # Those have work outside by design.


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("seed", range(6))
def test_any_network_at_any_size(seed, target):
    assert "Region" in compared(lambda: random_network(seed), target, random_images(seed)).left


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_outlier_spoils_only_what_its_windows_reach(value, target):
    (x := floats(2, 24, 16, 17))[0, 0, 0, 0] = x[1, -1, -1, -1] = value

    def network(g, x):
        rng = np.random.default_rng(0)
        return [conv(g, x, rng, 40, [3, 3]), conv(g, x, rng, 24, [3, 3], groups=24)]

    compared(lambda: graph_of(network, IMAGE), target, [[x]])


def heads_of(size, value_size):
    def network(g, q, k, v):
        return g.Reshape((g.Softmax(q @ k.transpose(0, 1, 3, 2) / size**0.5) @ v).transpose(0, 2, 1, 3), [0, 0, -1])

    return graph_of(network, [3, 2, "q", size], [3, 2, "k", size], [3, 2, "k", value_size])


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("size", "value_size"), [(15, 15), (32, 6), (64, 64), (128, 100)])
def test_attention_over_several_tiles(size, value_size, target):
    inputs = [
        [floats(3, 2, queries, size), floats(3, 2, keys, size, seed=1) * 3, floats(3, 2, keys, value_size, seed=2)]
        for queries, keys in [(70, 150), (1, 1), (32, 64)]
    ]
    assert "Softmax" not in compared(lambda: heads_of(size, value_size), target, inputs, threads=[1]).left


@pytest.mark.skipif(not CUDA_HOST.runs_here, reason="needs avx2")
def test_every_kind_of_layer_becomes_ptx_that_calls_nothing():
    names = (
        "gate",
        "shuffled",
        "deep",
        "norms",
        "wide_head",
        "over_channels",
        "bilinear",
        "pools",
        "pairs",
    )
    kernels = [Fused(graph, CUDA_HOST).compiled for graph in (*map(graph_for, names), heads_of(128, 128))]
    assert {kind for item in kernels for _, kind, _ in item.layers} >= {kind.__name__ for kind in LAYERS}
    for text in (text for item in kernels for text in item.ptx):
        assert ".entry" in text and ".func" not in text and ".local" not in text
        assert all(int(size) <= 48 * 1024 for size in re.findall(r"shared\[(\d+)\]", text))
