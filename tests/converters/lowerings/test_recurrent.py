import functools

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.oracle import case, check, floats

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
            start = (state, state * 2) if kind == "lstm" else state
            return paddle.utils.flatten([self.plain(x), self.deep(x), self.deep(x, start, lengths)])

    return Networks


def inputs(dtype, steps, *lengths):
    return floats(len(lengths), steps, 4, dtype=dtype), np.array(lengths), floats(4, len(lengths), 3, dtype=dtype)


CASES = [
    case(
        f"{kind}_{dtype}",
        networks(kind, dtype),
        *inputs(dtype, 5, 5, 2, 3),
        dynamic=[(0, 1), (0,), (1,)],
        more=[inputs(dtype, 1, 1), inputs(dtype, 6, 3, 0, 1)],
        traced=True,
    )
    for kind in KINDS
    for dtype in ("float32", "float64")
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
