"""How a predictor chooses, loads and stops our kernels."""

import time

import numpy as np
import paddle.nn.functional as F
import pytest

from converters.runtime import control
from converters.runtime.instruction_sets import best_instruction_set
from predictor import AnalysisConfig, RewriteWarning, RunTimeoutError
from tests.models import load
from tests.oracle import assert_same, export, floats, paddle_outputs, weight

pytestmark = pytest.mark.skipif(not best_instruction_set("avx2"), reason="we have no kernels for this machine")
IMAGE = floats(2, 3, 9, 11)


def kernels_row(config):
    return next(line.split(None, 1)[1] for line in config.summary().splitlines() if line.startswith("kernels"))


def test_a_setting_or_the_environment_chooses_the_instruction_set(convnet, monkeypatch):
    config = AnalysisConfig(convnet)
    assert kernels_row(config).startswith(f"{best_instruction_set().name}, ")
    monkeypatch.setenv("PADDLE_ORT_KERNELS", " AVX2")
    assert kernels_row(config).startswith("avx2, ")
    assert_same(load(convnet).run([IMAGE]), paddle_outputs(convnet, {"x0": IMAGE}))
    config.set_cpu_kernels("none")
    assert kernels_row(config) == "ONNX Runtime's"
    with pytest.raises(ValueError, match="must be one of"):
        config.set_cpu_kernels("sse")


def test_a_system_that_loads_no_code_from_memory_runs_the_portable_graph(convnet, monkeypatch):
    def refuse():
        raise PermissionError("not permitted")

    monkeypatch.setattr(control, "memory_descriptor", refuse)
    with pytest.warns(RewriteWarning, match="not permitted"):
        assert_same(load(convnet).run([IMAGE]), paddle_outputs(convnet, {"x0": IMAGE}))


def test_a_time_limit_stops_a_region_in_mid_run(tmp_path):
    def network(x):
        kernels = weight(floats(96, 3, 1, 1)), weight(floats(96, 96, 5, 5) / 40)
        x = F.conv2d(x, kernels[0])
        for _ in range(12):
            x = F.tanh(F.conv2d(x, kernels[1], padding=2))
        return x.mean([2, 3])

    model, image = load(export(tmp_path, network, IMAGE, dynamic=(0, 2, 3))), floats(1, 3, 1000, 1000)
    start = time.process_time()
    with pytest.raises(RunTimeoutError):
        model.run([image], timeout=0.05)
    assert time.process_time() - start < 5  # The whole run is 5.5 TFLOP.
    assert np.isfinite(model.run([IMAGE])[0]).all()
