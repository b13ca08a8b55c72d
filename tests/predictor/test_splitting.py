"""A batch runs in parts only where that pays, and the answer is the same."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from predictor import splitting
from tests.models import load
from tests.oracle import assert_same, floats


@pytest.fixture
def slow_runs(monkeypatch):
    monkeypatch.setattr(splitting, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def pieces_of_a_run(model, feeds, monkeypatch):
    whole, _ = model.run(feeds), model.run(feeds)
    joined, join = [1], np.concatenate
    with monkeypatch.context() as patch:
        patch.setattr(np, "concatenate", lambda parts: joined.append(len(parts)) or join(parts))
        results = model.run(feeds)
    assert_same(results, whole)
    return joined[-1]


def on_threads(folder, threads):
    model = load(folder, ("set_intra_op_num_threads", threads))
    if model.engine._settings.intra_op_threads < threads:
        pytest.skip("needs two cores")
    return model


@pytest.mark.parametrize(
    ("threads", "shape", "pieces"),
    [(2, (4, 3, 80, 80), 2), (2, (6, 3, 200, 200), 4), (2, (3, 3, 300, 300), 3), (1, (5, 3, 200, 200), 3)],
)
def test_a_batch_run_in_pieces_gives_the_same_answer(convnet, threads, shape, pieces, slow_runs, monkeypatch):
    assert pieces_of_a_run(on_threads(convnet, threads), [floats(*shape)], monkeypatch) == pieces


@pytest.mark.parametrize(
    ("weight_bytes", "runs", "parts"),
    [
        (0, [(4, 0.02)] * 3, [1, 1, 2]),
        (0, [(4, 0.006)] * 5, [1, 1, 1, 1, 2]),
        (0, [(4, 0.05), (4, 1e-3), (4, 1e-5), (4, 1e-5)], [1, 1, 1, 1]),
        (0, [(4, 1e-5), *[(4, 0.02)] * 3], [1, 1, 1, 1]),
        (10**9, [(4, 0.02)] * 3, [1, 1, 1]),
        (0, [(4, 0.02), (4, 0.02), (2, 1e-5), (8, 0.02)], [1, 1, 1, 2]),
    ],
    ids=["slow", "less_slow", "slow_only_at_first", "a_passing_delay", "mostly_reading_weights", "by_size"],
)
def test_when_a_batch_is_split(weight_bytes, runs, parts, monkeypatch):
    calls, counts = [], []

    def run(names, feeds, options):
        calls.append(names)
        return [feeds["x"] + 1]

    splitter = splitting.BatchSplitter(run, run, 2, weight_bytes)
    for rows, seconds in runs:
        monkeypatch.setattr(splitting, "time", SimpleNamespace(perf_counter=iter([0, seconds]).__next__))
        np.testing.assert_array_equal(splitter.run(["y"], {"x": np.arange(rows)}, None)[0], np.arange(rows) + 1)
        counts.append(len(calls) - sum(counts))
    assert counts == parts
