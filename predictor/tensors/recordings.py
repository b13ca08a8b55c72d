"""The layout of a folder that `paddle-ort exec --record` fills: a subfolder of .npz files for each model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from predictor.errors import InputError

DESCRIPTION = "recording.json"  # In each subfolder: {"digest": ..., "paths": [...]}.


@dataclass(frozen=True)
class Recording:
    folder: Path
    digest: str
    paths: list[str]  # Where the model lay, as `AnalysisConfig(*paths)` takes it.


def recordings_in(folder: Path) -> list[Recording]:
    """Empty for any other kind of folder."""
    return [_described_by(path) for path in sorted(folder.glob(f"[!.]*/{DESCRIPTION}"))]


def _described_by(path: Path) -> Recording:
    try:
        return Recording(path.parent, **json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not as `paddle-ort exec --record` wrote it. Record again.") from None
