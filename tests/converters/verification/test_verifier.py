"""Verification catches wrong graphs, and only those."""

import json
import shutil

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters.files import find_model
from converters.options import ConversionOptions
from converters.pipeline import convert_source
from converters.rewrites import engine
from converters.verification.compare import compare
from predictor import AnalysisConfig, ConversionError, FallbackWarning, RunError, create_predictor
from tests.models import load
from tests.oracle import export, floats, ints, since, weight

X, IMAGE = floats(2, 6), floats(2, 4, 7, 9)


def report_of(folder, **options):
    return convert_source(find_model(folder), ConversionOptions(**options)).report


def lstm(x, lengths):
    return paddle.nn.LSTM(4, 3)(x, sequence_length=lengths)[0]


def rois(x, boxes, counts):
    return paddle.vision.ops.roi_align(x, boxes, counts, 2, sampling_ratio=2)


BOXES = np.float32([[0, 0, 4, 4], [1, 2, 5, 6], [2, 1, 7, 3]])
# What stock paddle2onnx gets silently wrong, by the lowering that cures it.
FAULTS = {
    "pool2d": (lambda x: F.adaptive_avg_pool2d(x, 4), [IMAGE], (0,)),
    "prelu": (lambda x: F.prelu(x, weight(floats(4)), "NHWC"), [floats(2, 4, 4, 4)], (0,)),
    "rnn": (lstm, [floats(2, 5, 4), np.array([5, 3])], [(0, 1), (0,)]),
    "roi_align": (rois, [IMAGE, BOXES, np.int32([1, 2])], (0,)),
    "put_along_axis": (lambda x, i: paddle.put_along_axis(x, i, x[:, :1], 1, "mul"), [X, ints(2, 1)], ()),
    "scale": (lambda x: paddle.scale(x, 2.5, 0.5), [ints(2, 3, low=1)], (0,)),
}


@pytest.mark.parametrize("operator", FAULTS)
def test_a_lowering_switched_off_is_caught_and_named(operator, tmp_path):
    function, inputs, dynamic = FAULTS[operator]
    export(tmp_path, function, *inputs, dynamic=dynamic)
    assert report_of(tmp_path).verification.status == "verified"
    found = report_of(tmp_path, lowerings={operator: None}).verification
    assert (found.status, found.diverges_at.operator) == ("mismatch", f"pd_op.{operator}")


def test_probes_find_indices_that_fit_a_small_tensor(tmp_path):
    inputs = floats(2, 2), ints(5, high=2), ints(5, high=2), floats(5)
    export(tmp_path, lambda x, i, j, v: paddle.index_put(x, [i, j], v, True), *inputs, dynamic=[(), (0,), (0,), (0,)])
    assert report_of(tmp_path).verification.status == "verified"


@pytest.mark.parametrize(
    ("repair", "function"),
    [
        pytest.param("narrow_float_attributes", lambda x: F.leaky_relu(x, 0.3), marks=since(3, 3, "it saves float32")),
        ("correct_result_types", lambda x: x.equal_all(x)),
    ],
)
def test_a_repair_switched_off_is_caught(repair, function, tmp_path):
    assert report_of(export(tmp_path, function, X))
    assert report_of(tmp_path, skipped_steps={repair}).verification.status == "mismatch"


def slightly_wrong_sine(g, x):
    return g.Sin(x) * 1.01


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: F.softmax(y * 1e4),
        lambda y: y.argmax(axis=1),
        lambda y: paddle.masked_select(y, y > 5),
        lambda y: F.sigmoid(y * 20 - 40),
    ],
    ids=["saturated", "discrete", "empty", "vanishing"],
)
def test_a_fault_behind_an_output_that_proves_nothing(hide, tmp_path):
    export(tmp_path, lambda x: hide(paddle.sin(x)), X)
    assert report_of(tmp_path).verification.status == "verified"
    found = report_of(tmp_path, lowerings={"sin": slightly_wrong_sine}).verification
    assert (found.status, found.diverges_at.operator) == ("mismatch", "pd_op.sin")


def test_rounding_that_reorders_near_ties_is_no_mismatch(tmp_path):
    def nudged(g, x):
        return g.Cos(x) + np.arange(6, dtype="f") * 2e-7

    export(tmp_path, lambda x: paddle.take_along_axis(x, paddle.topk(paddle.cos(x * 1e-5), 3)[1], 1), X)
    found = report_of(tmp_path, lowerings={"cos": nudged}).verification
    assert found.status == "verified"
    assert "piecewise" in found.compared[0]


def test_random_operators_are_no_mismatch_but_hide_no_fault(tmp_path):
    export(tmp_path, lambda x: paddle.sin(x + paddle.randn(paddle.shape(x))), X)
    assert report_of(tmp_path).verification.status == "verified"
    assert report_of(tmp_path, lowerings={"sin": slightly_wrong_sine}).verification.status == "mismatch"


def test_a_fault_that_needs_a_batch_above_one(tmp_path):
    export(tmp_path, paddle.sin, X)
    assert not report_of(tmp_path, lowerings={"sin": lambda g, x: g.Sin(x[::-1])})


def test_a_wrong_rewrite_costs_only_the_rewrites(convnet, monkeypatch):
    wrong = engine.Rule("wrong", ("Relu",), lambda g, node: g.Abs(node[0]))
    monkeypatch.setattr("converters.rewrites.stages", lambda target: [[wrong]])
    report = report_of(convnet)
    assert (report.verification.status, report.rewrites) == ("verified", {})


def test_a_mismatch_falls_back_and_names_the_layer(tmp_path):
    export(tmp_path, lambda: paddle.nn.Sequential(paddle.nn.Linear(6, 4), paddle.nn.Tanh()), X, traced=True)
    config = AnalysisConfig(tmp_path)
    config.register_lowering("tanh", slightly_wrong_sine)
    with pytest.warns(FallbackWarning, match=r"first divergence: pd_op.tanh \(.*layer .*Tanh.*off by up to"):
        assert create_predictor(config).backend == "paddle"


@pytest.fixture
def picky(tmp_path, cache_folder):
    """Takes only 77 values a row, and does not say so."""
    return export(tmp_path / "model", lambda x: paddle.sin(x).reshape([0, 7, 11]), floats(2, 77), dynamic="all")


def test_the_first_run_settles_an_unverified_model_once(picky, tmp_path):
    kept = shutil.copytree(picky, tmp_path / "kept")
    model = load(picky)
    assert model.report.verification.status == "unverified"
    shutil.rmtree(picky)
    with pytest.raises(RunError):
        model.run([floats(2, 5)])
    model.clone().run([floats(2, 77)])
    assert model.report.verification.status == load(kept).report.verification.status == "verified"


def test_a_mismatch_on_the_first_run_raises(picky):
    model = load(picky, ("register_lowering", "sin", slightly_wrong_sine))
    for _ in range(2):
        with pytest.raises(ConversionError, match=r"pd_op\.sin"):
            model.run([floats(2, 77)])


def test_samples_replace_the_probes(picky):
    report = load(picky, ("set_verification_samples", {"x0": floats(3, 77)})).report
    assert (report.verification.status, report.verification.compared[0][:17]) == ("verified", "x0 float32[3, 77]")
    with pytest.raises(ValueError, match="x0"):
        load(picky, ("set_verification_samples", {"image": floats(3, 77)}))


def test_a_program_from_a_newer_paddle(tmp_path):
    path = export(tmp_path, paddle.sin, X) / "inference.json"
    document = json.loads(path.read_text())
    document["base_code"]["version"] = 99
    path.write_text(json.dumps(document))
    np.testing.assert_allclose(load(tmp_path).run([X])[0], np.sin(X), atol=1e-6)
    path.write_text(json.dumps(document).replace("1.sin", "1.sin_v9"))
    with pytest.raises(ConversionError, match=r"(?s)pd_op\.sin_v9.*newer Paddle.*cannot load it either"):
        create_predictor(AnalysisConfig(tmp_path))


def test_what_counts_as_the_same():
    table = np.float32([[1, 0.9, 100, 200, 600, 500]] * 2)
    assert not compare(table * (1 + 1e-5), table).problem
    assert compare(table + np.float32([0, 0.01, 0, 0, 0, 0]), table).problem
    special = np.float32([np.nan, np.inf, 1])
    assert compare(special, special).error == 0
    for other in (np.float32([0, np.inf, 1]), special.astype("float64"), special[None]):
        assert compare(other, special).problem
