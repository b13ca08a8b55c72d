"""What needs neither a GPU nor the stand-in for one."""

import ctypes

import numpy as np
import onnx_ir as ir
import paddle
import pytest

from converters import conversion, runtime
from converters.graph import packing
from converters.options import ConversionOptions, Target
from converters.sources.finding import find_model
from predictor import DeviceError
from predictor.engines.gpu import driver
from predictor.engines.gpu.conv_search import ShapeWatcher, expected_seconds
from tests.models import dense_answer, load
from tests.oracle import export, floats, weight

X = floats(2, 4)
GPU = ("enable_use_gpu", 100, 0)


def test_no_driver(dense, monkeypatch):
    monkeypatch.setattr(driver.ort, "get_available_providers", lambda: [driver.CUDA])
    monkeypatch.setattr(driver, "driver", lambda: ctypes.CDLL("absent.so"))
    with pytest.raises(DeviceError, match="CUDA found no device.*driver"):
        load(dense, GPU)


def test_the_cpu_wheel_installed_over_ours(dense, monkeypatch):
    monkeypatch.setattr(driver.ort, "get_available_providers", lambda: [runtime.CPU])
    with pytest.raises(DeviceError, match="CUDA is not in this build.*CPU-only onnxruntime"):
        load(dense, GPU)


def test_the_cost_of_a_search_weighs_changes_by_their_rate():
    now, last, watcher = [0.0], [None], ShapeWatcher()

    def run(feeds):
        now[0] += 1 if feeds is last[0] else 11
        last[0] = feeds

    (pair, rate), *later = filter(None, (watcher.see({"x": np.zeros(n // 4)}) for n in range(40)))
    assert (rate, later) == (4 / 17, [])
    assert expected_seconds(run, pair, 0.1, lambda: now[0]) == pytest.approx(2)


def in_half(folder, **options):
    return conversion.convert(find_model(folder), ConversionOptions(), Target("gpu", half=True, **options))


def test_half_precision_spares_sensitive_operators(tmp_path):
    def network(x):
        hidden = paddle.nn.functional.relu(x @ weight(floats(4, 40)) + 1)
        return paddle.nn.functional.softmax(paddle.exp(hidden @ weight(floats(40, 9) / 40)) * 3)

    converted = in_half(export(tmp_path, network, X))
    assert converted.report.verification.status == "verified"
    assert 1e-5 < converted.report.verification.max_error < 1e-2
    kinds = {(node.op_type, node.outputs[0].dtype) for node in packing.unpack(converted.graph, converted.weights).graph}
    assert {name for name, dtype in kinds if dtype == ir.DataType.FLOAT16} == {"Cast", "MatMul", "Add", "Relu"}
    assert in_half(tmp_path, float32_ops=("matmul",)).report.verification.max_error < 1e-5


def test_half_precision_that_overflows_is_refused(tmp_path):
    report = in_half(export(tmp_path, lambda x: x @ weight(floats(4, 4) * 3e4) @ weight(floats(4, 4)), X)).report
    assert not report
    assert "the result of matmul" in report.verification.detail


def test_half_precision_inputs_and_outputs(dense):
    converted = in_half(dense, half_io=True)
    session = runtime.open_session(converted.graph, converted.weights, runtime.quiet_options())
    (result,) = session.run(None, {"x0": X.astype("float16")})
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, dense_answer(X), atol=0.02)
