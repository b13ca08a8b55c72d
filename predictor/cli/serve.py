"""serve."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from converters.sources.finding import find_model
from predictor import AnalysisConfig, InputError
from predictor.cli.options import Device, Precision, config_for
from predictor.settings.cores import default_threads
from predictor.tensors.array_files import sample_files
from predictor.tensors.recordings import recordings_in

if TYPE_CHECKING:
    from predictor.serving.repository import ModelEntry, Repository

_NAMED = re.compile(r"(?P<name>\w[\w.-]*)(?::(?P<version>[1-9]\d{0,8}))?=(?P<value>.+)")


def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[FOLDER] [NAME[:VERSION]=MODEL ...]",
            help="FOLDER holds models as NAME/ or NAME/VERSION/. MODEL may be a PaddleX pipeline or MODULE:FACTORY.",
        ),
    ],
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For HTTP.")] = 8000,
    grpc_port: Annotated[int | None, typer.Option(min=0, max=65535, help="The next port, unless given.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="For each model; 0 fills the cores.")] = 0,
    threads: Annotated[int, typer.Option(min=0, help="For each run; 0 is one for every four cores.")] = 0,
    device: Device = "cpu",
    precision: Precision = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(help="NAME=PATH: real inputs, to verify and warm up on. A recorded folder needs no NAME."),
    ] = None,
    plan: Annotated[list[str] | None, typer.Option(help="NAME=FILE: a plan from `paddle-ort tune`.")] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Rows in a joined batch; 1 turns batching off.")] = 8,
    max_queue: Annotated[int, typer.Option(min=1, help="Waiting requests for each model.")] = 64,
    max_body_mb: Annotated[float, typer.Option(min=0.001, max=2047)] = 64,
    max_tensor_mb: Annotated[float, typer.Option(min=0.001)] = 64,
    max_response_mb: Annotated[float, typer.Option(min=0.001, max=2047)] = 256,
    max_held_mb: Annotated[
        float, typer.Option(min=0, help="For all requests and responses; 0 is 512 or 8 bodies.")
    ] = 0,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for a request, unless it asks for less.")] = 60,
    token_file: Annotated[Path | None, typer.Option(help="Holds the bearer token; or set PADDLE_ORT_TOKEN.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Serve another address without a token.")] = False,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    tls_client_ca: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Demand client certificates.")
    ] = None,
    model_control: Annotated[
        bool, typer.Option("--model-control", help="Let clients load and unload the models in FOLDER.")
    ] = False,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log every inference request.")] = False,
) -> None:
    """Serve models with the Open Inference Protocol, over HTTP and gRPC."""
    try:
        from predictor.serving import catalogue, protocol, repository, server, service, telemetry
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
    body, tensor, response, held = (
        int(mb * 2**20) for mb in (max_body_mb, max_tensor_mb, max_response_mb, max_held_mb)
    )
    held = held or max(protocol.Limits.held_bytes, 8 * body)
    limits = protocol.Limits(body, tensor, response, held, max_queue, max_batch, timeout)
    defaults = repository.ModelEntry(
        limits=limits, workers=workers, threads=threads, device=device, precision=precision
    )
    _config(defaults, [])  # A wrong option is no one model's fault.
    recorded = [text for text in samples or () if not _NAMED.fullmatch(text) and recordings_in(Path(text).expanduser())]
    found = _repository(models, defaults, [text for text in samples or () if text not in recorded], plan or [])
    if model_control and not found.folder:
        raise InputError("--model-control needs a repository: paddle-ort serve FOLDER --model-control.")
    warnings.showwarning = lambda message, *_, **__: telemetry.log(str(message), "warning")
    loaded = catalogue.Catalogue(found, functools.partial(_config, recorded=recorded))
    server.serve(service.Service(loaded, limits, token, access_log, model_control), network)


def _repository(
    models: Sequence[str], defaults: ModelEntry, samples: Sequence[str], plans: Sequence[str]
) -> Repository:
    from predictor.serving.repository import Repository, is_repository

    paths = {text: Path(text).expanduser().absolute() for text in models if not _NAMED.fullmatch(text)}
    folders = [path for path in paths.values() if is_repository(path)]
    if len(folders) > 1:
        raise InputError(f"Give one folder of models, not {len(folders)}. Give other models as NAME=MODEL.")
    named = _pairs([text for text in models if text not in paths or not paths[text].exists()])
    for path in paths.values():
        if path not in folders:
            named.append(((path.resolve().name if path.is_dir() else path.stem, "1"), str(path)))
    keys, sample_paths, plan_files = [key for key, _ in named], _pairs(samples), dict(_pairs(plans))
    if len(set(keys)) < len(keys):
        raise InputError(f"Each model needs a name of its own. Given: {keys}.")
    if unknown := sorted((dict(sample_paths).keys() | plan_files.keys()) - set(keys)):
        raise InputError(
            f"--samples and --plan name {unknown}, but the models given by name are {keys}. "
            "A model in a folder of models takes them from its settings.toml."
        )
    entries = []
    for key, target in named:
        own = tuple(path for owner, path in sample_paths if owner == key)
        entry = replace(defaults, name=key[0], version=key[1], samples=own, plan=plan_files.get(key, ""))
        entries.append(entry.serving(target))
    return Repository(entries, folders[0] if folders else None, defaults)


def _config(entry: ModelEntry, recorded: Sequence[str]) -> AnalysisConfig:
    """`recorded` are folders from `exec --record`, which may or may not have samples for this model."""
    if entry.model is None and (entry.samples or entry.plan):
        raise InputError(f"Samples and plans are for one model, and {entry.name!r} is a handler or a pipeline.")
    samples = list(entry.samples)
    for folder in recorded:
        with contextlib.suppress(InputError):
            samples += sample_files([folder], find_model(entry.model)) if entry.model else []
    threads = entry.threads or (0 if entry.plan else max(1, default_threads() // 4))
    plan = Path(entry.plan) if entry.plan else None
    return config_for(entry.model, samples, device=entry.device, threads=threads, plan=plan, precision=entry.precision)


def _pairs(texts: Sequence[str]) -> list[tuple[tuple[str, str], str]]:
    """((name, version), value)"""
    found = [_NAMED.fullmatch(text) for text in texts]
    if None in found:
        wrong = texts[found.index(None)]
        cause = "has no NAME" if Path(wrong).expanduser().exists() else "does not exist"
        raise InputError(f"{wrong!r} {cause}. Write NAME=PATH or NAME:VERSION=PATH, such as rec=models/rec.")
    return [((item["name"], item["version"] or "1"), item["value"]) for item in found if item]
