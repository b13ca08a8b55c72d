"""The layout of a folder that `paddle-ort exec --record` fills: a subfolder of .npz files for each model."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from converters.atomic_files import writing
from converters.sources.files import OnnxSource, Source
from predictor.errors import InputError

DESCRIPTION = "recording.json"  # In each subfolder: {"digest": ..., "paths": [...]}.


@dataclass(frozen=True)
class Recording:
    folder: Path
    digest: str
    paths: list[str]  # Where the model lay, as `AnalysisConfig(*paths)` takes it. Empty if it was given as bytes.


def recordings_in(folder: Path) -> list[Recording]:
    """Empty for any other kind of folder."""
    return [_described_by(path) for path in sorted(folder.glob(f"[!.]*/{DESCRIPTION}"))]


def make_top_folder(top: Path) -> None:
    try:
        top.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot record in {top}: {error.strerror}.") from None
    if not os.access(top, os.W_OK):
        raise InputError(f"Cannot record in {top}: this user cannot write there.")


def start_recording(top: Path, source: Source) -> Path:
    """The model's subfolder, which only this user can read. An earlier one for the same model is carried on."""
    make_top_folder(top)
    digest = source.digest()
    folder = next(top.glob(f"*-{digest[:12]}"), top / f"{_short_name(source)}-{digest[:12]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
        raise InputError(f"Cannot record in {folder}, which belongs to another user. Choose another folder.")
    folder.chmod(0o700)
    with writing(folder / DESCRIPTION) as partial:
        partial.write_text(json.dumps({"digest": digest, "paths": list(map(str, source.paths))}))
        partial.chmod(0o600)
    return folder


def _short_name(source: Source) -> str:
    path = Path(source.name)
    name = "bytes" if source.in_memory else path.stem if isinstance(source, OnnxSource) else path.parent.name
    return re.sub(r"[^\w-]+", "_", name)[:40] or "model"


def _described_by(path: Path) -> Recording:
    try:
        return Recording(path.parent, **json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not as `paddle-ort exec --record` wrote it. Record again.") from None
