"""The switch for int16, by each of its names, and its check at load."""

import json

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import predictor
from converters.runtime.instruction_sets import best_instruction_set
from converters.runtime.tolerance import relative_error
from tests.models import load, python
from tests.oracle import assert_same, export, floats, paddle_outputs, weight

pytestmark = pytest.mark.skipif(not best_instruction_set("avx2"), reason="we have no kernels for this machine")
X, INT16 = floats(9, 128), ("set_cpu_precision", "int16")


def error_of(model, folder):
    return relative_error([paddle_outputs(folder, {"x0": X})], [model.run([X])])


def precision_row(config):
    return next(line.split(None, 1)[1] for line in config.summary().splitlines() if line.startswith("precision"))


@pytest.mark.parametrize(
    "call",
    [
        INT16,
        "enable_mkldnn_bfloat16",
        "enable_onednn_bfloat16",
        ("enable_openvino_engine", predictor.PrecisionType.Bfloat16),
    ],
)
def test_it_is_close_to_paddle_and_says_how_close(call, perceptron):
    model = load(perceptron, call)
    assert model.backend == "onnxruntime"
    assert 1e-5 < error_of(model, perceptron) < 2e-3
    assert 1e-5 < model.report.int16_error < 2e-3
    assert model.report.verification.max_error < 1e-5


def test_only_a_setting_or_the_environment_turns_it_on(perceptron, monkeypatch):
    config = predictor.AnalysisConfig(perceptron)
    config.enable_openvino_engine()
    assert (precision_row(config), config.openvino_engine_enabled()) == ("fp32", True)
    assert error_of(load(perceptron), perceptron) < 1e-5
    monkeypatch.setenv("PADDLE_ORT_PRECISION", " INT16")
    assert precision_row(predictor.AnalysisConfig(perceptron)).startswith("int16 in 3 layers, which is within")
    assert precision_row(config) == "fp32"
    with pytest.raises(ValueError, match="fp32 or int16.*tune"):
        config.set_cpu_precision("int8")


def test_without_kernels_it_runs_in_float32_and_says_so(perceptron):
    config = predictor.AnalysisConfig(perceptron)
    config.set_cpu_precision("int16")
    config.set_cpu_kernels("none")
    assert precision_row(config) == "fp32, since int16 needs our kernels"
    assert error_of(predictor.create_predictor(config), perceptron) < 1e-5


def test_only_a_layer_that_breaks_the_bound_stays_in_float32(tmp_path):
    def network(x):
        x = F.relu(x @ weight(floats(128, 128) / 8))
        # The input is added to large values that cancel, which leaves it few of int16's digits.
        large, matrix = paddle.sin(x.sum(1, keepdim=True) * 0 + 1) * 150, floats(128, 128, seed=1) / 8
        x = F.relu((x + large) @ weight(matrix - matrix.mean(0)))
        return x @ weight(floats(128, 128, seed=2) / 8)

    model = load(export(tmp_path, network, X), INT16)
    (kept,) = model.report.float32_layers
    assert kept in str(model.report)
    assert len(model.engine._kernels.lowest) == 2
    assert 1e-5 < error_of(model, tmp_path) < 2e-3


def test_a_quantised_export_runs_in_integers_by_default(tmp_path):
    def network(x):
        levels = paddle._C_ops.fake_quantize_dequantize_moving_average_abs_max(
            x, *(weight(np.float32([2])) for _ in range(3)), 0.9, 8, True, 1
        )[0]
        return levels @ weight(np.rint(floats(128, 128) * 30).clip(-127, 127) / 100)

    config = predictor.AnalysisConfig(export(tmp_path, network, X))
    assert precision_row(config) == "fp32, with exact integers in the 1 layers that the model itself quantises"
    assert_same(load(tmp_path).run([X]), paddle_outputs(tmp_path, {"x0": X}))


def test_the_commands(perceptron, tmp_path):
    want, cli = load(perceptron, INT16).run([X])[0], ["-m", "predictor"]
    np.save(tmp_path / "x.npy", X)
    printed = python(*cli, "run", perceptron, tmp_path / "x.npy", "--precision", "int16", "--json").stdout
    np.testing.assert_array_equal(np.float32(json.loads(printed)["outputs"][0]["data"]), want)
    assert "int16 is within" in python(*cli, "check", perceptron, "--precision", "int16").stdout
    code = "import sys, paddle.inference as api; print(api.Config(sys.argv[1]).summary(), sys.argv[2:])"
    printed = python(*cli, "exec", "--precision", "int16", "-c", code, perceptron, "--precision", "own").stdout
    assert "int16 in 3 layers" in printed
    assert "['--precision', 'own']" in printed
    refused = python(*cli, "exec", "--precision=int4", "-c", "pass")
    assert (refused.returncode, "fp32 or int16" in refused.stderr) == (2, True)
