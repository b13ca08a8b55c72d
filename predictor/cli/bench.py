"""bench."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from converters.options import Feeds
from converters.sources.files import PaddleSource
from converters.worker.client import stop_shared_worker
from predictor import AnalysisConfig, BusyWarning, create_predictor
from predictor.cli.options import (
    AsJson,
    Device,
    Model,
    PlanFile,
    Precision,
    Samples,
    Threads,
    config_for,
    holds_images,
    parse_shapes,
    samples_from,
)
from predictor.cli.output import complain, print_json, print_table, progress, say
from predictor.settings.cores import available_cores
from predictor.tensors.array_files import read_inputs
from predictor.tensors.made_up import made_up_inputs

_PROFILE_ROWS = 30
_MAX_SAMPLES = 16  # Every engine makes several whole passes over them.


def bench(
    model: Model,
    inputs: Annotated[list[str] | None, typer.Argument(help="Input files, as for `run`; else random inputs.")] = None,
    samples: Samples = None,
    shape: Annotated[list[str] | None, typer.Option(help="NAME=1,3,640,640 for a random input.")] = None,
    threads: Threads = 0,
    workers: Annotated[list[int] | None, typer.Option(min=1, help="Clones to time throughput with.")] = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="For each engine and measurement.")] = 2.0,
    paddle: Annotated[bool, typer.Option(help="Time Paddle Inference too.")] = True,
    profile: Annotated[bool, typer.Option("--profile", help="Show time by operator instead.")] = False,
    device: Device = "cpu",
    plan: PlanFile = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Measure latency, throughput, start-up and memory, beside Paddle."""
    config = config_for(model, device=device, threads=threads, plan=plan, precision=precision)
    config.disable_fallback()
    inputs, samples = inputs or [], samples or []
    if any(holds_images(item) or Path(item).expanduser().is_dir() for item in inputs):
        inputs, samples = [], [*inputs, *samples]
    with progress() as show:
        batches = samples_from(samples, config) if samples else []
        batches = batches[:: math.ceil(len(batches) / _MAX_SAMPLES) or 1]
        with create_predictor(config) as predictor:  # Also fills the cache, so that start-up is a warm one.
            specs = predictor.inputs
            batches += [read_inputs(inputs, specs)] if inputs else []
            batches = batches or [made_up_inputs(specs, parse_shapes(shape or (), specs))]
            for feeds in batches:
                predictor.run(feeds)
        if profile:
            return _print_profile(config, batches[0], as_json)
        found = measure(config, batches, workers or sorted({1, available_cores()}), seconds, paddle, show)
    return print_json(found) if as_json else print_measurements(found)


def _print_profile(config: AnalysisConfig, feeds: Feeds, as_json: bool) -> None:
    from predictor.timing.profile import profile

    rows = profile(config, feeds)
    if as_json:
        return print_json({"operators": rows})
    total = sum(row["ms"] for row in rows) or 1
    lines = [(r["operator"], " ".join(r["kernels"]), f"{r['ms']:.3f}", f"{r['ms'] / total:.1%}") for r in rows]
    print_table(["operator and layer", "ran as", "ms", "share"], lines[:_PROFILE_ROWS])
    say(f"{total:.3f} ms in {len(rows)} operators, with the cost of tracing. --json lists them all.")


def measure(
    config: AnalysisConfig,
    batches: list[Feeds],
    workers: Sequence[int],
    seconds: float,
    with_paddle: bool,
    show: Callable[[str], None],
) -> dict[str, Any]:
    from predictor.timing import process, race

    stop_shared_worker()
    source, threads = config.settings.source, config.settings.intra_op_threads
    contenders = [process.ours(config)]
    if with_paddle and isinstance(source, PaddleSource):
        contenders += process.paddle_settings(source)
    with warnings.catch_warnings(record=True, action="always", category=BusyWarning) as caught:
        results = race.race(contenders, batches, threads, seconds, workers, show)
    for warning in caught:
        complain("warning", str(warning.message))
    rival = race.best(results, race.is_paddle)
    return {
        "threads": threads,
        "machine_busy": any(warning.category is BusyWarning for warning in caught),
        "inputs": {name: list(array.shape) for name, array in batches[0].items()},
        "samples": len(batches),
        "engines": list(map(dataclasses.asdict, results)),
        "paddle_best": rival and rival.name,
        "speedup": rival.median_ms / results[0].median_ms if rival and not results[0].failure else None,
    }


def print_measurements(found: dict[str, Any]) -> None:
    working = [engine for engine in found["engines"] if not engine["failure"]]
    workers = list(working[0]["throughput"]) if working else []
    say(f"Threads: {found['threads']}. Inputs: {', '.join(f'{k} {v}' for k, v in found['inputs'].items())}.")
    if found["samples"] > 1:
        say(f"Those are the first of {found['samples']} samples. A time is the mean of one pass over them.")
    print_table(
        ["engine", "p50 ms", "p90 ms", "p99 ms", *(f"runs/s x{n}" for n in workers), "start-up s", "peak MB"],
        (
            [
                engine["name"],
                *(f"{value:.4g}" for value in engine["latency_ms"].values()),
                *(f"{engine['throughput'][n]:.4g}" if n in engine["throughput"] else "-" for n in workers),
                f"{engine['startup_s']:.2f}",
                f"{engine['peak_mb']:.0f}",
            ]
            for engine in working
        ),
    )
    for engine in found["engines"]:
        for key, verb in (("failure", "failed"), ("difference", "differs"), ("clone_failure", "failed on clones")):
            if engine[key]:
                say(f"{engine['name']} {verb}: {engine[key]}")
    if found["machine_busy"]:
        say("The machine was too busy for these times to give a speed-up.")
    elif found["speedup"]:
        say(f"Speed-up over Paddle's best setting ({found['paddle_best']}): {found['speedup']:.2f}x")
