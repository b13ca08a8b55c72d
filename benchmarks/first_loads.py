"""A model's first load, in a fresh process with an empty cache, beside one of Paddle's own runs.

python -m benchmarks.first_loads FOLDER... [--image HEIGHT WIDTH]

Paddle runs warm, on one thread and without oneDNN, on the sizes of the first probe; a free image has those of --image.
Fails unless each model is verified, has its kernels, and loads within 15 s plus three such runs.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks import reporting
from converters import conversion
from converters.options import ConversionOptions, Feeds
from converters.paddle_model import native
from converters.paddle_model.opening import open_model
from converters.samples import probes
from converters.samples.inputs import recorded_probes
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.worker.isolation import isolated

_ALLOWED_SECONDS, _ALLOWED_RUNS = 15, 3
_LOAD = """
import sys, predictor
report = predictor.create_predictor(predictor.AnalysisConfig(sys.argv[1])).report
print(report.rewrite_failure or report.verification.status)
"""


def first_load(folder: Path) -> tuple[str, float, float]:
    """Its outcome, its seconds, and the CPU seconds of all its processes."""
    start, before = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run([sys.executable, "-c", _LOAD, folder], stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip(), time.perf_counter() - start, sum(os.times()[2:4]) - before


def usual_inputs(source: PaddleSource, image: tuple[int, int]) -> Feeds:
    graph = onnx.load_from_string(bytes(conversion.convert(source, ConversionOptions()).graph))
    recorded = recorded_probes({item.key: item.value for item in graph.metadata_props})
    assert recorded is not None
    shapes = tuple(
        (*shape[:2], *image) if item.shape[1:] == (3, None, None) else shape
        for item, shape in zip(recorded.inputs, recorded.shapes[0])
    )
    return next(probes.with_shapes(recorded.inputs, shapes))


def paddle_seconds(source: PaddleSource, feeds: Feeds) -> float:
    with open_model(source) as model:
        paddle = native.create_native(model.program_path, model.params_path)
        native.run_native(paddle, feeds)
        start = time.perf_counter()
        native.run_native(paddle, feeds)
        return time.perf_counter() - start


def measure(folder: Path, image: tuple[int, int]) -> list[str]:
    outcome, seconds, cpu_seconds = first_load(folder)
    row = [folder.name, outcome, f"{seconds:.1f}", f"{cpu_seconds:.1f}"]
    if outcome != "verified":
        return [*row, "-", "-", "no"]
    source = find_model(folder)
    assert isinstance(source, PaddleSource)
    run = isolated(paddle_seconds, source, usual_inputs(source, image))
    allowed = _ALLOWED_SECONDS + _ALLOWED_RUNS * run
    return [*row, f"{run:.2f}", f"{allowed:.1f}", "yes" if seconds <= allowed else "no"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--image", nargs=2, type=int, default=(800, 1216), metavar=("HEIGHT", "WIDTH"))
    arguments, rows = parser.parse_args(), []
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as os.environ["PADDLE_ORT_CACHE"]:
            rows.append(measure(folder, tuple(arguments.image)))
    header = ["Model", "Outcome", "First load, s", "CPU, s", "Paddle's run, s", "Allowed, s", "Within"]
    print(reporting.markdown(header, rows))
    return any(row[-1] != "yes" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
