"""Our names, signatures and behaviour beside paddle.inference's."""

import inspect
import re

import numpy as np
import paddle
import pytest
from paddle import inference

import predictor
from predictor.config.paddle_hints import PaddleConfigMethods
from predictor.engines.shape_ranges import read_ranges
from tests.models import load, through_handles
from tests.oracle import assert_same, floats, since

X = floats(2, 4)
CLASSES = ["Config", "Predictor", "Tensor", "PredictorPool", "InternalUtils", "XpuConfig"]
GETTERS = [name for name, method in vars(PaddleConfigMethods).items() if getattr(method, "kind", "") == "getter"]
GETTERS = [name for name in GETTERS if name != "xpu_config"] + ["use_gpu", "model_dir", "prog_file", "params_file"]


def public(item):
    return {name for name in dir(item) if not name.startswith("_")}


def paddle_parameters(method):
    """(name, has a default), from the signature that pybind11 puts in the docstring. Unnamed ones are argN."""
    line = re.sub(r"\[[^\[\]]*(\[[^\[\]]*\])?[^\[\]]*\]", "", method.__doc__.splitlines()[0])
    return [(name, " = " in rest) for name, rest in re.findall(r"(\w+): ([^,]*?(?:<.*?>)?)(?=, \w+: |\) ->)", line)]


def test_every_public_name_exists():
    assert {*inference.__all__, "InternalUtils"} <= set(predictor.__all__)
    for name in CLASSES:
        assert public(getattr(inference, name)) <= public(getattr(predictor, name)), name
    for method in ("pass_builder", "to_native_config"):
        assert public(getattr(inference.Config(), method)()) <= public(getattr(predictor.Config(), method)())
    for name in ("DataType", "PlaceType", "PrecisionType"):
        theirs = {key: int(value) for key, value in getattr(inference, name).__members__.items()}
        assert theirs == dict(getattr(predictor, name).__members__)


@since(3, 2, "its Config has fewer methods")
def test_config_methods_take_paddles_arguments():
    compared = 0
    for name in public(inference.Config) - {"Precision", *predictor.PrecisionType.__members__}:
        if "*args" in getattr(inference.Config, name).__doc__ or name == "set_model_buffer":  # Overloaded.
            continue
        theirs = paddle_parameters(getattr(inference.Config, name))
        ours = list(inspect.signature(getattr(predictor.Config, name)).parameters.values())
        assert len(ours) >= len(theirs), name
        assert all(parameter.default is not parameter.empty for parameter in ours[len(theirs) :]), name
        for (keyword, optional), parameter in zip(theirs, ours):
            assert keyword.startswith("arg") or keyword == parameter.name, name
            assert not optional or parameter.default is not parameter.empty, name
            compared += 1
    assert compared > 180


@since(3, 2, "its Config has fewer methods")
@pytest.mark.parametrize(
    "calls",
    [
        [],
        [("switch_ir_optim", False), ("disable_glog_info",), ("enable_new_ir",), ("switch_specify_input_names",)],
        [("disable_mkldnn",), ("switch_use_feed_fetch_ops", True), ("enable_memory_optim",), ("delete_pass", "p")],
        [("disable_onednn",), ("enable_mkldnn",), ("set_mkldnn_cache_capacity", 10), ("enable_mkldnn_int8",)],
    ],
)
def test_getters_answer_as_paddles_do(calls, legacy_dense):
    answers = []
    for api in (inference, predictor):
        config = api.Config(str(legacy_dense / "inference.pdmodel"), str(legacy_dense / "inference.pdiparams"))
        for method, *args in calls:
            getattr(config, method)(*args)
        answers.append({name: getattr(config, name)() for name in GETTERS})
    assert answers[0] == answers[1]


def test_one_program_gives_the_same_on_both(legacy_dense):
    def program(api):
        config = api.Config()
        config.set_prog_file(str(legacy_dense / "inference.pdmodel"))
        config.set_params_file(str(legacy_dense / "inference.pdiparams"))
        config.disable_gpu()
        config.disable_mkldnn()
        config.enable_memory_optim()
        config.pass_builder().delete_pass("fc_fuse_pass")
        model = api.PredictorPool(config, 1).retrieve(0) if api is predictor else api.create_predictor(config)
        x, y = model.get_input_handle("x0"), model.get_output_handle(model.get_output_names()[0])
        x.reshape([2, 4])
        x.copy_from_cpu(X)
        facts = [model.run(), model.get_input_names(), model.get_output_names(), x.shape(), y.shape(), y.lod()]
        facts += [y.type().name, api.get_num_bytes_of_data_type(y.type()), type(model.try_shrink_memory())]
        first = y.copy_to_cpu()
        (second,) = model.run(inputs=[paddle.to_tensor(X * 2)])
        return [*facts, type(second)], [first, second.numpy()]

    (their_facts, theirs), (our_facts, ours) = program(inference), program(predictor)
    assert our_facts == their_facts
    assert_same(ours, theirs)


def test_what_only_paddle_has_is_never_dropped(dense):
    config = predictor.Config(dense)
    config.enable_mkldnn()
    assert "ONNX Runtime" in config.summary()
    config.enable_mkldnn_int8()
    assert "native Paddle" in config.summary()
    with pytest.warns(predictor.FallbackWarning, match="enable_mkldnn_int8"):
        assert predictor.create_predictor(config).backend == "paddle"
    config.enable_xpu(l3_size=0)
    with pytest.raises(predictor.ConversionError, match=r"(?s)enable_xpu.*cannot load it either.*XPU"):
        predictor.create_predictor(config)
    with pytest.raises(predictor.ConversionError, match="enable_custom_device"):
        load(dense, ("enable_custom_device", "npu", 0, predictor.PrecisionType.Half))
    model = load(dense)
    with pytest.raises(NotImplementedError, match="Only Paddle"):
        model.register_output_hook(print)


def test_free_functions():
    assert predictor.get_version().splitlines()[0] == inference.get_version().splitlines()[0]
    assert predictor._get_phi_kernel_name("matmul_v2") == inference._get_phi_kernel_name("matmul_v2")
    assert len(predictor.get_trt_runtime_version()) == 3


def test_shape_ranges_are_collected(dense, tmp_path):
    model = load(dense, ("collect_shape_range_info", tmp_path / "ranges.pbtxt"))
    for rows in (3, 1, 7, 3):
        through_handles(model, np.zeros((rows, 4), "f"))
    assert read_ranges(tmp_path / "ranges.pbtxt") == {"x0": ([1, 4], [7, 4], [3, 4])}
