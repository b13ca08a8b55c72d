"""check, convert and run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from converters import conversion
from converters.converted import SIGNATURE_KEY
from converters.samples.inputs import PROBES_KEY
from converters.sources.files import PaddleSource
from converters.worker.jobs import Job, run_job
from predictor import AnalysisConfig, ConversionError, InputError, TensorSpec, create_predictor
from predictor.cli.options import (
    AsJson,
    Device,
    Model,
    PlanFile,
    Precision,
    Samples,
    Threads,
    Verbose,
    config_for,
    output_path,
)
from predictor.cli.output import print_json, print_table, progress, say
from predictor.engines.declared import declared_inputs
from predictor.tensors import values
from predictor.tensors.array_files import read_inputs, save_arrays
from predictor.tensors.made_up import made_up_inputs


def check(
    model: Model,
    samples: Samples = None,
    device: Device = "cpu",
    precision: Precision = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Show a model's inputs, outputs and metadata, and whether it converts and agrees with Paddle."""
    with progress():
        config = config_for(model, samples, verbose, device, precision=precision)
        report = config.check_convert_to_onnx()
        predictor = create_predictor(config) if report else None
        inputs = predictor.inputs if predictor else declared_inputs(config.resolved_settings())
        placed = _placement(config, inputs) if predictor and config.use_gpu() else {}
    outputs = predictor.outputs if predictor else []
    metadata = predictor.get_model_metadata().custom_metadata_map if predictor else {}
    metadata = {key: value for key, value in metadata.items() if key not in (SIGNATURE_KEY, PROBES_KEY)}
    if as_json:
        signature = {"inputs": _described(inputs), "outputs": _described(outputs), "metadata": metadata}
        print_json({"converts": bool(report), **signature, **placed, **report.to_dict()})
    else:
        rows = [("input", spec.name, spec) for spec in inputs] + [("output", spec.name, spec) for spec in outputs]
        print_table(["", "name", "type or value"], [*rows, *(("metadata", *item) for item in metadata.items())])
        say(str(report))
        for title, nodes in zip(("nodes stay on the CPU", "copies between the CPU and the GPU"), placed.values()):
            say(f"{len(nodes)} {title}")
            if nodes:
                print_table(list(nodes[0]), (list(node.values()) for node in nodes))
    raise typer.Exit(0 if report else 1)


def convert(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    samples: Samples = None,
    verify: Annotated[bool, typer.Option(help="Compare with Paddle before writing.")] = True,
    rewrite: Annotated[bool, typer.Option(help="Apply the exact rewrites for speed.")] = True,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Write the model as standard ONNX."""
    with progress() as show:
        settings = config_for(model, samples, verbose).resolved_settings()
        if not isinstance(settings.source, PaddleSource):
            raise InputError(f"{model} is an ONNX model already.")
        output = output_path(output, settings.source, samples or ())
        settings.conversion.verify, settings.conversion.rewrite = verify, rewrite
        converted = conversion.convert(settings.source, options := settings.conversion_options())
        report = converted.report
        if not report:
            raise ConversionError(str(report), report)
        if report.verification.status == "unverified":
            raise ConversionError(f"{report}\nNothing was written. Give real inputs with --samples.", report)
        show("writing")
        paths = run_job(Job.SAVE_ONNX, options, converted, output.absolute())
        paths = [output.with_name(path.name) for path in paths]
    if as_json:
        print_json({"files": paths, "bytes": sum(path.stat().st_size for path in paths), **report.to_dict()})
    else:
        say(f"{report}\nWrote {' and '.join(map(str, paths))}")


def run(
    model: Model,
    inputs: Annotated[list[str] | None, typer.Argument(help=".npy files in order, NAME=FILE.npy, or an .npz.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file for the outputs.")] = None,
    threads: Threads = 0,
    device: Device = "cpu",
    plan: PlanFile = None,
    precision: Precision = None,
    fallback: Annotated[bool, typer.Option(help="Use native Paddle if the model does not convert.")] = True,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Run the model on arrays from files."""
    config = config_for(model, verbose=verbose, device=device, threads=threads, plan=plan, precision=precision)
    config.settings.fallback = fallback
    if output and output.suffix != ".npz":
        raise InputError(f"The outputs are written as an .npz file; name it {output.with_suffix('.npz')}.")
    output = output and output_path(output, config.settings.source, inputs or ())
    with progress():
        predictor = create_predictor(config)
        results = dict(zip(predictor.get_output_names(), predictor.run(read_inputs(inputs or (), predictor.inputs))))
    if output:
        save_arrays(output, results)
    if as_json:
        outputs = [{"name": name, **_as_json(value, with_data=not output)} for name, value in results.items()]
        print_json({"backend": predictor.backend, "file": output, "outputs": outputs})
    else:
        say("\n".join(f"{name}: {values.summary(value)}" for name, value in results.items()))
        say(f"Wrote {output}" if output else "Add -o FILE.npz or --json for the values.")


def _placement(config: AnalysisConfig, inputs: Sequence[TensorSpec]) -> dict[str, list[dict[str, Any]]]:
    from predictor.engines.gpu.placement import placement
    from predictor.timing.profile import trace

    samples = config.settings.conversion.samples
    return placement(trace(config, samples[0] if samples else made_up_inputs(inputs, {}), runs=2))


def _described(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": spec.name, "dtype": spec.dtype or spec.type, "shape": spec.shape} for spec in specs]


def _as_json(value: Any, with_data: bool) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {"data": [item.tolist() if isinstance(item, np.ndarray) else item for item in value]}
    data = value
    if with_data and value.dtype.kind == "f" and not np.isfinite(value).all():  # JSON has no such numbers.
        data = np.where(np.isfinite(value), value.astype(object), value.astype(str))
    return {"dtype": value.dtype, "shape": value.shape} | ({"data": data.tolist()} if with_data else {})
