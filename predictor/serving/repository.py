"""Which models there are to serve, and with what settings: those given by name, and those in a folder."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from converters.errors import ModelError
from converters.sources.finding import find_model
from predictor import pipelines
from predictor.serving.protocol import Limits

_SETTINGS_FILE = "settings.toml"
_VERSION = r"0|[1-9]\d{0,8}"
_LABELS_FILE = "labels.txt"
_HANDLER = re.compile(r"(?!hf:)(?:\w[\w.]+|.+\.py):\w[\w.]*")
_NOT_MODELS = ("__pycache__", "__MACOSX", "lost+found")
_SETTING_TYPES: dict[str, type] = {
    "model": str, "handler": str, "workers": int, "threads": int, "device": str, "precision": str, "samples": list,
    "plan": str, "labels": str, "max_batch": int, "max_queue": int, "timeout": float,
}  # fmt: skip
_TYPE_NAMES = {str: "a string", int: "a whole number above 0", float: "a number above 0", list: "a list of paths"}
_LIMIT_FIELDS = {"max_batch": "batch_rows", "max_queue": "queue", "timeout": "seconds"}


@dataclass(frozen=True)
class ModelEntry:
    """One version of a model. It has a `model`, which takes tensors, or a `handler` or `pipeline`, or one of each."""

    name: str = ""
    version: str = "1"
    limits: Limits = Limits()  # noqa: RUF009 (It is frozen.)
    model: str | None = None
    handler: str = ""
    pipeline: str = ""
    folder: Path | None = None  # Its own, in a repository.
    workers: int = 0
    threads: int = 0
    device: str = "cpu"
    precision: str | None = None
    samples: tuple[str, ...] = ()
    plan: str = ""
    labels: str = ""

    def serving(self, target: str) -> ModelEntry:
        """`target` is a model, a PaddleX pipeline, or MODULE:FACTORY."""
        if pipelines.is_single_model(target):
            path = Path(target).expanduser()
            folder = str(path if path.is_dir() else path.parent)
            return replace(self, model=folder, pipeline=folder)
        if pipelines.is_pipeline(target):
            return replace(self, pipeline=target)
        if _HANDLER.fullmatch(target) and not Path(target).exists():
            return replace(self, handler=target)
        return replace(self, model=target)


class Repository:
    """Reads the folder afresh at each call. `defaults` holds what a model's settings file does not say."""

    def __init__(self, named: Sequence[ModelEntry], folder: Path | None = None, defaults: ModelEntry | None = None):
        self.folder, self._defaults = folder, defaults or ModelEntry()
        self.named = {(entry.name, entry.version): entry for entry in named}

    def listing(self) -> dict[str, list[str]]:
        """Each model's versions, the highest first."""
        versions: dict[str, list[str]] = {}
        for name, version in self.named:
            versions.setdefault(name, []).append(version)
        for folder in _subfolders(self.folder) if self.folder else ():
            try:
                versions.setdefault(folder.name, _versions_in(folder) or ["1"])
            except OSError:  # Loading it will say why.
                versions.setdefault(folder.name, ["1"])
        return {name: sorted(found, key=int, reverse=True) for name, found in versions.items()}

    def leads_outside(self, name: str) -> bool:
        assert self.folder is not None
        folder = self.folder / name
        return not all(x.resolve().is_relative_to(self.folder.resolve()) for x in (folder, *_subfolders(folder)))

    def entry(self, name: str, version: str) -> ModelEntry:
        if (name, version) in self.named:
            return self.named[name, version]
        assert self.folder is not None
        top = self.folder / name
        own = top / version if _versions_in(top) else top
        settings: dict[str, Any] = {}
        for folder in dict.fromkeys([top, own]):
            if (folder / _LABELS_FILE).is_file():
                settings["labels"] = str(folder / _LABELS_FILE)
            settings |= _read_settings(folder)
        limits = {field: settings.pop(key) for key, field in _LIMIT_FIELDS.items() if key in settings}
        model = settings.pop("model", None if "handler" in settings else ".")
        entry = replace(self._defaults, name=name, version=version, folder=own, **settings)
        entry = replace(entry, limits=replace(entry.limits, **limits))
        return entry.serving(str(own / model)) if model else entry


def is_repository(path: Path) -> bool:
    """Rather than one model."""
    if not path.is_dir() or pipelines.is_pipeline(path):
        return False
    if (versions := _versions_in(path)) and len(versions) == len(_subfolders(path)):
        raise ModelError(f"{path} holds versions of one model. Give the folder above it, or NAME:VERSION=MODEL.")
    try:
        return Path(find_model(path).name).parent != path
    except ModelError:
        return True


def _subfolders(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if path.name[0] != "." and path.name not in _NOT_MODELS)
    return sorted(path for path in visible if path.name.isprintable() and path.is_dir())


def _versions_in(folder: Path) -> list[str]:
    return [path.name for path in _subfolders(folder) if re.fullmatch(_VERSION, path.name, re.ASCII)]


def _read_settings(folder: Path) -> dict[str, Any]:
    file = folder / _SETTINGS_FILE
    try:
        settings = tomllib.loads(file.read_text("utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f'{file} is not TOML in UTF-8, with lines like `device = "cpu"`: {error}') from None
    if isinstance(settings.get("samples"), str):
        settings["samples"] = [settings["samples"]]
    for key, value in settings.items():
        if key not in _SETTING_TYPES:
            raise ModelError(f"{file} has no setting {key!r}. The settings are {', '.join(_SETTING_TYPES)}.")
        if not _is_a(_SETTING_TYPES[key], value):
            raise ModelError(f"In {file}, {key} must be {_TYPE_NAMES[_SETTING_TYPES[key]]}, not {value!r}.")
    settings |= {key: str(folder / settings[key]) for key in ("plan", "labels") if key in settings}
    if "samples" in settings:
        settings["samples"] = tuple(str(folder / path) for path in settings["samples"])
    return settings


def _is_a(kind: type, value: Any) -> bool:
    if kind is list:
        return type(value) is list and all(type(item) is str for item in value)
    if kind is str:
        return type(value) is str
    return type(value) in (kind, int) and 0 < value < float("inf")
