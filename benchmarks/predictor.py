"""The predictor's own targets, on the trained PP-OCR models: speed, start-up, clones, shrinking and overhead.

python -m benchmarks.predictor
"""

from __future__ import annotations

import pickle
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks import models, reporting
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.worker.client import stop_shared_worker
from predictor import AnalysisConfig, ONNXRuntimePredictor, create_predictor
from predictor.engines.memory import resident_bytes
from predictor.timing import process, race
from predictor.timing.runner import Handles

THREADS = 2
Line = tuple[str, str]


def load(model: Path | bytes) -> ONNXRuntimePredictor:
    config = AnalysisConfig(model)
    config.set_cpu_math_library_num_threads(THREADS)
    config.disable_fallback()
    return create_predictor(config)


def speed_and_startup() -> Iterator[Line]:
    speedups = []
    for case in models.SEVEN[:3]:
        folder = models.folder_of(case.model)
        inputs, source = case.inputs(folder), find_model(folder)
        assert isinstance(source, PaddleSource)
        stop_shared_worker()
        field = [process.ours(AnalysisConfig(folder)), *process.paddle_settings(source)]
        ours, _, onednn, _ = race.race(field, inputs, THREADS, 4.0)
        speedups.append(onednn.median_ms / ours.median_ms)
        answer = ours.difference or f"largest error {ours.max_error:.0e}"
        yield case.label, f"{speedups[-1]:.2f}x: {ours.median_ms:.3g} against {onednn.median_ms:.3g} ms; {answer}"
        yield f"{case.name}, fresh process to first result", _startup(field[:3], inputs[0])
    yield "Geometric mean over Paddle with oneDNN", f"{statistics.geometric_mean(speedups):.2f}x"


def _startup(field: list[process.Contender], feeds: dict[str, np.ndarray]) -> str:
    """Medians of five starts, against whichever of Paddle's settings does better."""
    starts: list[list[process.EngineProcess]] = [[] for _ in field]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "inputs")).write_bytes(pickle.dumps([feeds]))
        for _ in range(5):
            for contender, engines in zip(field, starts):
                engines.append(process.EngineProcess(contender, THREADS, path))
                engines[-1].close()
    ours, *paddle = (statistics.median(engine.startup_seconds for engine in engines) for engines in starts)
    size, *sizes = (statistics.median(engine.startup_bytes for engine in engines) / 2**20 for engines in starts)
    return (
        f"{min(paddle) / ours:.1f}x sooner ({ours:.2f} against {min(paddle):.2f} s), in {size / min(sizes):.0%} of the "
        f"memory ({size:.0f} against {min(sizes):.0f} MB); Paddle imported: {starts[0][0].imports_paddle}"
    )


def clones() -> Iterator[Line]:
    model, count = load(models.folder_of("rec")), 5000
    before, start = resident_bytes(), time.perf_counter()
    made = [model.clone() for _ in range(count)]
    seconds, size = time.perf_counter() - start, resident_bytes() - before
    yield "A clone", f"{seconds / count * 1e6:.0f} µs, {size / count / 1024:.1f} KB"
    lines = [{"x": np.random.default_rng(n).random((1 + n % 3, 3, 48, 64 + 24 * n), "f")} for n in range(8)]
    expected = [model.run(line)[0] for line in lines]

    def right_answers(thread: int) -> int:
        handles = Handles(made[thread])
        turns = [(thread + turn) % 8 for turn in range(25)]
        return sum(np.allclose(handles.run(lines[index])[0], expected[index], atol=1e-5) for index in turns)

    with ThreadPoolExecutor(8) as pool:
        yield "8 threads with mixed shapes", f"{sum(pool.map(right_answers, range(8)))} of 200 get their own answer"


def shrinking() -> Iterator[Line]:
    model, image = load(models.folder_of("det")), {"x": np.ones((1, 3, 3520, 2496), "f")}
    model.try_shrink_memory(0)
    before = resident_bytes()
    Handles(model).run(image)
    peak = resident_bytes()
    model.try_shrink_memory()
    share = (peak - resident_bytes()) / (peak - before)
    yield "Shrink after det at 3520x2496", f"{share:.0%} of {(peak - before) / 2**20:.0f} MB of growth leaves RSS"
    model.run({"x": np.ones((1, 3, 64, 64), "f")})
    yield "Shrink below the budget", f"{timeit.timeit(model.try_shrink_memory, number=1000) * 1e3:.1f} µs"


def overhead() -> Iterator[Line]:
    text = '<ir_version: 9, opset_import: ["" : 20]> tiny (float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }'
    graph, feeds = onnx.parser.parse_model(text).SerializeToString(), {"x": np.ones((1, 8), "f")}
    bare, handles = ort.InferenceSession(graph, providers=["CPUExecutionProvider"]), Handles(load(graph))
    calls = (lambda: handles.run(feeds), lambda: bare.run(None, feeds))
    ours, theirs = np.median([[timeit.timeit(call, number=5000) * 200 for call in calls] for _ in range(9)], axis=0)
    yield (
        "Overhead per run on a tiny model",
        f"{ours - theirs:.1f} µs ({ours:.1f} against {theirs:.1f} for session.run)",
    )


if __name__ == "__main__":
    print(reporting.machine())
    print(reporting.markdown(["Measure", "Result"], [*shrinking(), *clones(), *overhead(), *speed_and_startup()]))
