"""Arguments that several commands share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from converters.sources.files import OnnxSource, Source
from predictor import AnalysisConfig, InputError, TensorSpec
from predictor.engines.declared import declared_inputs
from predictor.tensors.array_files import read_inputs

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder, program file, path prefix or ONNX file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show what Paddle and paddle2onnx print.")]
Threads = Annotated[int, typer.Option(min=0, help="Threads for each run; 0 is one for each core.")]
Device = Annotated[str, typer.Option(help="cpu, gpu or gpu:N.")]
Precision = Annotated[str | None, typer.Option(help="On the CPU: fp32, or int16, which is faster and within 1%.")]
PlanFile = Annotated[Path | None, typer.Option("--plan", help="A plan from `paddle-ort tune`.")]
Samples = Annotated[
    list[str] | None,
    typer.Option("--samples", metavar="FILE", help="Real inputs (.npz, or .npy for one input). May be repeated."),
]


def config_for(
    model: str,
    samples: Sequence[str] | None = None,
    verbose: bool = False,
    device: str = "cpu",
    threads: int = 0,
    plan: Path | None = None,
    precision: str | None = None,
) -> AnalysisConfig:
    config = AnalysisConfig()
    config.set_model(model)
    config.enable_verbose_conversion(verbose)
    if plan:
        config.set_tuning_plan(plan)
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
        inputs = declared_inputs(config.resolved_settings())
        config.set_verification_samples([read_inputs([sample], inputs) for sample in samples])
    return config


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
    read = [source.model] if isinstance(source, OnnxSource) else [source.program, source.params] if source else []
    read += [Path(part).expanduser() for text in inputs for part in (text, text.partition("=")[2])]
    if path.exists() and any(isinstance(item, Path) and item.exists() and path.samefile(item) for item in read):
        raise InputError(f"Writing {path} would overwrite a file that is being read. Choose another name.")
    return path
