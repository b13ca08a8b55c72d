"""A seeded sample of `python -m benchmarks.sweep`, and proof that it sees each kind of fault."""

import os
import random
import signal
from dataclasses import replace

import numpy as np
import paddle
import pytest

from benchmarks.sweep import verdicts
from benchmarks.sweep.subjects import from_row, from_tables
from tests.oracle import case, floats, ints, since

SUBJECTS = {subject.name: subject for subject in from_tables()}
# These have killed the process, so they get every mutation.
FRAGILE = ["edges.windows_32", "edges.contractions", "arithmetic.divisions_int", "normalization.per_sample"]
SAMPLE = random.Random(0).sample(sorted(SUBJECTS.keys() - set(FRAGILE)), 10)


@since(3, 3, "it refuses other inputs")
@pytest.mark.parametrize("name", FRAGILE + SAMPLE)
def test_the_sweep_finds_no_fault(name):
    # Sweeping each output alone, to see what another's refusal hides, is too slow for the sample.
    subject, most = (SUBJECTS[name], None) if name in FRAGILE else (replace(SUBJECTS[name], part=None), 6)
    findings = verdicts.sweep(subject, most)
    assert not [str(item) for item in findings if item.verdict in verdicts.FAULTS]
    assert name.endswith(".free") or any(item.mutation for item in findings)


@since(3, 3, "it refuses other inputs")
def test_a_check_runs_before_an_operator_that_needs_only_its_sizes():
    assert not [
        str(item) for item in verdicts.sweep(SUBJECTS["slicing.write_fancy"]) if item.verdict in verdicts.FAULTS
    ]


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
