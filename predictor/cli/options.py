"""Arguments that several commands share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from converters.options import Feeds
from converters.sources.files import Source
from predictor import AnalysisConfig, InputError, TensorSpec, pipelines
from predictor.engines.declared import declared_inputs
from predictor.pipelines.descriptions import pipeline_file
from predictor.pipelines.image_files import find_images, images_under, is_image
from predictor.settings.environment import plan_for
from predictor.tensors.array_files import read_samples

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder, program file, path prefix or ONNX file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show what Paddle and paddle2onnx print.")]
Threads = Annotated[int, typer.Option(min=0, help="Threads for each run; 0 is one for each core.")]
Device = Annotated[str, typer.Option(help="cpu, gpu or gpu:N.")]
Precision = Annotated[str | None, typer.Option(help="On the CPU: fp32, or int16, which is faster and within 1%.")]
PlanFile = Annotated[Path | None, typer.Option("--plan", help="A plan from `paddle-ort tune`, or a folder of them.")]
Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--samples",
        metavar="PATH",
        help="Real inputs: an image, an .npz or .npy file, a folder of them, or a recording. May be repeated.",
    ),
]


def config_for(
    model: str | Sequence[str] | None,
    samples: Sequence[str] | None = None,
    verbose: bool = False,
    device: str = "cpu",
    threads: int = 0,
    plan: Path | None = None,
    precision: str | None = None,
) -> AnalysisConfig:
    """`model` is a path, or the paths of a program and its weights. None leaves it to be set later."""
    if isinstance(model, str) and pipeline_file(model):
        raise InputError(f"{model} is a pipeline, which only `run` and `serve` take. Give one of its models.")
    config = AnalysisConfig()
    if model is not None:
        config.set_model(*([model] if isinstance(model, str) else model))
    config.enable_verbose_conversion(verbose)
    source = config.settings.source
    if own_plan := plan_for(source, [plan]) if source and plan and plan.is_dir() else plan:
        config.set_tuning_plan(own_plan)
    if precision:
        config.set_cpu_precision(precision)
    if threads:
        config.set_cpu_math_library_num_threads(threads)
    if gpu := re.fullmatch(r"(?:gpu|cuda)(?::(\d+))?", device.lower()):
        config.enable_use_gpu(0, int(gpu[1] or 0))
    elif device.lower() != "cpu":
        raise InputError(f"The device must be cpu, gpu or gpu:N, not {device!r}.")
    if precision and config.use_gpu():
        raise InputError("--precision is for the CPU. Leave it out, or use --device cpu.")
    if samples:
        config.set_verification_samples(samples_from(samples, config))
    return config


def samples_from(paths: Sequence[str], config: AnalysisConfig) -> list[Feeds]:
    """One set of inputs for each array file and each image that the paths hold."""
    settings = config.resolved_settings()
    assert settings.source
    images = [path for path in paths if holds_images(path)]
    if images:
        pipelines.require_extra()
    inputs = declared_inputs(settings)
    samples = read_samples([path for path in paths if path not in images], settings.source, inputs)
    if images:
        from predictor.pipelines.samples import from_images

        samples += from_images(settings.source.name, find_images(images), inputs)
    return samples


def holds_images(argument: str) -> bool:
    """A folder that has array files too gives only those, as they are likely made from its images."""
    folder = Path(argument).expanduser()
    if not folder.is_dir():
        return is_image(argument)
    return not any(folder.glob("[!.]*.np[yz]")) and any(images_under(folder))


def parse_shapes(texts: Sequence[str], inputs: Sequence[TensorSpec]) -> dict[str, list[int]]:
    """NAME=1,3,640,640 or NAME=1x3x640x640; without a name, the inputs in order."""
    shapes = {}
    for index, text in enumerate(texts):
        name, _, sizes = text.rpartition("=")
        parts = sizes.strip("[]() ").lower().replace("x", " ").replace(",", " ").split()
        if not parts or not all(part.isdecimal() for part in parts) or (not name and index >= len(inputs)):
            raise InputError(f"Cannot read the shape {text!r}. Write it as {inputs[0].name}=1,3,640,640.")
        shapes[name.strip() or inputs[index].name] = list(map(int, parts))
    return shapes


def output_path(path: Path, source: Source | None, inputs: Sequence[str] = ()) -> Path:
    """Checked before the work starts, so that neither the work nor a file that it reads is lost."""
    path = path.expanduser()
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"Cannot write {path}: give a file name in a folder that exists.")
    read = source.paths if source else []
    read += [Path(part).expanduser() for text in inputs for part in (text, text.partition("=")[2])]
    if path.suffix.lower() in (".npy", ".npz") or is_image(str(path)):  # It may be a sample in a folder that is read.
        read += [item / path.name for item in read]
    if path.exists() and any(item.exists() and path.samefile(item) for item in read):
        raise InputError(f"Writing {path} would overwrite a file that is being read. Choose another name.")
    return path
