"""What a model computes or stores once, its rewritten form does too."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters.graph import graphs
from tests.converters.rewrites.networks import IMAGES, TOKENS, attend, conv, count, linear, rewritten, w
from tests.oracle import floats, session_for


def thrice(step, x):
    return paddle.static.nn.while_loop(lambda i, x: i < 3, lambda i, x: [i + 1, step(x)], [paddle.zeros([1]), x])[1]


def scaled_in_a_loop(x):
    y = conv(x, 4, 3, bias=False)
    return thrice(lambda x: F.tanh(x + y * 2), x)


def decoder(x):
    keys, values = linear(x, 8, 1), linear(x, 8, 2)

    def step(x):
        q, k, v = (y.reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3]) for y in (x @ weight, keys, values))
        return attend(q, k, v).reshape([0, 0, 8])

    weight = w(8, 8)
    return thrice(step, x)


@pytest.mark.parametrize(("function", "inputs"), [(scaled_in_a_loop, IMAGES), (decoder, TOKENS)])
def test_no_layer_moves_into_a_loop(function, inputs, tmp_path):
    _, graph = rewritten(tmp_path, function, inputs)
    (body,) = (graphs.subgraphs(node)[0] for node in graph if node.op_type == "Loop")
    assert count(body.all_nodes(), "Conv") == count(body.all_nodes(), "Gemm") == 0


def test_shared_layers_keep_one_copy_of_their_weights(tmp_path):
    def albert(x):
        weights = [w(64, 64, seed=seed) for seed in range(3)]
        for _ in range(4):
            x = attend(*((x @ y).reshape([0, 0, 2, 32]).transpose([0, 2, 1, 3]) for y in weights)).reshape([0, 0, 64])
        return x

    _, graph = rewritten(tmp_path, albert, [floats(2, 5, 64)])
    assert sum(value.const_value.size for value in graph.initializers.values()) < 4 * 64 * 64


def test_equal_sizes_are_worked_out_once(tmp_path):
    def network(x, y):
        for _ in range(3):
            x = (F.tanh(x).flatten(1).reshape([paddle.shape(x)[0], paddle.shape(x)[1], 8]) + y) * 0.5
        return x

    inputs = [
        (floats(*one, 8), floats(*other, 8)) for one, other in [((2, 5), (2, 5)), ((1, 5), (3, 1)), ((2, 1), (1, 4))]
    ]
    _, graph = rewritten(tmp_path, network, inputs)
    assert count(graph, "Shape") == 2  # Of the input, and of what it broadcasts to.


def test_a_number_cut_short_is_not_taken_for_itself(tmp_path):
    def network(x):
        return x.reshape([]), x.astype("int32").astype("int64").reshape([])

    _, graph = rewritten(tmp_path, network, [np.array([2**32 + 5])], dynamic=[()])
    assert [y.item() for y in session_for(graph).run(None, {"x0": np.array([2**32 + 5])})] == [2**32 + 5, 5]
