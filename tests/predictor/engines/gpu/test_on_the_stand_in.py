"""Runs the tests in `stand_in/`, where ONNX Runtime's real CUDA provider has stand-ins for NVIDIA's libraries."""

import shutil
from pathlib import Path

import pytest

from tests.models import ROOT, python
from tests.predictor.engines.gpu.stand_in import building


@pytest.fixture
def stand_in(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    if not building.PROVIDER.exists():
        pytest.skip("needs onnxruntime-gpu for Linux")
    return building.build(tmp_path)


def test_on_the_stand_in(stand_in, tmp_path):
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    done = python("-m", "pytest", *options, Path(building.__file__).parent, env=stand_in, cwd=ROOT, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
