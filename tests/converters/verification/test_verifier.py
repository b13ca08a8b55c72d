"""Verification catches wrong graphs, and only those."""

import json
import shutil
import tempfile
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters import conversion
from converters.graph import matching
from converters.options import ConversionOptions
from converters.sources.finding import find_model
from converters.stages.converting import convert_source
from converters.verification import engines
from predictor import (
    AnalysisConfig,
    ConversionError,
    FallbackWarning,
    RewriteWarning,
    RunError,
    UncheckedWarning,
    create_predictor,
)
from tests.faults import without_lowering, without_repair
from tests.models import load
from tests.oracle import assert_same, export, floats, ints, legacy_op, paddle_outputs, since, weight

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
    with without_lowering(operator):
        found = report_of(tmp_path).verification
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
    with without_repair(repair):
        assert report_of(tmp_path).verification.status == "mismatch"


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


def test_a_value_on_a_quantisers_edge_is_a_near_tie(tmp_path):
    def network(x):
        inputs = {"X": legacy_op("cos", {"X": x * 1e-5}) * (10.5 / 127), "InScale": weight(np.ones(1, "f"))}
        kind = "fake_quantize_dequantize_moving_average_abs_max"
        return legacy_op(kind, inputs, ("Out", "OutScale"), ("float32",) * 2, bit_length=8, is_test=True)[0] * x

    export(tmp_path, network, X, legacy=True)
    for nudge in (1 - 1e-6, 1 + 1e-6):
        assert status_with(tmp_path, "cos", lambda g, x, nudge=nudge: g.Cos(x) * nudge) == "verified"
    assert status_with(tmp_path, "cos", lambda g, x: g.Cos(x) * 1.01) == "mismatch"


def test_paddle_runs_once_for_each_probe(tmp_path, monkeypatch):
    """Though the outputs need a look inside, and a near-tie falls the other way."""
    export(tmp_path / "model", lambda x: paddle.topk(paddle.cos(x * 1e-5), 3)[1], X)
    run = engines.native.run_fresh

    def counted(*args):
        tempfile.mkdtemp(prefix="run", dir=tmp_path)
        return run(*args)

    monkeypatch.setattr(engines.native, "run_fresh", counted)
    found = report_of(tmp_path / "model", lowerings={"cos": lambda g, x: g.Cos(x) + np.arange(6, dtype="f") * 2e-7})
    assert (found.verification.status, len(list(tmp_path.glob("run*")))) == ("verified", 2)


def test_random_operators_are_no_mismatch_but_hide_no_fault(tmp_path):
    export(tmp_path, lambda x: paddle.sin(x + paddle.randn(paddle.shape(x))), X)
    assert report_of(tmp_path).verification.status == "verified"
    assert report_of(tmp_path, lowerings={"sin": slightly_wrong_sine}).verification.status == "mismatch"


def test_a_fault_that_needs_a_batch_above_one(tmp_path):
    export(tmp_path, paddle.sin, X)
    assert not report_of(tmp_path, lowerings={"sin": lambda g, x: g.Sin(x[::-1])})


def test_a_wrong_rewrite_costs_only_the_rewrites(convnet, monkeypatch):
    wrong = matching.Rule("wrong", ("Relu",), lambda g, node: g.Abs(node[0]))
    monkeypatch.setattr("converters.rewrites.stages", lambda *_: [[wrong]])
    report = report_of(convnet)
    assert (report.verification.status, report.rewrites) == ("verified", {})


def test_a_mismatch_falls_back_and_names_the_layer(tmp_path):
    export(tmp_path, lambda: paddle.nn.Sequential(paddle.nn.Linear(6, 4), paddle.nn.Tanh()), X, traced=True)
    config = AnalysisConfig(tmp_path)
    config.register_lowering("tanh", slightly_wrong_sine)
    with pytest.warns(FallbackWarning, match=r"first divergence: pd_op.tanh \(.*layer .*Tanh.*off by up to"):
        assert create_predictor(config).backend == "paddle"


def status_with(folder, operator, lowering, **options):
    return report_of(folder, lowerings={operator: lowering}, **options).verification.status


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_coarse_type_loosens_only_what_is_computed_from_it(dtype, tmp_path):
    def network(x):
        coarse = x.astype(dtype).astype("float32")
        return paddle.sin(x).reshape(paddle.shape(coarse)), paddle.cos(coarse)

    export(tmp_path, network, X)
    assert status_with(tmp_path, "sin", lambda g, x: g.Sin(x) * 1.005) == "mismatch"
    assert status_with(tmp_path, "cos", lambda g, x: g.Cos(x) * 1.005) == "verified"
    assert status_with(tmp_path, "cos", lambda g, x: g.Cos(x) * 1.1) == "mismatch"


def test_a_near_tie_excuses_no_fault_behind_a_saturated_output(tmp_path):
    def network(x):
        return paddle.topk(paddle.cos(x * 1e-5), 3)[1], F.softmax(paddle.sin(x) * 1e6)

    export(tmp_path, network, X)
    lowerings = {"cos": lambda g, x: g.Cos(x) + np.arange(6, dtype="f") * 2e-7}
    assert report_of(tmp_path, lowerings=lowerings).verification.status == "verified"
    assert not report_of(tmp_path, lowerings=lowerings | {"sin": slightly_wrong_sine})


@pytest.mark.parametrize(
    "side", ["converters.stages.converting._Conversion._runner", f"{engines.__name__}.Reference._run_document"]
)
def test_a_failed_look_inside_verifies_nothing(side, tmp_path, monkeypatch):
    export(tmp_path, lambda x: F.softmax(paddle.sin(x) * 1e6), X)
    monkeypatch.setattr(side, lambda *_: 1 / 0)
    for samples in ([], [{"x0": X}]):
        found = report_of(tmp_path, samples=samples).verification
        assert (found.status, "the look inside failed" in found.detail) == ("unverified", True)


def test_the_look_inside_a_legacy_model_that_writes_its_scales_back(tmp_path):
    def network(x):
        helper = paddle.base.layer_helper.LayerHelper("quantised")
        kernel, scale = helper.create_variable_for_type_inference("float32"), weight(floats(6))
        kind, outputs = "fake_channel_wise_quantize_dequantize_abs_max", {"Out": kernel, "OutScale": scale}
        helper.append_op(type=kind, inputs={"X": weight(floats(6, 6))}, outputs=outputs, attrs={"bit_length": 8})
        product = legacy_op("matmul_v2", {"X": legacy_op("sin", {"X": x}), "Y": kernel})
        return legacy_op("softmax", {"X": product * 1e6})

    export(tmp_path, network, X, legacy=True)
    assert report_of(tmp_path).verification.status == "verified"
    assert status_with(tmp_path, "sin", slightly_wrong_sine) == "mismatch"


def test_a_fault_before_a_draw(tmp_path):
    export(tmp_path, lambda x: paddle.multinomial(paddle.sin(x) + 1.5), X)
    assert report_of(tmp_path).verification.status == "verified"
    assert status_with(tmp_path, "sin", slightly_wrong_sine) == "mismatch"


def test_mere_noise_is_not_called_verified(tmp_path):
    with pytest.warns(UncheckedWarning, match="only draws random numbers"):
        assert (
            load(export(tmp_path, paddle.bernoulli, floats(2, 6, low=0, high=1))).report.verification.status
            == "skipped"
        )


@pytest.fixture
def picky(tmp_path, cache_folder):
    """Takes only 2177 values a row, which is more than probes are fitted to."""
    return export(tmp_path / "model", lambda x: paddle.sin(x).reshape([0, 7, 311]), floats(2, 2177), dynamic="all")


def test_the_first_run_settles_an_unverified_model_once(picky, tmp_path):
    kept = shutil.copytree(picky, tmp_path / "kept")
    model = load(picky)
    assert model.report.verification.status == "unverified"
    shutil.rmtree(picky)
    with pytest.raises(RunError):
        model.run([floats(2, 5)])
    model.clone().run([floats(2, 2177)])
    assert model.report.verification.status == load(kept).report.verification.status == "verified"


def test_a_mismatch_on_the_first_run_raises(picky):
    model = load(picky, ("register_lowering", "sin", slightly_wrong_sine))
    for _ in range(2):
        with pytest.raises(ConversionError, match=r"pd_op\.sin"):
            model.run([floats(2, 2177)])


def wrong_where_large(g, node):
    """Right on every probe."""
    return g.Sin(g.Min(node[0], 5.0))


@pytest.fixture
def in_process(monkeypatch):
    """Converts here rather than in the worker, so that a test can plant a rewrite."""
    monkeypatch.setattr(conversion, "_convert", convert_source)

    def plant(replace):
        once = lambda g, node: None if "Min" in str(node[0].value.producer()) else replace(g, node)  # noqa: E731
        monkeypatch.setattr("converters.rewrites.stages", lambda *_: [[matching.Rule("wrong", ("Sin",), once)]])

    return plant


def test_the_first_run_keeps_only_the_graph_that_passed(picky, in_process):
    in_process(wrong_where_large)
    x = floats(2, 2177, low=6, high=9)
    want = paddle_outputs(picky, {"x0": x})
    model = load(picky)
    clone = model.clone()
    assert (model.report.verification.status, model.report.rewrites) == ("unverified", {"wrong": 1})
    with pytest.warns(RewriteWarning, match="off by") as caught:
        for runner in (model, model, clone):
            assert_same(runner.run([x]), want)
    assert [item.filename for item in caught] == [__file__]
    assert (clone.report.verification.status, clone.report.rewrites) == ("verified", {})
    with pytest.warns(RewriteWarning, match="off by") as caught:
        cached = load(picky)
        assert cached.report.verification.status == "verified"
        assert_same(cached.run([x]), want)
    assert len(caught) == 1


def test_rewrites_that_failed_do_not_return_on_the_first_run(picky, in_process):
    in_process(lambda g, node: 1 / 0)
    with pytest.warns(RewriteWarning, match="division by zero") as caught:
        model = load(picky)
        in_process(wrong_where_large)
        model.run([floats(2, 2177)])
    assert (len(caught), model.report.verification.status, model.report.rewrites) == (1, "verified", {})


def test_a_first_run_that_shows_nothing_leaves_the_next_to_be_compared(picky):
    model = load(picky, ("register_lowering", "sin", slightly_wrong_sine))
    assert np.isnan(model.run([np.full((1, 2177), np.nan, "f")])[0]).all()
    assert model.report.verification.status == "unverified"
    with pytest.raises(ConversionError, match=r"pd_op\.sin"):
        model.run([floats(2, 2177)])


def test_samples_replace_the_probes(picky):
    report = load(picky, ("set_verification_samples", {"x0": floats(3, 2177)})).report
    assert (report.verification.status, report.verification.compared[0][:19]) == ("verified", "x0 float32[3, 2177]")
    with pytest.raises(ValueError, match="x0"):
        load(picky, ("set_verification_samples", {"image": floats(3, 2177)}))


def test_a_model_that_paddle_cannot_load_runs_with_a_warning(tmp_path):
    path = export(tmp_path, paddle.sin, X) / "inference.json"
    path.write_text(path.read_text().replace("1.sin", "1.sin_v9"))
    lowered = ("register_lowering", "sin_v9", lambda g, x: g.Sin(x))
    for _ in ("converted", "cached"):
        with pytest.warns(UncheckedWarning, match="Paddle cannot load") as caught:
            np.testing.assert_allclose(load(tmp_path, lowered).clone().run([X])[0], np.sin(X), atol=1e-6)
        assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        load(tmp_path, lowered, "disable_verification")


def test_a_program_from_a_newer_paddle(tmp_path):
    path = export(tmp_path, paddle.sin, X) / "inference.json"
    document = json.loads(path.read_text())
    document["base_code"]["version"] = 99
    path.write_text(json.dumps(document))
    np.testing.assert_allclose(load(tmp_path).run([X])[0], np.sin(X), atol=1e-6)
    path.write_text(json.dumps(document).replace("1.sin", "1.sin_v9"))
    with pytest.raises(ConversionError, match=r"(?s)pd_op\.sin_v9.*newer Paddle.*cannot load it either"):
        create_predictor(AnalysisConfig(tmp_path))
