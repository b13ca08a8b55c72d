"""The timed process: loads one engine, then answers JSON commands, one a line.

It is run as a script and imports nothing of ours unless we are the engine, so that a peer's start-up and memory are
its own. An engine is a function `(model, threads, **options)` that returns an object with `run(feeds)` and `clone()`.
"""

from __future__ import annotations

import importlib
import json
import os
import pickle
import runpy
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]


class Handles:
    """Any predictor with Paddle's API, driven as Paddle's clients do."""

    def __init__(self, predictor: Any) -> None:
        self.predictor = predictor
        self._inputs = {name: predictor.get_input_handle(name) for name in predictor.get_input_names()}
        self._outputs = [predictor.get_output_handle(name) for name in predictor.get_output_names()]

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        for name, handle in self._inputs.items():
            handle.copy_from_cpu(feeds[name])
        self.predictor.run()
        return [handle.copy_to_cpu() for handle in self._outputs]

    def clone(self) -> Handles:
        return Handles(self.predictor.clone())


def ours(model: str, threads: int, pickled: str) -> Handles:
    predictor = importlib.import_module("predictor")
    config = pickle.loads(bytes.fromhex(pickled))
    config.set_cpu_math_library_num_threads(threads)
    config.disable_fallback()
    return Handles(predictor.create_predictor(config))


def paddle(model: str, threads: int, params: str, onednn: bool, passes: bool = True) -> Handles:
    inference = importlib.import_module("paddle.inference")
    one_file_each = not params and Path(model).name == "__model__"
    config = inference.Config(str(Path(model).parent)) if one_file_each else inference.Config(model, params)
    config.set_cpu_math_library_num_threads(threads)
    config.disable_glog_info()
    config.switch_ir_optim(passes)
    if onednn:
        config.enable_mkldnn()
        config.set_mkldnn_cache_capacity(16)
    else:
        config.disable_mkldnn()
    return Handles(inference.create_predictor(config))


class Commands:
    def load(self, script: str, function: str, model: str, threads: int, options: dict[str, Any], inputs: str) -> bool:
        make = runpy.run_path(script)[function] if script else globals()[function]
        self._engine = make(model, threads, **options)
        self._clones: list[Any] = []
        self._feeds = pickle.loads(Path(inputs).read_bytes())
        self._engine.run(self._feeds[0])
        return "paddle" in sys.modules

    def save_outputs(self, path: str) -> None:
        np.savez(path, *(output for feeds in self._feeds for output in self._engine.run(feeds)))

    def latencies(self, seconds: float) -> list[float]:
        """Mean seconds per run, for each pass over the inputs."""
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            for feeds in self._feeds:
                self._engine.run(feeds)
            times.append((time.perf_counter() - start) / len(self._feeds))
        return times[1:]  # The first pass refills the caches that the other engines emptied.

    def throughput(self, workers: int, seconds: float) -> float:
        """Runs per second, with a clone on each of `workers` threads."""
        self._clones += [self._engine.clone() for _ in range(workers - len(self._clones))]
        return runs_per_second(self._clones[:workers], self._feeds, seconds)


def runs_per_second(workers: list[Any], inputs: list[Feeds], seconds: float) -> float:
    """Each worker has a thread, and makes whole passes over the inputs."""
    from concurrent.futures import ThreadPoolExecutor

    barrier = threading.Barrier(len(workers))

    def work(worker: Any) -> float:
        try:
            worker.run(inputs[0])
        finally:
            barrier.wait()
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not count:
            for feeds in inputs:
                worker.run(feeds)
            count += len(inputs)
        return count / elapsed

    with ThreadPoolExecutor(len(workers)) as pool:
        return sum(pool.map(work, workers))


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    commands = Commands()
    for line in sys.stdin:
        method, *args = json.loads(line)
        try:
            print(json.dumps({"result": getattr(commands, method)(*args)}), file=replies)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies)


if __name__ == "__main__":
    main()
