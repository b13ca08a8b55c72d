"""cache."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from converters.cache import store
from converters.cache_folders import cache_root
from predictor import InputError
from predictor.cli.execute import Plans
from predictor.cli.options import AsJson, Device, Precision, Samples, config_for
from predictor.cli.output import complain, print_json, print_table, progress, say
from predictor.engines.declared import declared_inputs
from predictor.engines.warming import WarmEntry, require_room, warm
from predictor.settings import Settings
from predictor.settings.environment import plan_for
from predictor.tensors.array_files import read_samples


def cache(
    action: Annotated[Literal["list", "clear", "warm"], typer.Argument()] = "list",
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="The models to warm.")] = None,
    samples: Samples = None,
    precision: Precision = None,
    plans: Plans = None,
    kernels: Annotated[list[str] | None, typer.Option(help="Warm only this instruction set. May be repeated.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """List or clear the cache, or warm it for a deployment that has no Paddle."""
    if action == "warm":
        if not models:
            raise InputError("Name the models to warm: paddle-ort cache warm MODEL ...")
        settings = [_settings(model, device, precision, plans or ()) for model in models]
        return _print_warmed(list(_warm(settings, samples or (), kernels or ())), as_json)
    if models:
        raise InputError(f"`cache {action}` is for the whole cache, and takes no model.")
    if action == "list":
        return _list(as_json)
    freed = store.clear()
    return print_json({"folder": cache_root(), "freed_bytes": freed}) if as_json else say(f"Freed {_mb(freed)}.")


def _settings(model: str, device: str, precision: str | None, plans: Sequence[Path]) -> Settings:
    """As `exec` would make them, given the same options."""
    settings = config_for(model, device=device, precision=precision).resolved_settings()
    assert settings.source is not None
    if plan := plan_for(settings.source, plans):
        settings.adopt(plan)
    elif plans:
        complain("warning", f"No plan is for {model}, so it is warmed without one.")
    return settings


def _warm(models: Sequence[Settings], samples: Sequence[str], kernels: Sequence[str]) -> Iterator[WarmEntry]:
    with progress() as show:
        for settings in models:
            assert settings.source is not None
            show(f"warming {settings.source.name}")
            feeds = read_samples(samples, settings.source, declared_inputs(settings)) if samples else []
            yield from warm(settings, feeds, kernels)


def _print_warmed(entries: Sequence[WarmEntry], as_json: bool) -> None:
    require_room(entries)
    if as_json:
        return print_json({"folder": cache_root(), "entries": list(map(dataclasses.asdict, entries))})
    rows = [(item.model, item.target, item.status, _mb(item.file.stat().st_size)) for item in entries]
    print_table(["model", "for", "status", "size"], rows)
    say(f"{len(entries)} entries are ready in {cache_root()}.")


def _list(as_json: bool) -> None:
    folder = cache_root()
    entries, limit = store.entries(), store.size_limit()
    total = sum(entry.size for entry in entries)
    if as_json:
        listed = list(map(dataclasses.asdict, entries))
        return print_json({"folder": folder, "bytes": total, "limit_bytes": limit, "entries": listed})
    if entries:
        rows = [(item.source, item.target, item.status, _mb(item.size), _date(item.last_used)) for item in entries]
        print_table(["model", "for", "status", "size", "last used"], rows)
    say(f"{len(entries)} in {folder}, using {_mb(total)} of {_mb(limit)}.")


def _date(seconds: float) -> str:
    return time.strftime("%F %R", time.localtime(seconds))


def _mb(size: int) -> str:
    return f"{size / 2**20:.1f} MB"
