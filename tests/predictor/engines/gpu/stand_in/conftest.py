import gc

import pytest

from tests.predictor.engines.gpu.stand_in import machine


def pytest_collection_finish():
    gc.freeze()  # Each test collects garbage, and need not walk Paddle's modules.


@pytest.fixture(autouse=True)
def _fresh_machine(monkeypatch):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)  # It would load NVIDIA's wheels, if installed.
    machine.reset()
