"""Long runs and large models: whether resources level off, and whether cost grows only in proportion.

python -m benchmarks.endurance
"""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks import models, reporting
from converters.worker.client import stop_shared_worker
from converters.worker.isolation import isolated
from predictor import AnalysisConfig, ONNXRuntimePredictor, create_predictor
from predictor.timing.runner import Handles

_THREADS = 4


def soak(model: ONNXRuntimePredictor, runs: int, rounds: int) -> tuple[int, list[tuple[int, int, int]]]:
    """Changing shapes on new threads and new clones, with shrinks from another thread.

    Returns the number of wrong answers, and (resident MB, threads, open files) after each round.
    """
    rng, (name,) = np.random.default_rng(0), model.get_input_names()
    inputs = [{name: rng.random((1 + n % 3, 3, 16 + n % 5 * 8, 16 + n), "f")} for n in range(60)]
    expected = [model.run(feeds)[0] for feeds in inputs]

    def wrong_answers(seed: int) -> int:
        picks = np.random.default_rng(seed).integers(len(inputs), size=runs // rounds // _THREADS)
        return sum(not np.allclose(Handles(model.clone()).run(inputs[k])[0], expected[k], atol=1e-5) for k in picks)

    def shrink(done: threading.Event) -> None:
        while not done.wait(0.02):
            model.try_shrink_memory(0)

    wrong, levels, process = 0, [], psutil.Process()
    for round_number in range(rounds):
        with ThreadPoolExecutor(_THREADS + 1) as pool:
            shrinking = pool.submit(shrink, done := threading.Event())
            try:
                wrong += sum(pool.map(wrong_answers, range(round_number * _THREADS, (round_number + 1) * _THREADS)))
            finally:
                done.set()
            shrinking.result()
        time.sleep(0.05)  # Joined threads take a moment to leave the kernel's count.
        model.try_shrink_memory(0)
        levels.append((process.memory_info().rss // 2**20, process.num_threads(), process.num_fds()))
    return wrong, levels


def export_stack(folder: Path, layers: int, width: int) -> None:
    import paddle

    paddle.enable_static()
    y = x = paddle.static.data("x", [-1, width])
    for _ in range(layers):
        y = y + paddle.tanh(paddle.nn.Linear(width, width)(y)) / layers
    (executor := paddle.static.Executor()).run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(str(folder / "inference"), [x], [y], executor)


def with_peak_memory(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most MB by which the machine's free memory fell. That counts every process and memory file."""
    start, free = time.perf_counter(), [psutil.virtual_memory().available]
    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(work)
        while not task.done():
            time.sleep(0.02)
            free.append(psutil.virtual_memory().available)
        task.result()
    return time.perf_counter() - start, (free[0] - min(free)) / 2**20


def conversion_cost(layers: int, width: int) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        isolated(export_stack, Path(folder), layers, width)
        size = Path(folder, "inference.pdiparams").stat().st_size / 2**20
        config = AnalysisConfig(folder)
        config.disable_fallback()
        config.disable_cache()
        warm = AnalysisConfig(models.folder_of("cls"))
        warm.disable_cache()
        warm.check_convert_to_onnx()  # So that the worker's own start is not counted.
        seconds, memory = with_peak_memory(config.check_convert_to_onnx)
        model = create_predictor(config)
        assert model.report and model.run([np.ones((2, width), "f")])[0].shape == (2, width)
    status = model.report.verification.status
    return f"Converting {layers} layers, {size:.0f} MB", f"{seconds:.1f} s, {memory:.0f} MB; {status}, and runs"


def input_cost(side: int) -> tuple[str, str]:
    model, image = create_predictor(AnalysisConfig(models.folder_of("det"))), np.ones((1, 3, side, side), "f")
    model.try_shrink_memory(0)
    model.run([image])
    start = time.perf_counter()
    model.run([image])
    seconds = time.perf_counter() - start
    return f"det at {side}x{side}", f"{seconds * 1000:.0f} ms, {model.try_shrink_memory(0) / 2**20:.0f} MB"


if __name__ == "__main__":
    rows = [conversion_cost(*size) for size in ((100, 16), (1000, 16), (14, 2048), (140, 2048))]
    stop_shared_worker()
    rows += map(input_cost, (640, 2016))
    wrong, levels = soak(create_predictor(AnalysisConfig(models.folder_of("cls"))), 100_000, 10)
    rows.append(
        (
            "100,000 runs",
            f"{wrong} wrong; (MB, threads, files) {levels[0]}, {levels[4]} and {levels[-1]} after 10, 50 and 100%",
        )
    )
    print(reporting.markdown(["Trial", "Result"], rows))
