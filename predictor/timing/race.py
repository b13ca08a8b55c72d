"""Times several engines on the same inputs, in alternating turns, and checks their outputs."""

from __future__ import annotations

import compileall
import contextlib
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import converters
import predictor
from converters.options import Feeds
from converters.runtime.tolerance import compare_for_timing
from predictor.timing.busy import warning_if_busy
from predictor.timing.process import Contender, EngineFailed, EngineProcess

REFERENCE = "Paddle, no passes"


@dataclass
class Result:
    name: str
    failure: str = ""
    difference: str = ""  # From the reference's outputs; empty when they agree.
    max_error: float = 0.0
    latency_ms: dict[str, float] = field(default_factory=dict)
    throughput: dict[int, float] = field(default_factory=dict)  # Runs per second, by number of workers.
    clone_failure: str = ""
    startup_s: float = 0.0  # From a fresh process to the first result.
    startup_mb: float = 0.0
    peak_mb: float = 0.0
    imports_paddle: bool = False

    @property
    def median_ms(self) -> float:
        return self.latency_ms["p50"]

    @property
    def counts(self) -> bool:
        """Only a right answer can be the fastest."""
        return not self.failure and not self.difference


def race(
    contenders: Sequence[Contender],
    inputs: Sequence[Feeds],
    threads: int,
    seconds: float,
    workers: Sequence[int] = (),
    progress: Callable[[str], None] = lambda _: None,
    untimed: Collection[str] = (),
    turns: int = 8,
) -> list[Result]:
    """Each engine runs for about `seconds`, but the `untimed` only give their answers.

    For throughput, each of `workers` clones gets one thread.
    """
    # As pip leaves an installed package; a checkout may have no bytecode, which would count against our start-up.
    for package in (converters, predictor):
        compileall.compile_dir(package.__path__[0], quiet=2)
    results = {contender.name: Result(contender.name) for contender in contenders}
    with tempfile.TemporaryDirectory() as folder, warning_if_busy(threads):
        (path := Path(folder, "inputs")).write_bytes(pickle.dumps(inputs))
        with _started(contenders, results, threads, path, progress) as engines:
            for name, engine in engines.items():
                result = results[name]
                result.startup_s, result.startup_mb = engine.startup_seconds, engine.startup_bytes / 2**20
                result.imports_paddle = engine.imports_paddle
            _check_outputs(engines, results, Path(folder))
            progress("timing")
            timed = {name: engine for name, engine in engines.items() if name not in untimed}
            for name, times in _take_turns(timed, results, turns, "latencies", seconds / turns).items():
                levels = np.percentile(np.concatenate(times), [50, 90, 99]) * 1000
                results[name].latency_ms = dict(zip(("p50", "p90", "p99"), levels.tolist()))
                results[name].peak_mb = engines[name].peak_bytes() / 2**20
        working = [item for item in contenders if workers and not results[item.name].failure]
        cloned = {name: Result(name) for name in results}  # Clones that fail do not undo the latency.
        with _started(working, cloned, 1, path, progress) as engines:
            for count in workers:
                progress(f"timing {count} workers")
                for name, rates in _take_turns(engines, cloned, turns, "throughput", count, seconds / turns).items():
                    results[name].throughput[count] = float(np.median(rates))
    return [replace(result, clone_failure=cloned[name].failure) for name, result in results.items()]


def best(results: Sequence[Result], names: Callable[[str], bool]) -> Result | None:
    return min((item for item in results if item.counts and names(item.name)), key=lambda r: r.median_ms, default=None)


def is_paddle(name: str) -> bool:
    return name.startswith("Paddle")


@contextlib.contextmanager
def _started(
    contenders: Sequence[Contender],
    results: dict[str, Result],
    threads: int,
    inputs: Path,
    progress: Callable[[str], None],
) -> Iterator[dict[str, EngineProcess]]:
    with contextlib.ExitStack() as stack:
        engines = {}
        for contender in contenders:
            progress(f"starting {contender.name}")
            with _recording_failure(results[contender.name]):
                engines[contender.name] = engine = EngineProcess(contender, threads, inputs)
                stack.callback(engine.close)
        yield engines


def _check_outputs(engines: dict[str, EngineProcess], results: dict[str, Result], folder: Path) -> None:
    outputs = {}
    for name, engine in engines.items():
        with _recording_failure(results[name]):
            engine.call("save_outputs", str(folder / "outputs.npz"))
            with np.load(folder / "outputs.npz") as saved:
                outputs[name] = list(saved.values())
    reference = outputs.get(REFERENCE) or next(iter(outputs.values()), [])
    differences = {
        name: [compare_for_timing(*pair, engines[name].rounded_by) for pair in zip(arrays, reference)]
        for name, arrays in outputs.items()
    }
    for name, found in differences.items():
        results[name].max_error = max((item.error for item in found), default=0.0)
    # Made-up inputs can make a network so sensitive that Paddle's own settings disagree.
    spread = max(
        (results[name].max_error for name in outputs if is_paddle(name) and results[name].max_error < 0.1), default=0
    )
    for name, found in differences.items():
        results[name].difference = next(
            (item.problem for item in found if item.problem and item.error > 2 * spread), ""
        )
        if len(outputs[name]) != len(reference):
            results[name].difference = f"{len(outputs[name])} outputs instead of {len(reference)}"


def _take_turns(
    engines: dict[str, EngineProcess], results: dict[str, Result], turns: int, *command: object
) -> dict[str, list]:
    replies: dict[str, list] = {name: [] for name in engines}
    for _ in range(turns):
        for name, engine in engines.items():
            if not results[name].failure:
                with _recording_failure(results[name]):
                    replies[name].append(engine.call(*command))
    return {name: own for name, own in replies.items() if not results[name].failure}


@contextlib.contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except EngineFailed as error:
        result.failure = str(error)
