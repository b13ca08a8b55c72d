"""TensorRT has no stand-in. Its options are recorded, and CUDA's provider runs the model."""

import numpy as np
import onnx
import pytest

from converters.runtime import CHECK_MARK
from predictor import AnalysisConfig, DeviceError, InputError, PrecisionType
from predictor.engines.gpu import driver, sessions, tensorrt
from tests.predictor.engines.gpu.stand_in.building import PROVIDER
from tests.predictor.engines.gpu.stand_in.machine import DOUBLING, on_gpu, pretend, rows

TENSORRT = ("enable_tensorrt_engine",), ("enable_tf32",)
RANGES = "set_trt_dynamic_shape_info", *({"x": [size, 2], "scalar": []} for size in (2, 8, 4))


@pytest.fixture
def opened(monkeypatch):
    """The options of each session. With `.is_split`, the model needs several engines."""
    recorded, open_model = type("Opened", (list,), {"is_split": False})(), sessions.open_model
    known = PROVIDER.with_name("libonnxruntime_providers_tensorrt.so").read_bytes()
    assert tensorrt.LACKS_RANGES.encode() in known

    def without_tensorrt(model, settings, providers):
        (name, options), cuda = providers
        assert [option for option in options if option.startswith("trt") and option.encode() not in known] == []
        recorded.append(options)
        if recorded.is_split and "trt_profile_min_shapes" in options:
            raise RuntimeError(f"Following input(s) {tensorrt.LACKS_RANGES}inner")
        session = open_model(model, settings, [cuda])
        session._providers.insert(0, name)
        return session

    monkeypatch.setattr(driver, "tensorrt_version", lambda: (10, 0, 0))
    monkeypatch.setattr(sessions, "open_model", without_tensorrt)
    return recorded


def profile(options):
    return [options.get(f"trt_profile_{bound}_shapes") for bound in ("min", "max", "opt")]


def tuned(path, may_build):
    return "enable_tuned_tensorrt_dynamic_shape", path, may_build


@pytest.fixture
def collected(tmp_path):
    """PaddleOCR's first start, which names the file before it exists. It needs no TensorRT."""
    path = tmp_path / "ranges.txt"
    model = on_gpu(DOUBLING, "enable_tensorrt_engine", ("collect_shape_range_info", path), tuned(path, True))
    for size in (2, 4, 4, 8):
        assert (model.run([rows(1, size)])[0] == 2).all()
    return path


def test_a_shape_outside_the_ranges_widens_them_if_building_is_allowed(collected, opened):
    model = on_gpu(DOUBLING, *TENSORRT, tuned(collected, True))
    for size in (8, 20, 9, 1):
        np.testing.assert_array_equal(model.run([rows(1, size)])[0], rows(2, size))
    assert list(map(profile, opened)) == [
        [f"x:{size}x2" for size in sizes] for sizes in ((2, 8, 4), (2, 20, 4), (1, 20, 4))
    ]


def test_a_shape_outside_the_ranges_is_otherwise_refused(collected, opened):
    for call in (tuned(collected, False), RANGES):
        model = on_gpu(DOUBLING, *TENSORRT, call)
        with pytest.raises(InputError, match=r"'x' has shape \[9, 2\], outside .* from \[2, 2\] to \[8, 2\]"):
            model.run([rows(1, 9)])
        assert (model.run([rows(1, 8)])[0] == 2).all()
    assert list(map(profile, opened)) == [["x:2x2", "x:8x2", "x:4x2"]] * 2


def test_a_model_in_several_engines_builds_them_as_shapes_come(collected, opened):
    opened.is_split = True
    assert (on_gpu(DOUBLING, *TENSORRT, tuned(collected, True)).run([rows(1, 20)])[0] == 2).all()
    assert list(map(profile, opened[1:])) == [[None] * 3]
    with pytest.raises(DeviceError, match="has none for inner. Pass allow_build_at_runtime=True"):
        on_gpu(DOUBLING, *TENSORRT, tuned(collected, False))


def test_what_tensorrt_would_ignore_is_refused(opened, tmp_path, monkeypatch):
    monkeypatch.delenv(tensorrt.TF32_VARIABLE, raising=False)
    for calls, cause in [
        ([*TENSORRT, ("set_gpu_memory_limit", 100)], "outside set_gpu_memory_limit"),
        (["enable_tensorrt_engine"], "NVIDIA_TF32_OVERRIDE=0.*enable_tf32"),
        ([("enable_tensorrt_engine", 2**30, 1, 3, PrecisionType.Int8)], "int8"),
        ([*TENSORRT, tuned(tmp_path / "absent", True)], "cannot be read from .*absent.*collect_shape_range_info"),
    ]:
        with pytest.raises(DeviceError, match=cause):
            on_gpu(DOUBLING, *calls)
    with pytest.raises(ValueError, match="min <= optim <= max"):
        AnalysisConfig().set_trt_dynamic_shape_info({"x": [4]}, {"x": [2]}, {"x": [3]})


def test_the_advice_names_the_version_that_the_provider_links():
    assert b"libnvinfer.so.10" in PROVIDER.with_name("libonnxruntime_providers_tensorrt.so").read_bytes()
    with pytest.raises(DeviceError, match=r"pip install 'tensorrt-cu1\d>=10,<11'"):
        on_gpu(DOUBLING, *TENSORRT)


def test_engines_are_kept_apart_by_what_they_were_built_with(opened, tmp_path, cache_folder, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(DOUBLING)
    monkeypatch.delenv(tensorrt.TF32_VARIABLE, raising=False)
    on_gpu(path, ("enable_tensorrt_engine", 2**30, 1, 3, PrecisionType.Half))
    pretend("compute capability", 75)  # It has no TF32.
    on_gpu(path, "enable_tensorrt_engine")
    pretend("compute capability", 80)
    monkeypatch.setenv(tensorrt.TF32_VARIABLE, "0")
    on_gpu(path, "enable_tensorrt_engine")
    on_gpu(DOUBLING, "enable_tensorrt_engine")
    *folders, from_bytes = (options.get("trt_engine_cache_path") for options in opened)
    assert [options["trt_fp16_enable"] for options in opened] == [True, False, False, False]
    assert len(set(folders)) == 3
    assert all(folder.startswith(str(cache_folder)) for folder in folders)
    assert from_bytes is None


@pytest.mark.parametrize(("label", "excluded"), [("input x", None), ("embedding", "Reshape")])
def test_checks_are_kept_from_tensorrt(opened, label, excluded):
    model = onnx.load_from_string(DOUBLING)
    model.graph.node[0].name = f"{label}/{CHECK_MARK}it is wrong~1"
    on_gpu(model.SerializeToString(), *TENSORRT)
    assert opened[0].get("trt_op_types_to_exclude") == excluded
