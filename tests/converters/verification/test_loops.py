"""Loops and branches that draw random numbers, or that only output choices, hide no fault."""

import paddle
import paddle.nn.functional as F
import pytest

from converters.options import ConversionOptions
from converters.sources.finding import find_model
from converters.stages.converting import convert_source
from tests.oracle import export, floats, legacy_op, weight

X = floats(3, 8)
nn = paddle.static.nn


def sample(scores):
    return paddle.multinomial(F.softmax(scores))


def two_weights():
    return weight(floats(8, 8)), weight(floats(8, 8, seed=1) / 2)


def decoder(x, choose=sample, weights=None):
    """sin comes before the loop, and tanh inside it. atan acts only on a state that starts as zeros."""
    context, table, mixing = paddle.sin(x), *(weights or two_weights())

    def step(i, token, state):
        state = paddle.tanh(paddle.gather(table, token[:, 0]) + context) + paddle.atan(state) @ mixing
        return i + 1, choose(state), state

    start = [paddle.zeros([1], "int64"), paddle.zeros([3, 1], "int64"), paddle.zeros([3, 8])]
    return nn.while_loop(lambda i, *_: i < 4, step, start)[1]


def greedy(x):
    return decoder(x, lambda scores: scores.argmax(1, keepdim=True))


def until_chance_stops_it(x):
    """Collects its steps in a list, whose length is random. sin follows the loop."""

    def step(going, state, items):
        state = paddle.tanh(state + paddle.randn([3, 8]))
        paddle.tensor.array_write(state, paddle.tensor.array_length(items), items)
        return paddle.rand([1]) < 0.8, state, items

    start = [paddle.ones([1], "bool"), x * 2, paddle.tensor.create_array("float32")]
    items = nn.while_loop(lambda going, *_: going, step, start)[2]
    return paddle.sin(paddle.concat(items))


def legacy_walk(x, late):
    """Nothing reads its second input until after the loop."""

    def step(i, state):
        noise = legacy_op("uniform_random", {}, shape=[3, 8], min=-1.0, max=1.0, dtype=5)
        return i + 1, legacy_op("tanh", {"X": state + noise})

    return nn.while_loop(lambda i, _: i < 3, step, [paddle.zeros([1], "int64"), legacy_op("sin", {"X": x})])[1] + late


def branching(x):
    return nn.cond(x.sum() > 99, lambda: sample(paddle.sin(x)), lambda: sample(paddle.tanh(x)))


def nested(x):
    weights = two_weights()

    def step(i, token):
        return i + 1, decoder(x + token.astype("float32"), weights=weights)

    return nn.while_loop(lambda i, _: i < 2, step, [paddle.zeros([1], "int64"), paddle.zeros([3, 1], "int64")])[1]


@pytest.mark.parametrize(
    ("network", "legacy", "operators"),
    [
        (decoder, False, ["sin", "tanh", "atan"]),
        (legacy_walk, True, ["sin", "tanh"]),
        (greedy, False, ["tanh"]),
        (until_chance_stops_it, False, ["sin", "tanh"]),
        (branching, False, ["sin", "tanh"]),
        (nested, False, ["atan"]),
    ],
)
def test_a_small_fault_is_caught_and_placed(network, legacy, operators, tmp_path):
    source = find_model(export(tmp_path, network, *[X] * (1 + legacy), dynamic=(), legacy=legacy))
    assert convert_source(source, ConversionOptions()).report.verification.status == "verified"
    for name in operators:
        places = []

        def wrong(g, x, *, op, places=places):
            places.append(op.location)
            return g.emit(op.name.title(), x) * 1.005

        found = convert_source(source, ConversionOptions(lowerings={name: wrong})).report.verification
        assert (found.status, found.diverges_at.operator) == ("mismatch", f"pd_op.{name}")
        assert found.diverges_at.location == places[0]  # The first graph built is the model's own.
