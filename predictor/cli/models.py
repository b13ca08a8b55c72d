"""check and convert."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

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
    Precision,
    Samples,
    Verbose,
    config_for,
    output_path,
)
from predictor.cli.output import print_json, print_table, progress, say
from predictor.engines.declared import declared_inputs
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


def _placement(config: AnalysisConfig, inputs: Sequence[TensorSpec]) -> dict[str, list[dict[str, Any]]]:
    from predictor.engines.gpu.placement import placement
    from predictor.timing.profile import trace

    samples = config.settings.conversion.samples
    return placement(trace(config, samples[0] if samples else made_up_inputs(inputs, {}), runs=2))


def _described(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": spec.name, "dtype": spec.dtype or spec.type, "shape": spec.shape} for spec in specs]
