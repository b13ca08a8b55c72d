import json
from dataclasses import replace

import numpy as np
import onnx
import paddle
import pytest

import predictor
from converters import conversion
from converters.graph import packing
from converters.options import ConversionOptions
from converters.sources.files import find_model
from converters.worker.client import Worker
from predictor import AnalysisConfig, ModelError
from predictor.batching import is_proved
from predictor.engines import openvino
from predictor.settings.plan import Plan
from predictor.tuning import metrics, search
from tests.models import load, python
from tests.oracle import export, floats, weight

IMAGES = [{"x0": floats(1, 3, 16, 16, seed=seed)} for seed in range(8)]


def tune(model, samples=IMAGES, **wishes):
    return predictor.tune(AnalysisConfig(model), samples, seconds=0.02, **wishes)


@pytest.fixture
def preferring(monkeypatch):
    """Makes one precision the fastest on ONNX Runtime's own provider, since tests are never timed."""

    def prefer(precision):
        def rate(workers, *_):
            plan = workers[0].settings.plan
            return 2 if (plan.provider, plan.precision) == ("cpu", precision) else 1

        monkeypatch.setattr(search, "runs_per_second", rate)

    return prefer


def test_reduced_precision_is_tried_only_when_asked_for(convnet):
    assert {row["precision"] for row in tune(convnet).measurements} == {"fp32"}


def test_a_calibrated_plan_is_saved_loaded_and_tied_to_its_model(convnet, dense, tmp_path, preferring):
    preferring("int8")
    tune(convnet, min_agreement=0.9).save(tmp_path / "plan.json")
    want, got = (
        [m.run(x) for x in IMAGES] for m in (load(convnet), load(convnet, ("set_tuning_plan", tmp_path / "plan.json")))
    )
    assert 1e-4 < metrics.relative_error(want, got) < 0.1
    with pytest.raises(ModelError, match="another model"):
        load(dense, ("set_tuning_plan", tmp_path / "plan.json"))
    (tmp_path / "plan.json.onnx").write_bytes(b"other")
    with pytest.raises(ModelError, match="damaged"):
        Plan.load(tmp_path / "plan.json")


def test_the_budget_is_judged_on_samples_that_calibration_did_not_see(convnet, preferring):
    preferring("int8")
    louder = [{"x0": sample["x0"] * (30 if index % 2 else 1)} for index, sample in enumerate(IMAGES)]
    assert tune(convnet, louder, min_agreement=0.9).precision == "fp32"


def test_too_few_results_cannot_show_a_high_agreement(convnet, preferring):
    preferring("int8")
    with pytest.raises(ValueError, match="hold 4 results.* takes 98 or more"):
        tune(convnet, min_agreement=0.99, metric="top1")
    assert metrics.expected(metrics.Share.of([True] * 98)) == pytest.approx(0.99)
    assert metrics.expected(metrics.Share.of([True] * 99 + [False])) < 0.99


def test_loud_channels_do_not_drown_the_others(tmp_path, preferring):
    preferring("int8-dynamic")
    loudness = np.float32([100] + [1] * 31)
    model = export(tmp_path, lambda x: x @ weight(floats(32, 8) / loudness[:, None]), floats(4, 32))
    samples = [{"x0": floats(16, 32, seed=seed) * loudness} for seed in range(4)]
    plan = tune(model, samples, min_agreement=0.95, precisions=["int8-dynamic"])
    assert (plan.precision, plan.float_layers) == ("int8-dynamic", [])


def test_a_sensitive_layer_stays_in_float32(tmp_path, preferring):
    def network(x):
        spiky = x @ weight(floats(8, 8)) * weight(np.float32([1000] + [1] * 7))
        return paddle.nn.functional.leaky_relu(spiky, 0.5) @ weight(floats(8, 8) * np.float32([0] + [1] * 7)[:, None])

    preferring("int8-dynamic")
    samples = [{"x0": floats(4, 8, seed=seed)} for seed in range(4)]
    plan = tune(export(tmp_path, network, floats(4, 8)), samples, min_agreement=0.95, precisions=["int8-dynamic"])
    assert (plan.precision, len(plan.float_layers)) == ("int8-dynamic", 1)
    assert is_proved(load(tmp_path))
    assert not is_proved(load(tmp_path, ("set_tuning_plan", plan)))


def test_a_calibrated_linear_layer_runs_in_integers(tmp_path, preferring):
    preferring("int8")
    model = export(tmp_path, lambda x: x @ weight(floats(16, 8)) + weight(floats(8)), floats(4, 16))
    samples = [{"x0": floats(64, 16, seed=seed)} for seed in range(8)]
    plan = tune(model, samples, min_agreement=0.9)
    assert [n.op_type for n in onnx.load_from_string(plan.graph).graph.node][:2] == [
        "QuantizeLinear",
        "MatMulIntegerToFloat",
    ]
    want, got = ([m.run(x) for x in samples] for m in (load(model), load(model, ("set_tuning_plan", plan))))
    assert 1e-4 < metrics.relative_error(want, got) < 0.05


def test_an_onnx_model(convnet, tmp_path, preferring):
    preferring("int8")
    (path,) = packing.save_job(None, conversion.convert(find_model(convnet), ConversionOptions()), tmp_path / "m.onnx")
    assert tune(path, min_agreement=0.9).precision == "int8"


def test_openvino_is_float32_unless_asked(convnet):
    if reason := openvino.unavailable():
        with pytest.raises(predictor.DeviceError, match="OpenVINO"):
            load(convnet, "enable_openvino_engine")
        pytest.skip(reason)
    model = load(convnet, "enable_openvino_engine")
    assert "OpenVINO" in model.engine.session.get_providers()[0]
    assert metrics.relative_error([load(convnet).run(IMAGES[0])], [model.run(IMAGES[0])]) < 1e-5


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
    for text, cause in (
        (json.dumps(stored | {"format": 2}), "newer"),
        (json.dumps(stored | {"threads": "2"}), "threads must be a whole number"),
        (json.dumps(stored)[:-1] + ",}", "line 1 column"),
        ("[]", "not a tuning plan"),
        ("", "not a tuning plan"),
    ):
        path.write_text(text)
        with pytest.raises(ModelError, match=cause):
            Plan.load(path)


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


def test_the_commands(convnet, tmp_path):
    for index, sample in enumerate(IMAGES[:4]):
        np.savez(tmp_path / f"{index}.npz", **sample)
    cli, plan = ["-m", "predictor"], tmp_path / "plan.json"
    printed = python(
        *cli, "tune", convnet, tmp_path, "-o", plan, "--precision", "int8", "--throughput", "--seconds", 0.02
    )
    assert "int8" in printed.stdout, printed.stderr
    assert python(*cli, "run", convnet, tmp_path / "0.npz", "--plan", plan).returncode == 0
    rows = json.loads(python(*cli, "bench", convnet, tmp_path / "0.npz", "--profile", "--json").stdout)["operators"]
    assert sum(row["operator"].startswith("conv2d #") for row in rows) == 3


@pytest.mark.parametrize("dynamic", [(0,), ()], ids=["row_by_row", "fixed_batch"])
def test_close_calls_are_rechecked_in_float32(dynamic, tmp_path, monkeypatch):
    def classifier(x):
        scores = paddle.nn.functional.relu(x @ weight(floats(16, 32))) @ weight(floats(32, 1) + floats(32, 10) / 20)
        return scores, scores[:, :2] * 2

    def rate(workers, *_):
        return 2 if b"TopK" in workers[0].settings.plan.graph else 1

    def noting_rough_graphs(worker, message, *args, **options):
        rough.extend(message[1:2] if message[0] == "with_recheck" else [])
        return exchange(worker, message, *args, **options)

    rough, exchange = [], Worker.exchange
    monkeypatch.setattr(Worker, "exchange", noting_rough_graphs)
    monkeypatch.setattr(search, "runs_per_second", rate)
    rows, model = 2, export(tmp_path, classifier, floats(2, 16), dynamic=dynamic)
    seen, fresh = ([{"x0": floats(rows, 16, seed=seed)} for seed in range(first, first + 500)] for first in (0, 500))
    plan = tune(model, seen, min_agreement=0.99, metric="top1", precisions=["int8"])
    plan.save(tmp_path / "plan.json")
    models = load(model), load(model, ("set_tuning_plan", tmp_path / "plan.json"))
    want, got = ([m.run(x) for x in fresh] for m in models)
    unchecked = load(model, ("set_tuning_plan", replace(plan, graph=rough[0])))
    assert metrics.top1(want, list(map(unchecked.run, fresh))) < 0.98
    assert metrics.top1(want, got) >= 0.99
    is_exact = [np.isclose(a[1], b[1], rtol=1e-5, atol=1e-5).all(1) for a, b in zip(want, got)]
    assert 0.05 < np.mean(is_exact) < 0.9
    assert any(one != other for one, other in is_exact) == bool(dynamic) == is_proved(models[1])


@pytest.mark.parametrize(("spread", "holds"), [(0.3, True), (0.005, False)])
def test_a_ranking_must_hold_among_all_the_samples(spread, holds, tmp_path):
    model = export(tmp_path, lambda x: x @ weight(floats(16, 16)), floats(1, 16))
    offsets = np.float32([0, 0.2, 0.6, 1.4])[:, None]  # In fours, of which judging sees only two.
    rows = [row for seed in range(20) for row in floats(16, seed=seed) + spread * offsets * floats(16, seed=99 + seed)]
    samples = [{"x0": row[None]} for row in rows]
    plan = tune(model, samples, min_agreement=0.9, metric="ranking", precisions=["int8"])
    assert next(row for row in plan.measurements if row["precision"] == "int8")["accurate"] == holds


def test_rechecking_the_best_position_in_texts_of_any_length(tmp_path, preferring):
    preferring("int8")
    model = export(tmp_path, lambda x: (x @ weight(floats(16, 2)))[:, :, 0], floats(1, 3, 16), dynamic=(0, 1))
    samples = [{"x0": floats(4, 1, 16, seed=seed) + floats(4, 1 + seed % 7, 16, seed=seed) / 20} for seed in range(200)]
    plan = tune(model, samples, min_agreement=0.98, metric="top1", precisions=["int8"])
    first = next(row for row in plan.measurements if row["precision"] == "int8")
    assert first["accurate"]
    assert first["rechecked"] > 0.1
