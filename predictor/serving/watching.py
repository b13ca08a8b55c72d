"""Notices that the files of a served model have changed."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from converters.sources.files import OnnxSource, PathLike, Source

Stamp = set[tuple[object, ...]]


class WatchedFiles:
    """Add a path before reading it, so that a change during the load counts too."""

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp] = {}

    def add(self, path: PathLike) -> None:
        path = Path(path).expanduser().absolute()
        self._stamps.setdefault(path, _stamp(path))

    def add_model(self, source: Source) -> None:
        for path in [*source.paths, *(source.weight_files() if isinstance(source, OnnxSource) else [])]:
            self.add(path)

    def have_changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.copy().items())


def _stamp(path: Path) -> Stamp:
    files = [str(path)] if path.is_file() else []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if name[0] != "." and name != "__pycache__"]
        files += [f"{folder}/{name}" for name in names if name[0] != "."]
    stamp: Stamp = set()
    for file in files:
        with contextlib.suppress(OSError):
            facts = Path(file).stat()  # A copy may keep a file's size and time, but not its inode's time.
            stamp.add((file, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
    return stamp
