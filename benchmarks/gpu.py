"""Everything that needs a GPU: its tests, corpora on the device, and speed against stock ONNX Runtime on CUDA.

python -m benchmarks.gpu [CORPUS.tar.xz ...] [--no-tests] [--only PATTERN]
"""

from __future__ import annotations

import argparse
import fnmatch
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import models, reporting
from benchmarks.compare import PEERS, plain_onnx
from converters.runtime import CUDA
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from predictor import AnalysisConfig, create_predictor
from predictor.engines.gpu import driver
from predictor.engines.gpu.tensorrt import TF32_VARIABLE
from predictor.settings.cores import available_cores
from predictor.timing import process, race

CASES = [
    models.Case("PP-OCRv4 det", "det", tuple((1, 3, 32 * (14 + n % 7 * 2), 32 * (30 - n)) for n in range(20))),
    models.Case("PP-OCRv4 rec", "rec", tuple((1 + n % 6, 3, 48, 120 + 37 * n) for n in range(20))),
    models.SEVEN[0],
    models.Case("PP-OCRv4 rec", "rec", ((1, 3, 48, 320),)),
    *models.SEVEN[4:],
    models.Case("ResNet-50", "resnet50", ((32, 3, 224, 224),)),
    models.Case("Encoder 6x384", "encoder", ((32, 128),)),
    models.UNSEEN[0],
]
COLUMNS = ["Model and input", "paddle-ort", "Stock", "Stock in TF32", "vs stock", "vs TF32"]


def on_gpu(folder: Path, kernels: bool = True) -> AnalysisConfig:
    config = AnalysisConfig(folder)
    config.enable_use_gpu(0)
    config.enable_gpu_kernels(kernels)
    return config


def problem_with(case: Path) -> str:
    from tests.oracle import difference  # Only here, since it imports Paddle.

    try:
        samples = np.load(case / "samples.npz")
        for kernels in (True, False):
            model = create_predictor(on_gpu(case, kernels))
            for k in (0, 1):
                outputs = model.run({name: samples[f"in{k}/{name}"] for name in model.get_input_names()})
                for index, got in enumerate(outputs):
                    if problem := difference(got, samples[f"out{k}/{index}"]):
                        return f"{case.name}, {kernels=}: {problem}"
    except (RuntimeError, ValueError) as error:
        return f"{case.name}: {error}"
    return ""


def corpus_problems(archive: Path) -> int:
    spawning = multiprocessing.get_context("spawn")  # CUDA cannot start in a fork.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(available_cores(), spawning) as pool:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        problems = list(filter(None, pool.map(problem_with, cases := sorted(Path(folder).iterdir()))))
    print(*problems, f"{archive.name}: {len(cases) - len(problems)} of {len(cases)} right on the device", sep="\n")
    return len(problems)


def speed(case: models.Case, seconds: float, scratch: Path) -> list[str]:
    """Median ms, from NumPy inputs to NumPy results. A star marks another answer than Paddle's."""
    source = find_model(folder := models.folder_of(case.model))
    assert isinstance(source, PaddleSource)
    plain = str(plain_onnx(source, scratch / "plain.onnx"))
    field = [process.ours(on_gpu(folder))]
    for tf32 in (0, 1):
        options = {"provider": CUDA, "provider_options": {"use_tf32": tf32}}
        field.append(process.Contender(f"tf32={tf32}", "OnnxRuntime", plain, options, PEERS))
    field.append(process.paddle_settings(source)[-1])
    inputs = case.inputs(folder)
    turns = 8 if len(inputs) == 1 else 1  # Stock ONNX Runtime can take half a second to plan each shape.
    *results, _ = race.race(field, inputs, available_cores(), seconds, untimed=[race.REFERENCE], turns=turns)
    if failures := [item.failure for item in results if item.failure]:
        return [case.label, failures[0], *[""] * (len(COLUMNS) - 2)]
    times = [f"{item.median_ms:.3g}" + "*" * bool(item.difference) for item in results]
    return [case.label, *times, *(f"{item.median_ms / results[0].median_ms:.2f}x" for item in results[1:])]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpora", nargs="*", type=Path)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="the models to time, as in 'ResNet*'")
    parser.add_argument("--seconds", type=float, default=1.0)
    args = parser.parse_args()
    driver.require_device(0)
    tests, without_tf32 = [sys.executable, "-m", "pytest", "-m", "gpu"], os.environ | {TF32_VARIABLE: "0"}
    failures = 0 if args.no_tests else subprocess.run(tests, env=without_tf32).returncode
    failures += sum(map(corpus_problems, args.corpora))
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for case in (case for case in CASES if fnmatch.fnmatch(case.label, args.only)):
            rows.append(speed(case, args.seconds, Path(folder)))
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(reporting.markdown(COLUMNS, rows))
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
