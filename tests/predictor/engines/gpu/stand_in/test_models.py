"""Paddle's models on CUDA's provider, and the machines that it cannot use."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import paddle
import pytest

from converters import runtime
from converters.graph import graphs, nodes
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from predictor import ConversionError, DeviceError, PrecisionType, RunError
from predictor.engines.gpu import driver, sessions
from predictor.engines.gpu.placement import placement
from predictor.engines.onnx_runtime import open_model
from predictor.tensors import cuda_calls
from tests.models import load, onnx_model
from tests.oracle import export, floats, weight
from tests.predictor.engines.gpu.stand_in.machine import DOUBLING, on_gpu, pretend, rows

GPU = ("enable_use_gpu", 100, 0)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("driver version", 12040, r"too old.*CUDA 12\.4.*driver 580.*pip install .*1\.26"),
        ("driver status", 100, "CUDA has no device 0"),
        ("driver status", 3, "CUDA failed to start"),
        ("compute capability", 70, r"capability 7\.0.*V100.*use CUDA 12"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error(name, value, cause):
    pretend(name, value)
    with pytest.raises(DeviceError, match=cause):
        on_gpu(DOUBLING)


def test_a_missing_device_or_library_is_named(monkeypatch):
    with pytest.raises(DeviceError, match="no device 2: it sees 2"):
        on_gpu(DOUBLING, device=2)
    monkeypatch.setattr(driver, "load_library", lambda name, other: cuda_calls.load_library(f"absent-{name}", other))
    with pytest.raises(DeviceError, match="library cudart 1. is missing"):
        on_gpu(DOUBLING)


def test_onnx_runtimes_own_silent_return_to_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(sessions, "open_model", lambda model, settings, wanted: open_model(model, settings))
    with pytest.raises(DeviceError, match="CUDA is not in use"):
        on_gpu(DOUBLING)


def test_no_fallback_to_paddle_on_the_cpu(dense):
    with pytest.raises(ConversionError, match="CUDA was asked for"):
        load(dense, "enable_fallback", GPU, "enable_onednn_int8")


def test_a_paddle_model_gives_its_answer_and_takes_half_inputs(tmp_path):
    x, w = floats(2, 4), floats(4, 40)
    export(tmp_path, lambda x: x @ weight(w), x)
    model = load(tmp_path, GPU)
    np.testing.assert_allclose(model.run([x])[0], x @ w, atol=1e-5)
    assert not model.engine._one_at_a_time
    assert model.engine.session.get_provider_options()[driver.CUDA]["use_tf32"] == "0"
    (result,) = load(tmp_path, (*GPU, PrecisionType.Half), "enable_low_precision_io").run([x.astype("float16")])
    assert (result.dtype, result.shape) == (np.float16, (2, 40))


def traced(model, feeds):
    model.run(feeds)
    events = json.loads(Path(model.end_profiling()).read_bytes())
    return [event for event in events if event["name"].endswith("_kernel_time")]


def test_a_check_fails_on_cuda_where_gather_would_not(tmp_path):
    """The flag is an input, since the stand-in computes no comparison."""
    g, inputs = Builder(), [nodes.placeholder(*spec) for spec in [("bool", (), "bad"), ("int64", ("n",), "ids")]]
    g.label = "embedding"
    bad, ids = (Var(g, value) for value in inputs)
    found = g.Gather(floats(3, 200), failing_if(g, bad, ids, "an id is outside the table")).value
    graph = ir.Graph(inputs, [found], nodes=g.nodes, name="checked")
    model = on_gpu(ir.to_proto(graphs.as_model(graph)).SerializeToString(), ("enable_profile", tmp_path / "t"))
    events = traced(model, [np.array(False), np.array([9])])
    providers = {event["args"]["op_name"]: event["args"]["provider"] for event in events}
    assert providers["Reshape"] == providers["Gather"] == driver.CUDA
    with pytest.raises(RunError, match="in embedding, an id is outside the table"):
        model.run([np.array(True), np.array([9])])


@pytest.mark.parametrize("calls", [[], ["disable_rewrites"]])
def test_an_embeddings_check_survives_cudas_optimisers(tmp_path, monkeypatch, calls):
    export(tmp_path, lambda ids: paddle.nn.functional.embedding(ids, weight(floats(5, 200))), np.array([[1, 2]]))
    quiet_options = runtime.quiet_options

    def saving(*args):
        options = quiet_options(*args)
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        return options

    on_gpu(DOUBLING)  # The first session of a process opens a helper too.
    monkeypatch.setattr(runtime, "quiet_options", saving)
    model = load(tmp_path, GPU, *calls)
    graph = onnx.load(tmp_path / "optimised.onnx", load_external_data=False).graph
    makers = {name: node for node in graph.node for name in node.output}
    (gather,) = (node for node in graph.node if node.op_type == "Gather")
    check = makers[gather.input[1]]
    assert (check.op_type, runtime.CHECK_MARK in check.name) == ("Reshape", True)
    assert ("MemcpyToHost" in [node.op_type for node in graph.node]) == bool(calls)
    if calls:
        assert makers[check.input[1]].op_type == "MemcpyToHost"
    else:  # The CPU checks, so the stand-in can show it.
        assert model.run([np.array([[1, 4]])])[0].shape == (1, 2, 200)
        with pytest.raises(RunError, match="an id is out of range"):
            model.run([np.array([[1, 5]])])


def test_nodes_that_stay_on_the_cpu_are_listed(tmp_path):
    graph = "(float[2, 2] x) => (float y) { a = MatMul(x, x) d = Det(a) y = Relu(d) }"
    found = placement(traced(on_gpu(onnx_model(graph), ("enable_profile", tmp_path / "trace")), [rows(1)]))
    assert [[(row["kernel"], row["bytes"]) for row in listed] for listed in found.values()] == [
        [("Det", 4)],
        [("MemcpyToHost", 16), ("MemcpyFromHost", 4)],
    ]


def test_a_sort_of_any_length_loads(tmp_path):
    """ONNX Runtime's own way to leave a node to the CPU kills the process, if that node reads a size."""
    export(tmp_path, lambda x: paddle.argsort(x, stable=True), floats(2, 4), dynamic="all")
    assert load(tmp_path, GPU).get_output_count() == 1


@pytest.mark.parametrize("calls", [[], ["disable_rewrites"]])
def test_an_empty_axis_is_summed(tmp_path, calls):
    export(tmp_path, lambda x: x.sum(1), floats(2, 4), dynamic=(1,))
    np.testing.assert_array_equal(load(tmp_path, GPU, *calls).run([floats(2, 0)])[0], [0, 0])


def test_a_divisor_is_on_the_device_before_its_kernel_reads_it_back(tmp_path):
    export(tmp_path, lambda x: x % 3, np.arange(4))
    assert load(tmp_path, GPU).run([np.arange(4)])[0].shape == (4,)
