"""cache."""

from __future__ import annotations

import dataclasses
import time
from typing import Annotated, Literal

import typer

from converters.cache import store
from predictor.cli.options import AsJson
from predictor.cli.output import print_json, print_table, say


def cache(action: Annotated[Literal["list", "clear"], typer.Argument()] = "list", as_json: AsJson = False) -> None:
    """List or clear the converted models in the cache."""
    folder = store.cache_root()
    if action == "clear":
        freed = store.clear()
        return print_json({"folder": folder, "freed_bytes": freed}) if as_json else say(f"Freed {_mb(freed)}.")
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
