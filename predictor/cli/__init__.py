"""The `paddle-ort` command."""

from __future__ import annotations

import sys
import warnings

import typer

from converters.errors import ConversionError
from predictor import __version__
from predictor.cli import bench, cache, demo, execute, models, run, serve, tune
from predictor.cli.output import complain

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (demo.demo, models.check, models.convert, run.run, bench.bench, tune.tune, serve.serve, cache.cache):
    app.command()(_command)
app.command("exec", context_settings=execute.CONTEXT)(execute.execute)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"paddle-ort {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Runs PaddlePaddle inference models on ONNX Runtime."""


def main() -> None:
    """Exits with 1 when a model does not convert or a run fails, and with 2 for bad input."""
    warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
    try:
        app()
    except (ConversionError, RuntimeError, ValueError, OSError) as error:
        complain("error", str(error), as_json="--json" in sys.argv)
        sys.exit(1 if isinstance(error, RuntimeError) else 2)
