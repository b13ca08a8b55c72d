"""tune."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from predictor import AnalysisConfig, InputError
from predictor.cli.options import AsJson, Device, Model, Samples, Threads, config_for, output_path, samples_from
from predictor.cli.output import complain, print_json, print_table, progress, say
from predictor.tensors.recordings import Recording, recordings_in

if TYPE_CHECKING:
    from predictor.settings.plan import Plan

_CHOICES = ("provider", "precision", "threads", "workers", "float_layers", "int8_layers")


def tune(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SAMPLES]...", help="As for --samples. None, if MODEL is a folder of `exec --record`."),
    ] = None,
    samples: Samples = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The plan to write (plan.json), or a recording's (plans/).")
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(help="Try reduced precision too, and keep this share of results, such as 0.99.")
    ] = None,
    metric: Annotated[str, typer.Option(help="close, top1, text, mask, boxes or ranking.")] = "close",
    precision: Annotated[list[str] | None, typer.Option(help="Try only these: int16, int8, or fp16 on a GPU.")] = None,
    throughput: Annotated[bool, typer.Option(help="Aim for runs per second, not for the time of one run.")] = False,
    threads: Threads = 0,
    device: Device = "cpu",
    seconds: Annotated[float, typer.Option(min=0.01, help="For each candidate.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Measure providers, threads and precisions, and keep the fastest that is accurate enough."""
    from predictor.tuning import search

    wishes: dict[str, Any] = {"min_agreement": min_agreement, "precisions": precision, "throughput": throughput}
    configure = functools.partial(config_for, device=device, threads=threads)

    def tune_one(config: AnalysisConfig, paths: Sequence[str], file: Path) -> dict[str, Any]:
        file = output_path(file, config.settings.source, paths)
        with progress() as show:
            feeds = samples_from(paths, config)
            plan = search.tune(config, feeds, metric=metric, seconds=seconds, progress=show, **wishes)
        plan.save(file)
        if not as_json:
            _print_plan(plan, file, metric)
        return {"file": file, **{name: getattr(plan, name) for name in _CHOICES}, "candidates": plan.measurements}

    if given := [*(inputs or ()), *(samples or ())]:
        found = tune_one(configure(model), given, output or Path("plan.json"))
    elif recordings := recordings_in(Path(model).expanduser()):
        found = {"plans": _tune_each(recordings, (output or Path("plans")).expanduser(), configure, tune_one)}
    else:
        raise InputError("Give real inputs after the model, or give only a folder that `exec --record` filled.")
    if as_json:
        print_json(found)
    elif min_agreement is None and not precision:
        say("Only float32 was tried. --min-agreement 0.99 allows reduced precision.")
    raise typer.Exit(1 if any("error" in plan for plan in found.get("plans", ())) else 0)


def _tune_each(
    recordings: Sequence[Recording],
    folder: Path,
    configure: Callable[..., AnalysisConfig],
    tune_one: Callable[[AnalysisConfig, Sequence[str], Path], dict[str, Any]],
) -> list[dict[str, Any]]:
    """One model's failure is reported, and the others are still tuned."""
    if folder.suffix == ".json" or folder.is_file():
        raise InputError(f"A recording gives a plan for each of its models, so -o must be a folder, not {folder}.")
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for recording in recordings:
        try:
            config = _recorded_model(recording, configure)
            entry = tune_one(config, [str(recording.folder)], folder / f"{recording.folder.name}.json")
        except (RuntimeError, ValueError, OSError) as error:
            complain("error", f"{recording.folder}: {error}")
            entry = {"error": str(error)}
        found.append({"recording": recording.folder, **entry})
    return found


def _recorded_model(recording: Recording, configure: Callable[..., AnalysisConfig]) -> AnalysisConfig:
    cure = f"Tune it by its path: paddle-ort tune MODEL {recording.folder}"
    if not recording.paths:
        raise InputError(f"The program gave this model as bytes. {cure}")
    config = configure(recording.paths)
    if config.settings.source is None or config.settings.source.digest() != recording.digest:
        raise InputError(f"{recording.paths[0]} is no longer the model that was recorded. {cure}")
    return config


def _print_plan(plan: Plan, file: Path, metric: str) -> None:
    print_table(
        [*(name.replace("_", " ") for name in _CHOICES), "ms per run", "error", metric, "why not"],
        (
            [
                *(row[name] for name in _CHOICES),
                f"{row['ms']:.3g}" if row["ms"] else "",
                *(("", "") if row["failure"] else (f"{row['error']:.1e}", f"{row['agreement']:.2%}")),
                row["failure"] or row["shortfall"],
            ]
            for row in plan.measurements
        ),
    )
    say(f"Wrote {file}: {plan.precision} on {plan.provider}, {plan.workers} x {plan.threads} threads.")
