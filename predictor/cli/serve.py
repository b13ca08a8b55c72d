"""serve."""

from __future__ import annotations

import functools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from predictor import AnalysisConfig, InputError
from predictor.cli.options import Device, Precision, config_for
from predictor.settings.cores import default_threads

_MODEL = re.compile(r"(?P<name>\w[\w.-]*)(?::(?P<version>[1-9]\d{0,8}))?=(?P<value>.+)")


def serve(
    models: Annotated[list[str], typer.Argument(metavar="NAME[:VERSION]=MODEL ...")],
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For HTTP.")] = 8000,
    grpc_port: Annotated[int | None, typer.Option(min=0, max=65535, help="The next port, unless given.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="For each model; 0 fills the cores.")] = 0,
    threads: Annotated[int, typer.Option(min=0, help="For each run; 0 is one for every four cores.")] = 0,
    device: Device = "cpu",
    precision: Precision = None,
    samples: Annotated[list[str] | None, typer.Option(help="NAME=FILE: real inputs, to verify and warm up on.")] = None,
    plan: Annotated[list[str] | None, typer.Option(help="NAME=FILE: a plan from `paddle-ort tune`.")] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Rows in a joined batch; 1 turns batching off.")] = 8,
    max_queue: Annotated[int, typer.Option(min=1, help="Waiting requests for each model.")] = 64,
    max_body_mb: Annotated[float, typer.Option(min=0.001, max=2047)] = 64,
    max_tensor_mb: Annotated[float, typer.Option(min=0.001)] = 64,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for a request, unless it asks for less.")] = 60,
    token_file: Annotated[Path | None, typer.Option(help="Holds the bearer token; or set PADDLE_ORT_TOKEN.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Serve another address without a token.")] = False,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    tls_client_ca: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Demand client certificates.")
    ] = None,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log every inference request.")] = False,
) -> None:
    """Serve models with the Open Inference Protocol, over HTTP and gRPC."""
    try:
        from predictor.serving import protocol, server, service, telemetry
    except ImportError as error:
        raise InputError(f"Serving needs {error.name}. Install paddle-ort's `serve` extra.") from None
    token = (token_file.read_text("utf-8-sig") if token_file else os.environ.get("PADDLE_ORT_TOKEN", "")).strip()
    network = server.Network(host, port, grpc_port, tls_cert, tls_key, tls_client_ca)
    if token_file and not token:
        raise InputError(f"{token_file} is empty. Put the token in it.")
    if (tls_key or tls_client_ca) and not tls_cert:
        raise InputError("--tls-key and --tls-client-ca need --tls-cert.")
    if not network.is_loopback and not token and not no_auth:
        raise InputError(f"Others can reach {host!r}. Set PADDLE_ORT_TOKEN or --token-file, or say --no-auth.")
    named, sample_files, plans = (_pairs(texts or ()) for texts in (models, samples, plan))
    keys = [key for key, _ in named]
    if len(set(keys)) < len(keys) or {key for key, _ in sample_files + plans} - set(keys):
        raise InputError(f"Each model needs a name of its own, which --samples and --plan must use. Given: {keys}.")
    entries = []
    for key, path in named:
        files = [file for owner, file in sample_files if owner == key]
        make = functools.partial(_config, path, files, device, threads, dict(plans).get(key), precision)
        settings = make().settings
        fitting = (
            settings.plan.workers if settings.plan and not threads else default_threads() // settings.intra_op_threads
        )
        entries.append(service.ModelEntry(*key, make, workers or max(1, fitting)))
    body, tensor = int(max_body_mb * 2**20), int(max_tensor_mb * 2**20)
    limits = protocol.Limits(body, tensor, 8 * body, max_queue, max_batch, timeout)
    warnings.showwarning = lambda message, *_, **__: telemetry.log(str(message), "warning")
    server.serve(service.Service(entries, limits, token, access_log), network)


def _config(
    model: str, samples: Sequence[str], device: str, threads: int, plan: str | None, precision: str | None
) -> AnalysisConfig:
    threads = threads or (0 if plan else max(1, default_threads() // 4))
    return config_for(
        model, samples, device=device, threads=threads, plan=Path(plan) if plan else None, precision=precision
    )


def _pairs(texts: Sequence[str]) -> list[tuple[tuple[str, str], str]]:
    """((name, version), value)"""
    found = [_MODEL.fullmatch(text) for text in texts]
    if None in found:
        raise InputError(
            f"Write NAME=PATH or NAME:VERSION=PATH, such as rec=models/rec, not {texts[found.index(None)]!r}."
        )
    return [((item["name"], item["version"] or "1"), item["value"]) for item in found if item]
