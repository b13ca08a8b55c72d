"""Parts of small networks, and the comparison of their rewritten form with Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F

from converters.rewrites import rewrite
from tests.oracle import assert_same, export, floats, paddle_outputs, plain_graph, session_for, weight

IMAGES = [floats(2, 4, 6, 8), floats(1, 4, 10, 4)]
TOKENS = [floats(2, 5, 8), floats(1, 3, 8)]


def w(*shape, seed=0):
    return weight(floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]))))


def conv(x, outputs, size=1, groups=1, bias=True, seed=0, **options):
    kernel = w(outputs, x.shape[1] // groups, size, size, seed=seed)
    return F.conv2d(x, kernel, w(outputs) if bias else None, groups=groups, **{"padding": size // 2} | options)


def conv1d(x, outputs, size=1):
    return F.conv1d(x, w(outputs, x.shape[1], size), w(outputs), padding=size // 2)


def linear(x, outputs, seed=0):
    return F.linear(x, w(x.shape[-1], outputs, seed=seed), w(outputs, seed=seed))


def deconv(x, outputs, size=2, stride=2, groups=1):
    return F.conv2d_transpose(x, w(x.shape[1], outputs // groups, size, size), w(outputs), stride=stride, groups=groups)


def norm(x):
    mean, variance = w(x.shape[1]), weight(floats(x.shape[1], low=0.5))
    return F.batch_norm(x, mean, variance, w(x.shape[1], seed=1), w(x.shape[1], seed=2))


def gate(x):
    return F.hardsigmoid(conv(F.relu(conv(F.adaptive_avg_pool2d(x, 1), 3)), x.shape[1]))


def up(x, factor=2, mode="nearest"):
    return F.interpolate(x, scale_factor=factor, mode=mode)


def heads(x, seed):
    return linear(x, 8, seed).reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3])


def attend(q, k, v, mask=0.0, axis=-1):
    return (F.softmax(paddle.matmul(q * 0.5, k, transpose_y=True) + mask, axis) @ v).transpose([0, 2, 1, 3])


def rewritten(tmp_path, function, inputs, target="cpu", dynamic=None):
    """The counts and the graph, once it has given Paddle's answer on every input, or tuple of inputs."""
    inputs = [item if isinstance(item, tuple) else (item,) for item in inputs]
    export(tmp_path, function, *inputs[0], dynamic=dynamic or ((0, 2, 3) if inputs[0][0].ndim == 4 else (0, 1)))
    graph = plain_graph(tmp_path)
    counts = rewrite(graph, target)
    session = session_for(graph)
    for arrays in inputs:
        feeds = {f"x{index}": x for index, x in enumerate(arrays)}
        assert_same(session.run(None, feeds), paddle_outputs(tmp_path, feeds))
    return counts, graph


def count(nodes, op_type):
    return sum(node.op_type == op_type for node in nodes)


def stem(x, channels=40, seed=0):
    return F.relu(conv(x, channels, seed=seed))


def shuffle(x, flipped=False):
    height, width = paddle.shape(x)[2], paddle.shape(x)[3]
    grouped = x.reshape([0, 2, x.shape[1] // 2, height, width]).transpose([0, 2, 1, 3, 4])
    return grouped.reshape([0, x.shape[1], *((width, height) if flipped else (height, width))])
