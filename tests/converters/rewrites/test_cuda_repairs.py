import numpy as np
import onnx
import paddle
import pytest

from converters import conversion, installed, runtime
from converters.graph.cuda_overlap import runs_may_overlap
from converters.graph.matching import try_rule
from converters.options import REPAIRED_FOR_CUDA, ConversionOptions, Target
from converters.rewrites.cuda_repairs import repair_for_cuda
from converters.sources.files import OnnxSource
from converters.sources.finding import find_model
from converters.stages.converting import convert_source
from converters.stages.specialising import specialise
from tests.converters.kernels.harness import graph_of
from tests.converters.rewrites.cuda_traps import TRAPS
from tests.oracle import assert_same, export, floats, paddle_outputs, session_for


@pytest.mark.parametrize(
    ("left", "right", "is_expanded"),
    [
        ([3, 1], [3], True),
        (["a", "b"], ["c"], True),
        ([3, 3], [3], False),
        ([3, 3], [1, 1], False),
        (["a"], ["b"], False),
    ],
)
def test_batches_that_could_be_taken_for_alike_are_expanded(left, right, is_expanded):
    repair_for_cuda(graph := graph_of(lambda g, x, y: x @ y, [*left, 2, 4], [*right, 4, 7]))
    assert ("Expand" in [node.op_type for node in graph]) == is_expanded
    x, y = (
        floats(*({"a": 3, "b": 1, "c": 3}.get(size, size) for size in batch), *matrix)
        for batch, matrix in ((left, (2, 4)), (right, (4, 7)))
    )
    assert_same(session_for(graph).run(None, {"x0": x, "x1": y}), [x @ y])


@pytest.mark.parametrize("axes", [[1], [-1, 0], None])
def test_a_reduction_that_may_be_empty_keeps_its_axes(axes):
    repair_for_cuda(graph := graph_of(lambda g, x: g.ReduceSum(x, axes, keepdims=0), [2, "n"]))
    assert [node.attributes["keepdims"].value for node in graph if node.op_type == "ReduceSum"] == [1]
    for x in (floats(2, 0), floats(2, 5)):
        assert_same(session_for(graph).run(None, {"x0": x}), [np.asarray(x.sum(axes and tuple(axes)))])


def operators(model):
    return [node.op_type for node in onnx.load_from_string(bytes(model.graph)).graph.node]


def answer(model, feeds):
    return runtime.open_session(model.graph, model.weights, runtime.quiet_options()).run(None, feeds)


@pytest.mark.parametrize("name", TRAPS)
def test_a_repair_keeps_paddles_answer(tmp_path, name):
    added, function, *arrays = TRAPS[name]
    export(tmp_path, function, *arrays, dynamic="all")
    portable = convert_source(find_model(tmp_path), options := ConversionOptions(verify=False))
    repaired = specialise(portable, options, REPAIRED_FOR_CUDA)
    assert operators(repaired).count(added) > operators(portable).count(added)
    feeds = {f"x{index}": array for index, array in enumerate(arrays)}
    assert_same(answer(repaired, feeds), paddle_outputs(tmp_path, feeds))


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_a_scatter_finds_no_nan_in_its_target(reduction):
    def graph():
        return graph_of(lambda g, x, y: g.ScatterElements(x, [0, 0, 1], y, reduction=reduction), [3], [3])

    repair_for_cuda(repaired := graph())
    (scatter,) = (node for node in repaired if node.op_type == "ScatterElements")
    assert scatter.inputs[0].producer().op_type == "Where"
    feeds = {"x0": np.float32([np.nan, 2, np.nan]), "x1": np.float32([4, 5, 6])}
    assert_same(session_for(repaired).run(None, feeds), session_for(graph()).run(None, feeds))


def test_a_recurrent_layer_checks_its_input_itself():
    def layer(g, x):
        return g.GRU(x, floats(1, 6, 4), floats(1, 6, 2), hidden_size=2)

    repair_for_cuda(graph := graph_of(layer, [5, 1, "n"]))
    assert session_for(graph).run(None, {"x0": floats(5, 1, 4)})[0].shape == (5, 1, 1, 2)
    with pytest.raises(Exception, match="another size than its weights"):
        session_for(graph).run(None, {"x0": floats(5, 1, 3)})


@pytest.mark.parametrize(
    ("network", "may_overlap"),
    [
        (lambda g, x: g.Softmax(x.transpose(1, 0) @ x + 1, axis=1), True),
        (lambda g, x: g.Softmax(x, axis=0), False),
        (lambda g, x: g.LogSoftmax(x.transpose(1, 0) + 1), False),
        (lambda g, x: g.Einsum(x, x, equation="ab,cb->ac"), False),
        (lambda g, x: g.SequenceAt(g.SequenceConstruct(x), np.int64(0)), False),
    ],
)
def test_runs_overlap_only_if_every_kernel_names_its_stream(network, may_overlap):
    assert runs_may_overlap(graph_of(network, [2, 3])) == may_overlap


def onnx_source(opset, text):
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : {opset}]> graph {text}')
    return OnnxSource(model.SerializeToString())


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("rewrite", [False, True])
def test_an_onnx_model_that_takes_no_rewrites_is_repaired_for_any_rank(opset, rewrite):
    source = onnx_source(
        opset,
        """(float[] x, float[] y, float[1] bias) => (float[] z) <float[1] bias = {2}> {
            product = MatMul(x, y)
            z = Add(product, bias)
        }""",
    )
    model = conversion.specialise_onnx(source, ConversionOptions(rewrite=rewrite), Target("gpu"))
    assert operators(model).count("Expand") == 2
    for left, right in [((3, 1, 2, 4), (3, 4, 7)), ((4,), (3, 4, 7)), ((3, 2, 4), (4,)), ((2, 4), (4, 7))]:
        feeds = {"x": (x := floats(*left)), "y": (y := floats(*right))}
        assert_same(answer(model, feeds), [x @ y + 2])
        assert_same(answer(model, feeds | {"bias": np.float32([5])}), [x @ y + 5])


def test_an_onnx_model_that_needs_no_repair_is_left_as_it_is():
    source = onnx_source(17, "(float[a, 2, 4] x, float[a, 4, 7] y) => (float[a, 2, 7] z) { z = MatMul(x, y) }")
    assert not conversion.specialise_onnx(source, ConversionOptions(rewrite=False), Target("gpu")).graph


def test_a_paddle_model_never_reaches_cuda_unrepaired(tmp_path, monkeypatch):
    export(tmp_path, paddle.matmul, x := floats(3, 1, 2, 4), y := floats(3, 4, 7), dynamic=())
    source, options, run_job = find_model(tmp_path), ConversionOptions(), conversion.run_job
    assert "Expand" not in operators(conversion.convert(source, options))

    def failing(job, *args):
        if not args[-1].only_repairs:
            raise RuntimeError("it crashed")
        return run_job(job, *args)

    monkeypatch.setattr(conversion, "run_job", failing)
    model = conversion.convert(source, options, Target("gpu"))
    assert "Expand" in operators(model) and model.report.rewrite_failure == "it crashed"
    assert_same(answer(model, {"x0": x, "x1": y}), [x @ y])

    monkeypatch.setattr(conversion, "run_job", lambda *_: "it crashed again")
    assert "safe for CUDA" in conversion.convert(source, ConversionOptions(), Target("gpu", "cuda")).report.failure
    monkeypatch.setattr(installed, "lacking_to_specialise", lambda *_: "onnx")
    assert "--device gpu" in conversion.convert(source, options, Target("gpu", "cuda")).report.failure


def as_unstable(graph):
    """Its first sort takes the last of equal values first."""
    raw = next(node for node in graph if node.op_type == "TopK")

    def backwards(g, node):
        values, order = g.TopK(node[0][:, ::-1], node[1], outputs=2, **node.attrs)
        return [values, node[0].size(1) - 1 - order]

    assert try_rule(backwards, raw)
    return graph


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("length", "wanted"), [(300, 40), (300, 300), (300, 1), (300, 0), (1, 1)])
def test_equal_values_keep_their_order(largest, length, wanted):
    def graph():
        return graph_of(lambda g, x: g.TopK(x, [wanted], axis=1, largest=largest, outputs=2), [2, "n", 3])

    repair_for_cuda(repaired := graph())
    feeds = {"x0": (floats(2, length, 3) * 3).round()}
    want = session_for(graph()).run(None, feeds)
    assert_same(session_for(as_unstable(repaired)).run(None, feeds), want)
    if wanted > 1:
        assert (session_for(as_unstable(graph())).run(None, feeds)[1] != want[1]).any()
