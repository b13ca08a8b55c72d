"""The second stage, on ONNX files: it keeps their interface and answer, and its check catches a wrong graph."""

import importlib.util

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper, parser

from converters.graph.matching import Rule
from converters.options import ConversionOptions, Target
from converters.sources.files import OnnxSource
from converters.stages.specialising import specialise
from converters.worker import jobs
from predictor import AnalysisConfig
from tests.models import load
from tests.oracle import assert_same, floats

IMAGE = floats(2, 4, 9, 7)
WEIGHTS = {"k": floats(16, 4, 3, 3), "s": floats(16, 1, 1), "m": floats(16, 16)}
LAYER = "c = Conv<pads=[1,1,1,1]>(x, k) h = Mul(c, s)"


def model_of(body, outputs="float[n,16,h,w] y", opset=17, inputs="float[n,4,h,w] x", ir_version=8):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}], producer_name: "someone", doc_string: "words">'
    model = parser.parse_model(f"{header} net ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    model.metadata_props.add(key="characters", value="abc")
    return model


def saved(model, folder, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def rewrites_row(path):
    return next(line for line in AnalysisConfig(path).summary().splitlines() if line.startswith("rewrites"))


BRANCH = """ t = ReduceSum<keepdims=0>(x) zero = Constant<value=float {0}>() p = Greater(t, zero)
    y = If<then_branch=a () => (float[n,16,h,w] u) { u = Relu(h) }, else_branch=b () => (float[n,16,h,w] v) {
        d = Conv<pads=[1,1,1,1]>(x, k) v = Mul(d, s) }>(p) """
MODELS = {
    "an old opset": model_of(f"{LAYER} y = Softmax<axis=1>(h)", opset=11),
    "a new opset": model_of(f"{LAYER} y = Relu(h)", opset=22, ir_version=10),
    "a branch": model_of(LAYER + BRANCH),
    "a stale output shape": model_of(f"{LAYER} y = Relu(h)", "float[1,16,5,5] y"),
    "labels": model_of(f"{LAYER} y = ArgMax<axis=1>(h)", "int64[n,1,h,w] y"),
    "an output that is read too": model_of(f"{LAYER} y = Relu(h)", "float[n,16,h,w] y, float[n,16,h,w] h"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_specialised_file_looks_and_answers_as_before(name, tmp_path):
    path = saved(MODELS[name], tmp_path)
    plain, model = load(path, "disable_rewrites"), load(path)
    assert "left out" not in rewrites_row(path)
    assert (model.inputs, model.outputs, model.report) == (plain.inputs, plain.outputs, None)
    assert model.get_model_metadata() == plain.get_model_metadata()
    for x in (IMAGE, -IMAGE):
        assert_same(model.run([x]), ort.InferenceSession(path).run(None, {"x": x}))


@pytest.mark.parametrize("axis", [1, 3])
def test_an_old_softmax_over_the_last_axis_is_one_node_again(axis):
    body = f"{LAYER} f = Flatten<axis={axis}>(h) p = Softmax(f) t = Shape(h) y = Reshape(p, t)"
    source = OnnxSource(model_of(body).SerializeToString())
    rewrites = specialise(source, ConversionOptions(), Target("cpu")).report.rewrites
    assert ("softmax_without_flattening" in rewrites) == (axis == 3)


def test_changed_external_weights_are_not_mistaken_for_the_old(tmp_path):
    path = saved(model_of(f"{LAYER} y = Relu(h)"), tmp_path, save_as_external_data=True, location="w", size_threshold=0)
    before = load(path).run([IMAGE])
    assert "left out" not in rewrites_row(path)
    (tmp_path / "w").write_bytes((np.fromfile(tmp_path / "w", "f") * 2).tobytes())
    assert_same(load(path).run([IMAGE]), [before[0] * 4])


def test_weights_that_are_inputs_can_still_be_fed(tmp_path):
    path = saved(model_of(f"{LAYER} y = Relu(h)", inputs="float[n,4,h,w] x, float[16,1,1] s"), tmp_path)
    assert "may change" in rewrites_row(path)
    assert not load(path).run({"x": IMAGE, "s": WEIGHTS["s"] * 0})[0].any()


def test_without_the_graph_packages_a_file_runs_as_it_is(tmp_path, cache_folder, monkeypatch):
    path = saved(MODELS["labels"], tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: not name.startswith("onnx"))
    with jobs.reporting_progress(pytest.fail):
        assert "they need onnx" in rewrites_row(path)
        assert load(path).run([IMAGE])[0].shape == (2, 1, 9, 7)


def outcome(model, monkeypatch, replace, target=Target("cpu")):  # noqa: B008
    """With a planted rewrite of Sin."""

    def once(g, node):
        return None if "planted" in node.raw.name else setattr(g, "label", "planted") or replace(g, node[0])

    monkeypatch.setattr("converters.rewrites.stages", lambda *_: [[Rule("planted", ("Sin",), once)]])
    result = specialise(OnnxSource(model.SerializeToString()), ConversionOptions(), target)
    return result if isinstance(result, str) else ""


HIDING = {
    "nothing": model_of(f"{LAYER} y = Sin(h)"),
    "saturation": model_of(f"{LAYER} z = Sin(h) b = Constant<value=float {{1e7}}>() l = Mul(z, b) y = Sigmoid(l)"),
    "a choice": model_of(f"{LAYER} z = Sin(h) y = ArgMax<axis=1>(z)", "int64[n,1,h,w] y"),
    "noise": model_of(f"{LAYER} z = Sin(h) r = RandomNormalLike(z) y = Add(z, r)"),
}


@pytest.mark.parametrize("behind", HIDING)
def test_a_wrong_rewrite_is_caught(behind, monkeypatch):
    assert outcome(HIDING[behind], monkeypatch, lambda g, x: g.Sin(x) * 1.0) == ""
    assert "off by" in outcome(HIDING[behind], monkeypatch, lambda g, x: g.Sin(x) * 1.01)


def test_a_near_tie_is_no_fault(monkeypatch):
    ties = model_of(f"{LAYER} z = Sin(h) q = Sin(h) y = Greater(z, q)", "bool[n,16,h,w] y")
    nudges = iter([1.000001, 1.0] * 9)
    assert outcome(ties, monkeypatch, lambda g, x: g.Sin(x) * next(nudges)) == ""


def test_half_precision_loosens_only_what_is_computed_in_it(monkeypatch):
    def nudged(model):
        return outcome(model, monkeypatch, lambda g, x: g.Sin(x) * 1.01, Target("gpu", half=True))

    assert nudged(model_of(f"{LAYER} y = Sin(h)")) == ""
    assert "off by" in nudged(model_of(f"{LAYER} y = Sin(x)", "float[n,4,h,w] y, float[n,16,h,w] h"))


def test_inputs_that_no_probe_suits_leave_the_file_as_it_is(tmp_path):
    body = "t = Constant<value=int64[2] {7, 311}>() y = Reshape(x, t)"
    assert "cannot be checked" in rewrites_row(saved(model_of(body, "float[7,311] y", inputs="float[n] x"), tmp_path))
