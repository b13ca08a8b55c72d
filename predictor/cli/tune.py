"""tune."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from predictor.cli.options import AsJson, Device, Model, Threads, config_for, output_path
from predictor.cli.output import print_json, print_table, progress, say
from predictor.engines.declared import declared_inputs
from predictor.tensors.array_files import read_inputs


def tune(
    model: Model,
    samples: Annotated[list[str], typer.Argument(help="Real inputs: one .npz or .npy file for each, or their folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The plan to write.")] = Path("plan.json"),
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
    from predictor.tuning.search import tune as search

    config = config_for(model, device=device, threads=threads)
    files = [
        str(file)
        for item in map(Path, samples)
        for file in (sorted(item.glob("[!.]*.np[yz]")) if item.is_dir() else [item])
    ]
    output = output_path(output, config.settings.source, files)
    with progress() as show:
        inputs = declared_inputs(config.resolved_settings())
        feeds = [read_inputs([file], inputs) for file in files]
        wishes = {"min_agreement": min_agreement, "precisions": precision, "throughput": throughput}
        plan = search(config, feeds, metric=metric, seconds=seconds, progress=show, **wishes)  # type: ignore[arg-type]
    plan.save(output)
    names = ("provider", "precision", "threads", "workers", "float_layers", "int8_layers")
    if as_json:
        chosen = {name: getattr(plan, name) for name in names}
        return print_json({"file": output, **chosen, "candidates": plan.measurements})
    print_table(
        [*(name.replace("_", " ") for name in names), "ms per run", "error", metric, "why not"],
        (
            [
                *(row[name] for name in names),
                f"{row['ms']:.3g}" if row["ms"] else "",
                *(("", "") if row["failure"] else (f"{row['error']:.1e}", f"{row['agreement']:.2%}")),
                row["failure"] or row["shortfall"],
            ]
            for row in plan.measurements
        ),
    )
    say(f"Wrote {output}: {plan.precision} on {plan.provider}, {plan.workers} x {plan.threads} threads.")
    if min_agreement is None and not precision:
        say("Only float32 was tried. --min-agreement 0.99 allows reduced precision.")
