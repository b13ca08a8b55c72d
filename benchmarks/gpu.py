"""Everything that needs a GPU: its tests, a corpus on the device, and speed against stock ONNX Runtime on CUDA.

python -m benchmarks.gpu [CORPUS.tar.xz ...]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import models, reporting
from benchmarks.compare import PEERS
from converters import conversion
from converters.graph import packing
from converters.options import ConversionOptions
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from predictor import AnalysisConfig, create_predictor
from predictor.engines.gpu import driver
from predictor.engines.gpu.tensorrt import TF32_VARIABLE
from predictor.timing import process, race

CASES = [
    models.Case("PP-OCRv4 det", "det", tuple((1, 3, 32 * (14 + n % 7 * 2), 32 * (30 - n)) for n in range(20))),
    models.Case("PP-OCRv4 rec", "rec", tuple((1 + n % 6, 3, 48, 120 + 37 * n) for n in range(20))),
    *models.SEVEN[4:6],
]


def on_gpu(folder: Path, graphs: bool = False) -> AnalysisConfig:
    config = AnalysisConfig(folder)
    config.enable_use_gpu(0)
    config.enable_cuda_graphs(graphs)
    return config


def problem_with(case: Path) -> str:
    from tests.oracle import difference  # Only here, since it imports Paddle.

    try:
        model, samples = create_predictor(on_gpu(case)), np.load(case / "samples.npz")
        for k in (0, 1):
            outputs = model.run({name: samples[f"in{k}/{name}"] for name in model.get_input_names()})
            for index, got in enumerate(outputs):
                if problem := difference(got, samples[f"out{k}/{index}"]):
                    return problem
    except (RuntimeError, ValueError) as error:
        return str(error)
    return ""


def speed(case: models.Case, graphs: bool, scratch: Path) -> list[str]:
    folder = models.folder_of(case.model)
    source = find_model(folder)
    assert isinstance(source, PaddleSource)
    (plain,) = packing.save(conversion.convert(source, ConversionOptions(rewrite=False)), scratch / "plain.onnx")
    stock = process.Contender("stock", "OnnxRuntime", str(plain), {"provider": driver.CUDA}, PEERS)
    field = [process.ours(on_gpu(folder, graphs)), stock, process.paddle_settings(source)[-1]]
    ours, theirs, _ = race.race(field, case.inputs(folder), 2, 4.0)
    label = case.label + ", CUDA graphs" * graphs
    if ours.failure or theirs.failure:
        return [label, "", "", "", ours.failure or theirs.failure]
    times = [f"{ours.median_ms:.3g}", f"{theirs.median_ms:.3g}", f"{theirs.median_ms / ours.median_ms:.2f}x"]
    return [label, *times, ours.difference or "Paddle's"]


def main() -> int:
    driver.require_device(0)
    without_tf32 = os.environ | {TF32_VARIABLE: "0"}
    failures = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], env=without_tf32).returncode
    for archive in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder, tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
            problems = {case.name: problem_with(case) for case in sorted(Path(folder).iterdir())}
        wrong = [f"{name}: {problem}" for name, problem in problems.items() if problem]
        print(*wrong, f"{archive}: {len(problems) - len(wrong)} of {len(problems)} right on the device", sep="\n")
        failures += len(wrong)
    with tempfile.TemporaryDirectory() as folder:
        rows = [speed(case, graphs, Path(folder)) for case in CASES for graphs in (False, True)]
    print(reporting.markdown(["Model and input", "paddle-ort ms", "stock ms", "Ratio", "Answer"], rows))
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
