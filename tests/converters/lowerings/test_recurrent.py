import functools

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.oracle import case, check, export, floats, plain_graph, session_for

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.SimpleRNN,
    "relu": functools.partial(nn.SimpleRNN, activation="relu"),
}


def networks(kind, dtype):
    class Networks(nn.Layer):
        def __init__(self):
            paddle.set_default_dtype(dtype)  # Exports are forked.
            super().__init__()
            self.plain = KINDS[kind](4, 3, time_major=True)
            self.deep = KINDS[kind](4, 3, num_layers=2, direction="bidirect", dropout=0.5)

        def forward(self, x, lengths, state):
            start = (state[..., :3], state[..., 3:]) if kind == "lstm" else state[..., :3]
            return paddle.utils.flatten([self.plain(x), self.deep(x), self.deep(x, start, lengths)])

    return Networks


def inputs(dtype, steps, *lengths):
    return floats(len(lengths), steps, 4, dtype=dtype), np.array(lengths), floats(4, len(lengths), 6, dtype=dtype)


def spoiled(dtype, kind):
    """Each row has its own fault: in a step, in the padding, in a hidden state, in a cell, and none."""
    x, lengths, state = inputs(dtype, 5, 5, 2, 4, 3, 5)
    x[0, 2, 1] = x[1, 3, 0] = state[1, 2, 0] = state[2:, 3, 4] = np.nan
    if kind == "relu":  # It refuses the rest.
        state = np.nan_to_num(state)
    else:
        x[4, 1, 2] = -np.inf
    return [(x, lengths, state), (x[:, 2:3], np.minimum(lengths, 1), state)]


CASES = [
    case(
        f"{kind}_{dtype}",
        networks(kind, dtype),
        *inputs(dtype, 5, 5, 2, 3),
        dynamic=[(0, 1), (0,), (1,)],
        more=[inputs(dtype, 1, 1), inputs(dtype, 6, 3, 0, 1), *spoiled(dtype, kind)],
        traced=True,
    )
    for kind in KINDS
    for dtype in ("float32", "float64")
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_refusals(tmp_path, kind):
    x, lengths, state = inputs("float32", 5, 5, 2)
    export(tmp_path, networks(kind, "float32"), x, lengths, state, dynamic=[(0, 1), (0,), (1,)], traced=True)
    session = session_for(plain_graph(tmp_path))
    refused = {
        "at least 1": [(x[:0], lengths[:0], state[:, :0]), (x[:, :0], lengths * 0, state)],
        "sequence length": [(x, lengths + 1, state), (x, lengths - 3, state)],
        "wrong size": [(x, lengths[:1], state)],
        "does not fit": [(x, lengths, state[:, :1])],
        "infinit": [(x * np.inf, lengths, state), (x, lengths, state * np.inf)],
    }
    for reason, feeds in refused.items():
        for feed in feeds:
            with pytest.raises(Exception, match=reason):
                session.run(None, dict(zip(("x0", "x1", "x2"), feed)))
