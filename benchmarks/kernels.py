"""What our kernels cost: at a first load, at a new shape, and in memory on a large page.

python -m benchmarks.kernels
"""

from __future__ import annotations

import pickle
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import models, reporting
from benchmarks.predictor import THREADS, Line, load
from converters.worker.client import stop_shared_worker
from predictor import AnalysisConfig, create_predictor
from predictor.timing import process

PAGE = (1, 3, 3520, 2496)


def first_loads() -> Iterator[Line]:
    for case in (*models.SEVEN, *models.ONNX):
        seconds = []
        for kernels in ("none", ""):
            config = AnalysisConfig(models.folder_of(case.model))
            config.disable_cache()
            config.set_cpu_kernels(kernels)
            stop_shared_worker()
            start = time.perf_counter()
            create_predictor(config)
            seconds.append(time.perf_counter() - start)
        yield f"First load of {case.name}", f"{seconds[1]:.1f} s, of which kernels {seconds[1] - seconds[0]:.1f} s"


def new_shapes() -> Iterator[Line]:
    """Each shape's first run, against its third."""
    series = {
        "det": [(1, 3, height, width) for height in range(320, 800, 32) for width in range(320, 800, 96)],
        "rec": [(batch, 3, 48, width) for batch in (1, 6) for width in range(100, 700, 7)],
    }
    for name, shapes in series.items():
        model, rng, ratios = load(models.folder_of(name)), np.random.default_rng(0), []
        for index in rng.permutation(len(shapes)):
            image, times = rng.random(shapes[index], np.float32), []
            for _ in range(3):
                start = time.perf_counter()
                model.run([image])
                times.append(time.perf_counter() - start)
            ratios.append(times[0] / times[2])
        yield f"A new shape, {name}", f"{statistics.median(ratios) - 1:+.1%}, the median of {len(ratios)} shapes"


def large_page() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "inputs")).write_bytes(pickle.dumps([{"x": np.ones(PAGE, np.float32)}]))
        engine = process.EngineProcess(process.ours(AnalysisConfig(models.folder_of("det"))), THREADS, path)
        yield f"Peak memory, det at {PAGE[2]}x{PAGE[3]}", f"{engine.peak_bytes() / 2**20:.0f} MB for the whole process"
        engine.close()


if __name__ == "__main__":
    print(reporting.machine())
    print(reporting.markdown(["Measure", "Result"], [*new_shapes(), *large_page(), *first_loads()]))
