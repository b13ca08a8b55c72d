"""Random networks of everything that our kernels take, in orders that no real model has."""

import numpy as np

from tests.converters.kernels.harness import graph_of

CHANNELS = [1, 3, 4, 8, 12, 16, 18, 24, 32, 40, 70]
ACTIVATIONS = ["Relu", "HardSwish", "Sigmoid", "LeakyRelu", "Gelu", "Tanh", "HardSigmoid", "Elu", "Mish", "Erf", "Abs"]


def noise(rng, *shape):
    return (rng.uniform(-1.7, 1.7, shape) / np.sqrt(np.prod(shape[1:]))).astype("f")


def conv(g, x, rng, outputs=None, size=None, groups=1, **options):
    outputs, size = outputs or rng.choice(CHANNELS), size or [int(rng.choice([1, 3]))] * 2
    bias = noise(rng, outputs) if rng.random() < 0.6 else None
    options = {"pads": [side // 2 for side in size] * 2} | options
    return g.Conv(x, noise(rng, outputs, x.shape[1] // groups, *size), bias, group=groups, **options)


def any_window(rng, largest_stride=2):
    """Padded enough for an image of one pixel."""
    size, dilations = (rng.choice(options, 2).tolist() for options in ([1, 2, 3, 3, 5], [1, 1, 1, 2]))
    reach = [(side - 1) * dilation for side, dilation in zip(size, dilations)]
    before = [int(rng.integers(side + 1)) for side in reach]
    pads = before + [side - first + int(rng.integers(2)) for side, first in zip(reach, before)]
    return {
        "size": size,
        "dilations": dilations,
        "pads": pads,
        "strides": rng.integers(1, largest_stride + 1, 2).tolist(),
    }


def pool(g, x, rng):
    size = rng.integers(2, 4, 2).tolist()
    options = {
        "kernel_shape": size,
        "pads": [1, 1, size[0] - 2, size[1] - 2],
        "strides": rng.integers(1, 3, 2).tolist(),
    }
    return (
        g.MaxPool(x, **options)
        if rng.random() < 0.5
        else g.AveragePool(x, count_include_pad=int(rng.integers(2)), **options)
    )


def grouped(g, x, rng):
    groups, each = int(rng.choice([2, 3, 5])), int(rng.choice([2, 4, 6, 8, 16]))
    return conv(
        g,
        conv(g, x, rng, groups * each),
        rng,
        groups * int(rng.choice([each, each, 3])),
        groups=groups,
        **any_window(rng),
    )


def like(g, x, other, rng):
    """`other`, with the channels and sides of `x`."""
    other = other if other.shape[1] == x.shape[1] else conv(g, other, rng, x.shape[1])
    mode = str(rng.choice(["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]))
    sizes = g.ints(other.size(0), other.shape[1], x.sizes(2))
    return g.Resize(other, None, None, sizes, mode="linear", coordinate_transformation_mode=mode).hint(x.shape)


def up(g, x, rng):
    factor = float(rng.choice([2, 2, 4]))
    options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g.Resize(
        g.MaxPool(x, kernel_shape=[1, 1], strides=[2, 2]), None, np.float32([1, 1, factor, factor]), **options
    )


def shuffle(g, x, rng):
    channels = x.shape[1] * 2
    both = g.Concat(x, g.Relu(conv(g, x, rng, x.shape[1])), axis=1)
    mixed = both.reshape(x.sizes(0, 1), 2, channels // 2, x.sizes(2)).transpose(0, 2, 1, 3, 4)
    return g.Split(mixed.reshape(x.sizes(0, 1), channels, x.sizes(2)), axis=1, num_outputs=2, outputs=2)[
        rng.integers(2)
    ]


def as_tokens(step):
    def wrapped(g, x, other, rng):
        tokens = step(g, x.reshape(x.size(0), x.shape[1], x.size(2) * x.size(3)).transpose(0, 2, 1), rng)
        return tokens.transpose(0, 2, 1).reshape(x.sizes(0, 1), tokens.shape[2], x.sizes(2))

    return wrapped


def linear(g, x, rng, outputs=None):
    outputs = outputs or rng.choice(CHANNELS)
    return x @ noise(rng, outputs, x.shape[-1]).T + noise(rng, outputs)


def attention(g, x, rng):
    heads, size = int(rng.integers(1, 4)), int(rng.choice([4, 15, 16, 40]))
    q, k, v = g.Reshape(linear(g, x, rng, 3 * heads * size), [0, 0, 3, heads, size]).transpose(2, 0, 3, 1, 4)
    scores = (q * 0.7) @ k.transpose(0, 1, 3, 2)
    if rng.random() < 0.5:
        scores = scores + x[:, None, None, :, 0]
    if rng.random() < 0.3:
        scores = g.Where(g.arange(x.size(1))[:, None] < g.arange(x.size(1)), -np.inf, scores)
    return g.Reshape((g.Softmax(scores) @ v).transpose(0, 2, 1, 3), [0, 0, heads * size])


def normed(g, x, rng):
    return g.LayerNormalization(x, *rng.uniform(-1, 1, (2, x.shape[-1])).astype("f"), epsilon=0.1)


def signal(g, x, rng):
    return g.Conv(x.transpose(0, 2, 1), noise(rng, 20, x.shape[2], 3), pads=[2, 2], dilations=[2]).transpose(0, 2, 1)


# `other` is any earlier value.
STEPS = [
    *[lambda g, x, other, rng: conv(g, x, rng)] * 3,
    lambda g, x, other, rng: conv(g, x, rng, **any_window(rng, 3)),
    lambda g, x, other, rng: conv(g, conv(g, x, rng, rng.choice([24, 50, 130])), rng, size=[3, 3]),
    lambda g, x, other, rng: conv(g, conv(g, x, rng, 26), rng, size=[3, 3], pads=[2, 0, 1, 2]),
    *[lambda g, x, other, rng: conv(g, x, rng, x.shape[1], groups=x.shape[1], **any_window(rng))] * 2,
    lambda g, x, other, rng: conv(g, x, rng, 2 * x.shape[1], [3, 3], groups=x.shape[1]),
    lambda g, x, other, rng: grouped(g, x, rng),
    lambda g, x, other, rng: pool(g, x, rng),
    lambda g, x, other, rng: noise(rng, x.shape[1], 1, 1) - x * float(rng.uniform(-2, 2)),
    *[lambda g, x, other, rng: g.emit(rng.choice(ACTIVATIONS), x)] * 3,
    lambda g, x, other, rng: x * g.Reciprocal(g.Exp(-x) + 1),
    lambda g, x, other, rng: g.Clip(g.PRelu(x, noise(rng, x.shape[1], 1, 1)), None, 1.5),
    lambda g, x, other, rng: g.BatchNormalization(x, *rng.uniform(0.5, 1, (4, x.shape[1])).astype("f")),
    *[lambda g, x, other, rng: x + conv(g, g.Relu(conv(g, x, rng)), rng, x.shape[1])] * 2,
    lambda g, x, other, rng: g.Max(x, like(g, x, other, rng)),
    lambda g, x, other, rng: x * g.HardSigmoid(conv(g, g.GlobalAveragePool(other), rng, x.shape[1], [1, 1])),
    lambda g, x, other, rng: x - g.GlobalMaxPool(x) + g.ReduceMean(x, [2, 3]),
    lambda g, x, other, rng: x * g.Tanh(g.emit(rng.choice(["ReduceMax", "ReduceMean", "ReduceSum"]), x, [1])),
    lambda g, x, other, rng: x + g.ReduceMean(x, [int(rng.integers(2, 4))]),
    lambda g, x, other, rng: x + g.ReduceMean(x, [0]),
    lambda g, x, other, rng: g.Concat(x, conv(g, x, rng), x, axis=1),
    lambda g, x, other, rng: g.Concat(like(g, x, other, rng), x, axis=1),
    lambda g, x, other, rng: g.Gather(x, rng.integers(0, x.shape[1], rng.choice(CHANNELS)), axis=1),
    lambda g, x, other, rng: x[:, int(rng.integers(x.shape[1])) :],
    lambda g, x, other, rng: shuffle(g, x, rng),
    lambda g, x, other, rng: up(g, x, rng),
    lambda g, x, other, rng: (y := up(g, x, rng)) + conv(g, y, rng, x.shape[1]),
    lambda g, x, other, rng: g.DepthToSpace(
        conv(g, x, rng, 4 * rng.choice(CHANNELS), strides=[2, 2]), blocksize=2, mode=str(rng.choice(["DCR", "CRD"]))
    ),
    lambda g, x, other, rng: g.Softmax(x, axis=1),
    lambda g, x, other, rng: conv(g, g.Relu(conv(g, x, rng, int(rng.integers(130, 200)))), rng, 150),  # Paired.
    lambda g, x, other, rng: g.Sin(x),  # Left to ONNX Runtime.
    lambda g, x, other, rng: normed(g, x.transpose(0, 2, 3, 1), rng).transpose(0, 3, 1, 2),
    as_tokens(lambda g, x, rng: x + linear(g, g.Gelu(linear(g, normed(g, x, rng), rng, 200)), rng, x.shape[2])),
    *[as_tokens(attention)] * 2,
    as_tokens(signal),
]


def random_network(seed):
    def network(g, image):
        rng = np.random.default_rng(seed)
        values = [conv(g, image, rng, rng.choice(CHANNELS[2:]))]
        for step in rng.integers(len(STEPS), size=rng.integers(3, 12)):
            values.append(STEPS[step](g, values[-1], values[rng.integers(len(values))], rng))
        return [values[-1], values[rng.integers(len(values))]]

    return graph_of(network, ["n", [3, 1, 9, 20][seed % 4], "h", "w"])


def random_images(seed):
    rng = np.random.default_rng(seed)
    sizes = [(1, 1, 1), (1, *rng.integers(20, 40, 2)), (*rng.integers(2, 8, 2), rng.integers(1, 30)), (2, 17, 1)]
    return [[rng.uniform(-1, 1, (n, [3, 1, 9, 20][seed % 4], h, w)).astype("f")] for n, h, w in sizes]
