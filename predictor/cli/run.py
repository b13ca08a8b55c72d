"""run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from converters.lod import lod_of
from converters.options import Feeds
from predictor import AnalysisConfig, InputError, TensorSpec, create_predictor
from predictor.cli.images import run_on_images
from predictor.cli.options import AsJson, Device, Model, PlanFile, Precision, Threads, Verbose, config_for, output_path
from predictor.cli.output import print_json, progress, say
from predictor.pipelines.descriptions import pipeline_file
from predictor.pipelines.image_files import is_image
from predictor.tensors import values
from predictor.tensors.array_files import read_inputs, save_arrays


def run(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="Images or folders; .npy files in order, NAME=FILE.npy, or an .npz."),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="TEXT or NAME=TEXT, for a string input. Repeat it for a batch.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz file for the outputs; for images, a .json file.")
    ] = None,
    draw: Annotated[Path | None, typer.Option(help="A folder for a drawing of each image's result.")] = None,
    threads: Threads = 0,
    device: Device = "cpu",
    plan: PlanFile = None,
    precision: Precision = None,
    fallback: Annotated[bool, typer.Option(help="Use native Paddle if the model does not convert.")] = True,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Run the model on images, or on arrays from files."""
    inputs, output, draw = inputs or [], output and output.expanduser(), draw and draw.expanduser()

    def configure(path: str) -> AnalysisConfig:
        config = config_for(path, verbose=verbose, device=device, threads=threads, plan=plan, precision=precision)
        config.settings.fallback = fallback
        if output:
            output_path(output, config.settings.source, inputs)
        return config

    on_images = pipeline_file(model) or any(is_image(item) or Path(item).expanduser().is_dir() for item in inputs)
    suffix = ".json" if on_images else ".npz"
    if output and output.suffix != suffix:
        raise InputError(f"The outputs are written as a {suffix} file; name it {output.with_suffix(suffix)}.")
    if on_images:
        if text:
            raise InputError("--text is for a model's string inputs, and does not go with images.")
        return run_on_images(model, inputs, configure, output, draw, as_json)
    if draw:
        raise InputError("--draw needs images as the inputs.")
    config = configure(model)
    with progress():
        predictor = create_predictor(config)
        feeds = _typed_strings(text or (), predictor.inputs)
        feeds |= read_inputs(inputs, [spec for spec in predictor.inputs if spec.name not in feeds])
        results = dict(zip(predictor.get_output_names(), predictor.run(feeds)))
    if output:
        save_arrays(output, results)
    if as_json:
        outputs = [{"name": name, **_as_json(value, with_data=not output)} for name, value in results.items()]
        return print_json({"backend": predictor.backend, "file": output, "outputs": outputs})
    for name, value in results.items():
        say(f"{name}: {values.summary(value)}" + (f", lod={lod_of(value)}" if lod_of(value) else ""))
    return say(f"Wrote {output}" if output else "Add -o FILE.npz or --json for the values.")


def _typed_strings(texts: Sequence[str], inputs: Sequence[TensorSpec]) -> Feeds:
    """A text goes to the first string input, unless it starts with the name of one and `=`."""
    names = [spec.name for spec in inputs if spec.dtype == np.object_]
    if texts and not names:
        raise InputError(f"--text is for string inputs, and the model's are {[f'{s.name}: {s}' for s in inputs]}.")
    batches: dict[str, list[str]] = {}
    for text in texts:
        name, equals, rest = text.partition("=")
        name, text = (name, rest) if equals and name in names else (names[0], text)
        batches.setdefault(name, []).append(text)
    return {name: np.array(batch, object) for name, batch in batches.items()}


def _as_json(value: Any, with_data: bool) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {"data": [item.tolist() if isinstance(item, np.ndarray) else item for item in value]}
    described = {"dtype": value.dtype, "shape": value.shape} | ({"lod": lod_of(value)} if lod_of(value) else {})
    if not with_data:
        return described
    if value.dtype.kind == "f" and not np.isfinite(value).all():  # JSON has no such numbers.
        value = np.where(np.isfinite(value), value.astype(object), value.astype(str))
    return described | {"data": value.tolist()}
