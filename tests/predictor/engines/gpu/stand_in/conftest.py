import pytest

from tests.predictor.engines.gpu.stand_in import machine


@pytest.fixture(autouse=True)
def _fresh_machine(monkeypatch):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)  # It would load NVIDIA's wheels, if installed.
    machine.reset()
