"""A seeded sample of `python -m benchmarks.sweep`, and proof that it sees each kind of fault."""

import os
import signal

import numpy as np
import paddle
import pytest

from benchmarks.sweep import verdicts
from benchmarks.sweep.subjects import from_row
from tests.oracle import case, floats, ints


def answering(_):
    return [np.zeros((2, 3), "float32")]


def crashing(_):
    os.kill(os.getpid(), signal.SIGFPE)


def failing_in_gather(_):
    raise RuntimeError("indices element out of data bounds")


@pytest.mark.parametrize(
    ("engine", "mutation", "verdict"),
    [
        (answering, "x1[i]=100", verdicts.ANSWERS),
        (answering, "unchanged", verdicts.DIFFERS),
        (crashing, "x1[i]=100", verdicts.CRASHES),
        (failing_in_gather, "x1[i]=100", verdicts.UNCHECKED),
    ],
)
def test_a_faulty_engine_is_seen(monkeypatch, engine, mutation, verdict):
    monkeypatch.setattr(verdicts, "our_engine", lambda _: engine)
    (row,) = case("gather", paddle.gather, floats(4, 3), ints(2, high=4), dynamic=()).values
    assert {item.mutation: item.verdict for item in verdicts.sweep(from_row("gather", row))}[mutation] == verdict
