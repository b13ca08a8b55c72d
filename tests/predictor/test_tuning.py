import hashlib
import json
import warnings

import numpy as np
import paddle
import pytest

import predictor
from converters import conversion
from converters.graph import packing
from converters.options import CPU_PRECISIONS, ConversionOptions
from converters.runtime.instruction_sets import best_instruction_set
from converters.sources.finding import find_model
from predictor import AnalysisConfig, ModelError
from predictor.batching import is_proved
from predictor.settings.plan import Plan
from predictor.timing import busy
from predictor.tuning import layers, metrics, search
from tests.models import load, python
from tests.oracle import export, floats, weight

ROWS = [{"x0": floats(16, 128, seed=seed)} for seed in range(8)]
needs_int8 = pytest.mark.skipif(not getattr(best_instruction_set(), "has_vnni", False), reason="needs VNNI")


def tune(model, samples=ROWS, **wishes):
    return predictor.tune(AnalysisConfig(model), samples, seconds=0.02, **wishes)


@pytest.fixture(autouse=True)
def narrower_is_faster(monkeypatch):
    """Tests are never timed."""

    def times(model, _, precisions):
        return {name: dict.fromkeys(model._lowest, 1 / 2**place) for place, name in enumerate(precisions)}

    monkeypatch.setattr(layers.SwitchableModel, "_times", times)
    monkeypatch.setattr(
        search, "runs_per_second", lambda clones, *_: 2 ** CPU_PRECISIONS.index(clones[0].settings.precision)
    )


def error_with(plan, model):
    return metrics.relative_error(
        *([m.run(x) for x in ROWS] for m in (load(model), load(model, ("set_tuning_plan", plan))))
    )


def test_reduced_precision_is_tried_only_when_asked_for(perceptron, monkeypatch):
    monkeypatch.setenv("PADDLE_ORT_PRECISION", "int16")
    assert {(row["precision"], row["error"]) for row in tune(perceptron).measurements} == {("fp32", 0)}


@needs_int8
def test_a_plan_is_saved_loaded_and_tied_to_its_model(perceptron, dense, tmp_path):
    (plan := tune(perceptron, min_agreement=0.9)).save(path := tmp_path / "plan.json")
    assert (Plan.load(path), len(plan.int8_layers)) == (plan, 3)
    assert 3e-3 < error_with(path, perceptron) < 0.05
    assert is_proved(load(perceptron, ("set_tuning_plan", path)))
    with pytest.raises(ModelError, match="another model"):
        load(dense, ("set_tuning_plan", path))


@needs_int8
@pytest.mark.parametrize(("agreement", "precision"), [(0.995, "int16"), (0.999999, "fp32")])
def test_a_candidate_that_is_too_rough_says_so(agreement, precision, perceptron):
    plan = tune(perceptron, min_agreement=agreement)
    assert plan.precision == precision
    assert "of new samples" in next(row["shortfall"] for row in plan.measurements if row["precision"] == "int8")


def test_a_candidate_that_cannot_run_says_why(dense):
    rows = tune(dense, [{"x0": floats(2, 4)}], precisions=["int16"]).measurements
    assert any(cause in rows[1]["failure"] for cause in ("no layer is faster in int16", "needs our kernels"))


def test_too_few_results_cannot_show_a_high_agreement(perceptron):
    with pytest.raises(ValueError, match="hold 32 results.* takes 98 or more"):
        tune(perceptron, ROWS[:2], min_agreement=0.99, metric="top1")
    assert metrics.expected(metrics.Share.of([True] * 98)) == pytest.approx(0.99)
    assert metrics.expected(metrics.Share.of([True] * 99 + [False])) < 0.99


@needs_int8
def test_only_a_sensitive_layer_stays_wider(tmp_path):
    def network(x):
        matrix = floats(128, 128, seed=1) / 8
        x = paddle.nn.functional.relu(x @ weight(floats(128, 128) / 8))
        x = paddle.nn.functional.relu((x + 40) @ weight(matrix - matrix.mean(0)))
        return x @ weight(floats(128, 128, seed=2) / 8)

    steps = []
    plan = tune(export(tmp_path, network, floats(4, 128)), min_agreement=0.95, progress=steps.append)
    assert (plan.precision, len(plan.int8_layers), plan.float_layers) == ("int8", 2, [])
    assert error_with(plan, tmp_path) < 0.025
    assert {"specialising", "trying", "judging", "timing,"} <= {step.split()[0] for step in steps}


@needs_int8
def test_samples_of_other_sizes_than_the_declared_ones(tmp_path):
    model = export(tmp_path, lambda x: x @ weight(floats(128, 128) / 8), floats(16, 128), dynamic=())
    plan = tune(model, [*ROWS, {"x0": floats(40, 128)}], min_agreement=0.95, precisions=["int8"])
    assert len(plan.int8_layers) == 1
    tuned = load(model, ("set_tuning_plan", plan)).run([x := floats(7, 128)])[0]
    assert 1e-3 < np.abs(tuned - x @ floats(128, 128) / 8).max() < 0.1


@needs_int8
def test_an_onnx_model(perceptron, tmp_path):
    (path,) = packing.save_job(
        None, conversion.convert(find_model(perceptron), ConversionOptions()), tmp_path / "m.onnx"
    )
    assert 3e-3 < error_with(tune(path, min_agreement=0.9), path) < 0.05


@pytest.mark.parametrize(("share", "warns"), [(1, False), (0.5, True)])
def test_a_busy_machine_gets_a_warning(share, warns, monkeypatch):
    monkeypatch.setattr(busy.time, "thread_time", lambda: busy.time.perf_counter() * share)
    with warnings.catch_warnings(record=True, action="always") as caught, busy.warning_if_busy(1):
        pass
    assert [warning.category for warning in caught] == [predictor.BusyWarning] * warns


def test_a_plan_of_format_1_keeps_opening(dense, tmp_path):
    stored = {"format": 1, "graph_sha256": None, "model_digest": find_model(dense).digest(), "provider": "cpu"}
    stored |= {
        "precision": "fp32",
        "threads": 1.0,  # As some editors save it.
        "workers": 2,
        "conv_search": "auto",
        "float_layers": [],
        "measurements": [],
    }
    (path := tmp_path / "plan.json").write_text(json.dumps(stored), "utf-8-sig")
    assert load(dense, ("set_tuning_plan", path)).engine.session.get_session_options().intra_op_num_threads == 1
    path.write_text(json.dumps(stored | {"provider": "openvino", "precision": "bf16"}))
    assert Plan.load(path) == Plan(stored["model_digest"], "cpu", "int16", 1, 2)
    (beside := tmp_path / "plan.json.onnx").write_bytes(b"graph")
    graph = {"precision": "int8-dynamic", "graph_sha256": hashlib.sha256(b"graph").hexdigest()}
    path.write_text(json.dumps(stored | graph))
    assert Plan.load(path) == Plan(stored["model_digest"], "cpu", "int8", 1, 2, graph=b"graph")
    beside.write_bytes(b"other")
    for text, cause in (
        (json.dumps(stored | graph), "damaged"),
        (json.dumps(stored | {"format": 3}), "newer"),
        (json.dumps(stored | {"float_layers": "conv"}), "list of layers"),
        (json.dumps(stored | {"threads": "2"}), "threads must be a whole number"),
        (json.dumps(stored)[:-1] + ",}", "line 1 column"),
        ("[]", "not a tuning plan"),
        ("", "not a tuning plan"),
    ):
        path.write_text(text)
        with pytest.raises(ModelError, match=cause):
            Plan.load(path)


def test_close_calls_count_as_a_risk_before_any_has_flipped():
    want = [[np.stack([np.zeros(100), np.linspace(0.02, 1, 100)], 1)]]
    got = [[want[0][0] + [0.0125, 0]]]
    assert metrics.top1(want, got) == 1
    assert metrics.risk(metrics.top1, want, got) == pytest.approx(4 / 100 / 8)


def test_metrics():
    def scores(*lines):
        return [[np.eye(3)[list(lines)]]]

    assert metrics.text(scores([1, 1, 0, 2], [1, 0, 1, 0]), scores([0, 1, 2, 2], [1, 1, 0, 0])) == 0.5
    assert metrics.top1(scores([1, 1, 0, 2]), scores([1, 1, 0, 0])) == 0.75
    assert metrics.mask([[np.array([1, 1, 0, 0])]], [[np.array([0, 1, 1, 0])]]) == pytest.approx(1 / 3)
    boxes = np.float32([[0, 0.9, 0, 0, 10, 10], [1, 0.9, 20, 20, 30, 30]])
    assert metrics.boxes([[boxes]], [[boxes[:1] + 0.1 * np.float32([0, 0, 1, 1, 1, 1])]]) == pytest.approx(2 / 3)
    points = np.float32([[1, 0], [1, 0.1], [0, 1], [0.1, 1]])
    assert (metrics.ranking([[points]], [[points * 2]]), metrics.ranking([[points]], [[points[[0, 2, 1, 3]]]])) == (
        1,
        0,
    )


def test_the_commands(perceptron, tmp_path):
    for index, sample in enumerate(ROWS[:4]):
        np.savez(tmp_path / f"{index}.npz", **sample)
    cli, plan = ["-m", "predictor"], tmp_path / "plan.json"
    printed = python(
        *cli, "tune", perceptron, tmp_path, "-o", plan, "--precision", "int8", "--throughput", "--seconds", 0.02
    )
    assert "int8" in printed.stdout, printed.stderr
    assert python(*cli, "run", perceptron, tmp_path / "0.npz", "--plan", plan).returncode == 0
    rows = json.loads(python(*cli, "bench", perceptron, tmp_path / "0.npz", "--profile", "--json").stdout)["operators"]
    assert sum(row["operator"].startswith("matmul #") for row in rows) == 3
