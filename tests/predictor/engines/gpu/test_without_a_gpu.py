"""The GPU's logic, run on the CPU through the same binding path, and its errors."""

import ctypes
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import paddle
import pytest

from converters import conversion, runtime
from converters.graph import packing
from converters.options import ConversionOptions, Target
from converters.sources.files import find_model
from predictor import AnalysisConfig, ConversionError, DeviceError, OutOfMemoryError, PrecisionType, RunError
from predictor import create_predictor as create
from predictor.engines.gpu import cuda, driver
from predictor.engines.gpu.conv_search import ShapeWatcher, expected_seconds
from predictor.engines.gpu.placement import placement
from predictor.engines.gpu.providers import providers
from predictor.engines.onnx_runtime import open_model
from predictor.tensors.binding import Device, DeviceArray, run_bound
from tests.models import dense_answer, load, through_handles
from tests.oracle import assert_same, export, floats, paddle_outputs, weight

X = floats(2, 4)
GPU = ("enable_use_gpu", 100, 0)


def fake_driver(version=13000, init=0, count=1):
    def writes(value):
        return lambda target: setattr(target._obj, "value", value) or 0

    return types.SimpleNamespace(
        cuDriverGetVersion=writes(version), cuInit=lambda _: init, cuDeviceGetCount=writes(count)
    )


@pytest.fixture
def machine(monkeypatch):
    """Pretends that ONNX Runtime has CUDA 13; the test supplies the libraries."""
    monkeypatch.setattr(driver.ort, "get_available_providers", lambda: [driver.CUDA])
    monkeypatch.setattr(driver.ort, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(driver.ort, "preload_dlls", lambda: None)
    libraries = {}
    monkeypatch.setattr(driver, "load_library", lambda name, _: libraries.get(name) or ctypes.CDLL("absent.so"))
    return libraries


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        (None, "CUDA found no device.*driver"),
        (fake_driver(version=12040), r"too old.*CUDA 12\.4"),
        (fake_driver(init=100), "CUDA has no device 0"),
        (fake_driver(init=3), "CUDA failed to start"),
        (fake_driver(), "CUDA library cudart 13 is missing"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error(dense, machine, library, cause):
    machine["libcuda.so.1"] = library
    config = AnalysisConfig(dense)
    config.enable_use_gpu(100, 0)
    with pytest.raises(DeviceError, match=cause):
        create(config)


def test_the_cpu_wheel_installed_over_ours(dense, monkeypatch):
    monkeypatch.setattr(driver.ort, "get_available_providers", lambda: [runtime.CPU])
    with pytest.raises(DeviceError, match="CUDA is not in this build.*CPU-only onnxruntime"):
        load(dense, GPU)


def test_onnx_runtimes_own_silent_return_to_the_cpu_is_caught(dense, monkeypatch):
    monkeypatch.setattr(cuda, "require_gpu", lambda settings: None)
    monkeypatch.setattr(cuda, "open_model", lambda model, settings, wanted: open_model(model, settings))
    with pytest.raises(DeviceError, match="CUDA is not in use"):
        load(dense, GPU)


@pytest.fixture
def on_cpu(monkeypatch):
    """Makes the GPU engine treat the CPU as its device. Returns the arguments of each session that it opens."""
    opened = []
    monkeypatch.setattr(cuda, "require_gpu", lambda settings: None)
    monkeypatch.setattr(
        cuda, "open_on_gpu", lambda model, settings, *how: opened.append(how) or open_model(model, settings)
    )
    monkeypatch.setattr(cuda, "Device", lambda *_: Device())
    monkeypatch.setattr(driver, "free_bytes", lambda device: 0)
    monkeypatch.setattr(driver, "pinned_bytes", lambda size: np.zeros(size, np.uint8))
    return opened


def test_no_fallback_to_paddle_on_the_cpu(unconvertible, on_cpu):
    with pytest.raises(ConversionError, match="CUDA was asked for"):
        load(unconvertible, "enable_fallback", GPU)


def test_one_predictors_output_feeds_another_where_it_lies(dense, two_inputs, on_cpu):
    first, second = load(dense, GPU), load(two_inputs, GPU)
    through_handles(first, X)
    result = first.get_output_handle("fetch_name_0")
    for name in ("x0", "x1"):
        second.get_input_handle(name).share_external_data(result)
    second.run()
    assert isinstance(result._required(), DeviceArray)
    assert np.from_dlpack(second.get_input_handle("x0")).ctypes.data == result._required().value.data_ptr()
    np.testing.assert_allclose(second.get_output_handle("fetch_name_1").copy_to_cpu(), 2 * dense_answer(X), atol=1e-5)
    assert (result.shape(), repr(result)[:30]) == ([2, 300], "Tensor('fetch_name_0', on cpu,")


def test_repeated_shapes_are_replayed_and_held_results_survive(convnet, on_cpu):
    model, images = load(convnet, GPU), [floats(1, 3, 80, 80, seed=seed) for seed in range(8)]
    held = []
    for image in images:
        model.get_input_handle("x0").copy_from_cpu(image)
        model.run()
        held.append(model.get_output_handle("fetch_name_0").numpy())
    assert (on_cpu[-1], len(model.engine._replayer._graphs)) == (("heuristic", True), 1)
    assert_same(held, [paddle_outputs(convnet, {"x0": image})[0] for image in images])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda image: through_handles(model.clone(), image)[0], images)), held)
    model.try_shrink_memory(0)
    assert not model.engine._replayer._graphs


def test_a_model_whose_data_decides_its_shapes_is_never_replayed(counter, on_cpu):
    assert load(counter, GPU).engine._replayer is None


def test_changing_shapes_lead_to_one_measurement(dense, on_cpu, monkeypatch):
    costs = iter([1.0, 2.0])
    monkeypatch.setattr(cuda, "expected_seconds", lambda *_: next(costs))
    model = load(dense, GPU)
    for rows in range(1, 12):
        np.testing.assert_allclose(through_handles(model, floats(rows, 4))[0], dense_answer(floats(rows, 4)), atol=1e-5)
    assert (on_cpu, model.engine._conv_search) == ([("heuristic",), ("default",)], "default")


def test_the_cost_of_a_search_weighs_changes_by_their_rate():
    now, last, watcher = [0.0], [None], ShapeWatcher()

    def run(feeds):
        now[0] += 1 if feeds is last[0] else 11
        last[0] = feeds

    (pair, rate), *later = filter(None, (watcher.see({"x": np.zeros(n // 4)}) for n in range(40)))
    assert (rate, later) == (4 / 17, [])
    assert expected_seconds(run, pair, 0.1, lambda: now[0]) == pytest.approx(2)


def test_other_libraries_tensors_are_ordered_on_the_users_stream(dense):
    streams = []
    source = types.SimpleNamespace(__dlpack__=lambda stream: streams.append(stream))
    feed = DeviceArray(runtime.to_ort_value(X), source)
    (result,) = run_bound(
        load(dense, ("set_cpu_kernels", "none")).engine.session, {"x0": feed}, ["fetch_name_0"], Device(stream=77), None
    )
    assert streams == [77]
    np.testing.assert_allclose(result.copy(), dense_answer(X), atol=1e-5)


def test_running_out_of_memory_is_a_clear_error_and_is_not_retried(dense, on_cpu, monkeypatch):
    model = load(dense, GPU)
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "run_bound", lambda *_: exec("raise RuntimeError('Available memory of 0 is smaller')"))
        with pytest.raises(OutOfMemoryError, match="CUDA ran out of memory"):
            model.run([X])
    np.testing.assert_allclose(through_handles(model, X)[0], dense_answer(X), atol=1e-5)
    with pytest.raises(RunError, match="predictor is on the CPU"):
        load(dense).run([DeviceArray(runtime.to_ort_value(X))])


def test_provider_options(dense, cache_folder):
    config = AnalysisConfig(dense)
    config.enable_use_gpu(100, 1)
    config.set_gpu_memory_limit(2)
    config.set_exec_stream(types.SimpleNamespace(cuda_stream=77))
    config.enable_tensorrt_engine(precision_mode=PrecisionType.Half)
    config.set_trt_dynamic_shape_info(*({"x0": [rows, 4], "inner": [rows]} for rows in (1, 8, 2)))
    (_, tensorrt), (_, cuda) = providers(config.resolved_settings(), "heuristic")
    assert (cuda["device_id"], cuda["use_tf32"], cuda["gpu_mem_limit"], cuda["user_compute_stream"]) == (
        1,
        0,
        2**21,
        "77",
    )
    assert [tensorrt[f"trt_profile_{bound}_shapes"] for bound in ("min", "max", "opt")] == [
        "x0:1x4",
        "x0:8x4",
        "x0:2x4",
    ]
    assert tensorrt["trt_fp16_enable"]
    assert tensorrt["trt_engine_cache_path"].startswith(str(cache_folder))
    config.set_model_buffer((dense / "inference.json").read_bytes(), (dense / "inference.pdiparams").read_bytes())
    assert "trt_engine_cache_path" not in providers(config.resolved_settings(), "heuristic")[0][1]


def test_placement():
    kinds = [("a", "Conv", driver.CUDA), ("b", "NonZero", runtime.CPU), ("c", "MemcpyToHost", driver.CUDA)]
    events = [{"name": n, "dur": 5, "args": {"op_name": k, "provider": p, "output_size": "64"}} for n, k, p in kinds]
    found = placement(events * 2)
    assert [[(row["node"], row["bytes"]) for row in rows] for rows in found.values()] == [[("b", 64)], [("c", 64)]]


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


def test_half_precision_inputs_and_outputs(dense, on_cpu):
    model = load(dense, (*GPU, PrecisionType.Half), "enable_low_precision_io")
    (result,) = through_handles(model, X.astype("float16"))
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, dense_answer(X), atol=0.02)
