"""Steering a program from outside: the environment's variables, the log line, and recording."""

import json
import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest

from benchmarks.dockerfile import log_lines
from converters.runtime.instruction_sets import best_instruction_set
from converters.sources.finding import find_model
from predictor import AnalysisConfig, ConversionError, InputError, ModelError, create_predictor
from predictor.engines import recorder
from predictor.settings.plan import Plan
from predictor.tensors.array_files import read_samples
from predictor.tensors.recordings import recordings_in
from tests.models import dense_answer, load
from tests.oracle import floats


@pytest.fixture
def steer(monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"PADDLE_ORT_{name.upper()}", str(value))

    return set_variables


@pytest.fixture
def plans(tmp_path, dense):
    (folder := tmp_path / "plans").mkdir()
    Plan(find_model(dense).digest(), "cpu", "int16", threads=5).save(folder / "dense.json")
    Plan("another model", "cpu", "fp32", threads=7).save(folder / "other.json")
    return folder


def resolved(model, threads=0, precision=None, plan=None):
    config = AnalysisConfig(model)
    if plan:
        config.set_tuning_plan(plan)
    if threads:
        config.set_cpu_math_library_num_threads(threads)
    if precision:
        config.set_cpu_precision(precision)
    settings = config.resolved_settings()
    return settings.threads, settings.precision


def test_under_exec_the_variables_override_the_program(dense, steer):
    steer(threads=3, precision="int16")
    assert resolved(dense) == (3, "int16")
    assert resolved(dense, 10, "fp32") == (10, "fp32")
    steer(exec="prefix")
    assert resolved(dense, 10, "fp32") == (3, "int16")
    assert resolved(dense, plan=Plan("", "cpu", "fp32", 4)) == (4, "fp32")  # As each of tune's candidates.
    steer(threads=0)
    assert resolved(dense, 10) == (0, "int16")


def test_each_model_takes_its_own_plan(dense, convnet, plans, steer):
    steer(plan=plans, exec="prefix", precision="fp32")
    assert (resolved(dense, 10), resolved(convnet, 10)) == ((5, "int16"), (10, "fp32"))
    steer(threads=2)
    assert resolved(dense) == (2, "int16")
    Plan(find_model(dense).digest(), "cpu", "fp32", threads=1).save(plans / "again.json")
    with pytest.raises(ModelError, match="again.json and .*dense.json are plans for the same model"):
        resolved(dense)


def test_no_fallback(unconvertible, steer):
    steer(no_fallback="True")
    with pytest.raises(ConversionError, match="eigh"):
        create_predictor(AnalysisConfig(unconvertible))


@pytest.mark.parametrize(
    ("args", "variables", "cause"),
    [
        (["--precision", "int4"], {}, "fp32 or int16"),
        (["--plan", "absent"], {}, "no tuning plan at"),
        (["--record", "/dev/null/inputs"], {}, "Cannot record in"),
        ([], {"threads": "two"}, "PADDLE_ORT_THREADS must be"),
        ([], {"log": "perhaps"}, "PADDLE_ORT_LOG must be"),
        (["no-such-command"], {}, "neither a file nor an installed command"),
    ],
)
def test_exec_refuses_before_the_program_starts(cli, monkeypatch, steer, args, variables, cause):
    steer(**variables)
    monkeypatch.setattr("os.environ", dict(os.environ))  # exec sets its variables there.
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("It started."))
    assert cause in cli("exec", *args, "-c", "pass", status=2)


def test_the_log_says_what_runs(perceptron, tmp_path, steer, capsys):
    (model := tmp_path / 'a "b"\nc').symlink_to(perceptron)
    load(model)
    assert not capsys.readouterr().err
    steer(log=1, threads=1)
    load(model)
    logged = capsys.readouterr().err
    (line,) = log_lines(logged)
    assert logged.count("\n") == 1
    assert json.dumps(str(model / "inference.json")) in logged
    best = best_instruction_set()
    wanted = {"engine": "onnxruntime", "kernels": best.name if best else "none", "threads": "1", "cache": "hit"}
    assert line.items() >= wanted.items()
    with Path(line["entry"]).open("rb") as entry:
        assert json.loads(entry.readline())["target"] == (best.name if best else "portable")


def recorded(folder, model, path):
    return [sample["x0"] for sample in read_samples([folder], find_model(path), model.inputs)]


def test_a_recording_is_private_and_each_model_finds_its_own(dense, perceptron, convnet, tmp_path, steer):
    steer(record=(folder := tmp_path / "inputs"))
    first, second, x, y = load(dense), load(perceptron), floats(2, 4), floats(3, 128)
    for _ in range(2):
        np.testing.assert_allclose(first.clone().run([x])[0], dense_answer(x), atol=1e-5)
    second.run([y])
    np.testing.assert_array_equal(recorded(folder, first, dense), [x])
    np.testing.assert_array_equal(recorded(folder, second, perceptron), [y])
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.rglob("*"))} == {0}
    assert {find_model(*item.paths) for item in recordings_in(folder)} == {find_model(dense), find_model(perceptron)}
    with pytest.raises(InputError, match="has no inputs of"):
        recorded(folder, first, convnet)


def test_a_recording_is_bounded_and_varied_whatever_the_order(dense, tmp_path, steer, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SAMPLES", 8)
    inputs = [np.full((1, 4), index, "f") for index in range(100)] + [floats(rows, 4) for rows in (2, 3, 4)]
    kept = []
    for name, shares in (("in turn", [inputs]), ("at once", [inputs[::-2], inputs[-2::-2]])):
        steer(record=tmp_path / name)
        models = [load(dense) for _ in shares]
        threads = [threading.Thread(target=lambda m, xs: [m.run([x]) for x in xs], args=a) for a in zip(models, shares)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        kept.append([x.tolist() for x in recorded(tmp_path / name, models[0], dense)])
    assert kept[0] == kept[1]
    assert sorted(map(len, kept[0])) == [1, 1, 1, 1, 1, 2, 3, 4]
    assert 10 < np.median([x[0][0] for x in kept[0] if len(x) == 1]) < 90


def test_the_limit_on_bytes_fails_no_run(dense, tmp_path, steer, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BYTES", 50_000)
    steer(record=tmp_path)
    model = load(dense)
    for seed in range(10):
        model.run([floats(1000, 4, seed=seed)])
    assert 30_000 < sum(path.stat().st_size for path in tmp_path.rglob("*.npz")) <= 50_000
    with pytest.warns(UserWarning, match="not recorded: they pass the limit"):
        assert model.run([floats(4000, 4)])[0].shape == (4000, 300)
