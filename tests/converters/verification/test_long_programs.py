"""A long program gives the same values a part at a time as it does whole."""

import numpy as np
import paddle
import pytest

from converters.paddle_model import native
from converters.paddle_model.opening import open_model
from converters.paddle_model.program import parse_program
from converters.sources.finding import find_model
from converters.verification import long_programs
from converters.verification.engines import Reference
from converters.worker.isolation import isolated
from tests.oracle import export, floats, weight

X = floats(2, 4)


def network(x):
    first = y = paddle.tanh(x @ weight(floats(4, 4)))
    for seed in range(4):
        left, right = paddle.split(y @ weight(floats(4, 4, seed=seed)), 2, axis=1)
        y = paddle.concat([paddle.sin(right), left], axis=1).reshape([paddle.shape(x)[0], 4])
    y = paddle.static.nn.cond(x.sum() > 0, lambda: y + first, lambda: y - first)
    return y * x, first


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    monkeypatch.setattr(long_programs, "PART_LENGTH", 3)


def test_parts_give_the_whole_programs_values(tmp_path, monkeypatch):
    def counting(document, weights, inner):
        calls, run = [], native.run_fresh
        native.run_fresh = lambda *args: calls.append(1) or run(*args)
        return long_programs.run_in_parts(document, weights, {"x0": X}, inner), len(calls)

    with open_model(find_model(export(tmp_path, network, X))) as model:
        program = parse_program(document := model.document())
        inner = [op.results[0] for op in program.body.ops if op.name == "sin"]
        assert long_programs.can_run_in_parts(program)
        got, calls = isolated(counting, document, model.weights, inner)
        monkeypatch.undo()
        want = Reference(model, document).run({"x0": X}, inner)
    assert calls > 5
    assert len(got) == len(want) == 6
    for ours, whole in zip(got, want):
        np.testing.assert_array_equal(ours, whole)


def test_a_program_that_works_in_place_runs_whole(tmp_path):
    def in_place(x):
        y = network(x)[0]
        return paddle._C_ops.scale_(y, 2.0, 1.0, True)

    with open_model(find_model(export(tmp_path, in_place, X))) as model:
        assert not long_programs.can_run_in_parts(parse_program(model.document()))
