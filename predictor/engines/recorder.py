"""Keeps a bounded, varied set of a model's real inputs, for `paddle-ort exec --record`.

A sample's file is named SHAPES-CONTENT.npz, by two hashes. The names alone decide what stays, so any number of
processes, and later runs, add to one set. Shapes take turns, and within a shape the lowest hashes stay: a uniform
sample of the distinct inputs, for which ever fewer files are written as a program goes on.
"""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from converters.options import Feeds
from converters.sources.files import Source
from predictor.cancellation import Cancellation
from predictor.engines.engine import Engine
from predictor.errors import warn
from predictor.tensors.array_files import plain_arrays, save_arrays
from predictor.tensors.binding import on_host
from predictor.tensors.recordings import start_recording

MAX_SAMPLES = 128  # For each model. To show 99% agreement, tuning needs about 100 results.
MAX_BYTES = 256 * 2**20
_SAMPLE_NAME = re.compile(r"([0-9a-f]{8})-([0-9a-f]{16})\.npz")
_HEADERS_BYTES = 1024  # For each array of a file, at most.
_PATIENCE_SECONDS = 30


class RecordingEngine:
    """Passes everything on to an engine, and records each run that succeeds. A failure to record fails no run."""

    def __init__(self, engine: Engine, source: Source, top: Path) -> None:
        self._engine, self._name = engine, source.name
        self._folder = start_recording(top, source)
        self._has_warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, feeds: dict[str, Any], wanted: Sequence[int] | None, cancellation: Cancellation) -> list[Any]:
        outputs = self._engine.run(feeds, wanted, cancellation)
        try:
            offer(self._folder, {name: on_host(feed) for name, feed in feeds.items()})
        except (OSError, ValueError) as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"Some inputs of {self._name} are not recorded: {error}", UserWarning)
        return outputs


def offer(folder: Path, feeds: Feeds) -> None:
    if not all(isinstance(feed, np.ndarray) for feed in feeds.values()):
        raise ValueError("a file can hold tensors, but no ONNX sequence or map")
    arrays = plain_arrays(dict(sorted(feeds.items())))
    size = sum(array.nbytes + _HEADERS_BYTES for array in arrays.values())
    if size > MAX_BYTES:
        raise ValueError(f"they pass the limit of {MAX_BYTES // 2**20} MB for a model")
    name = _sample_name(arrays)
    with filelock.FileLock(folder / ".lock", timeout=_PATIENCE_SECONDS, mode=0o600):
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if _SAMPLE_NAME.fullmatch(path.name)}
        if name in sizes or name in (surplus := _surplus(sizes | {name: size})):
            return
        save_arrays(folder / name, feeds)
        (folder / name).chmod(0o600)
        for other in surplus:
            (folder / other).unlink()


def _sample_name(arrays: Feeds) -> str:
    shapes = hashlib.sha256(repr([(name, array.shape) for name, array in arrays.items()]).encode())
    content = shapes.copy()
    for array in arrays.values():
        content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{shapes.hexdigest()[:8]}-{content.hexdigest()[:16]}.npz"


def _surplus(sizes: Mapping[str, int]) -> list[str]:
    """The files that must go for the rest to be within both limits."""
    turns: collections.Counter[str] = collections.Counter()
    ranked = []
    for name in sorted(sizes):
        shapes, content = name.split("-")
        turns[shapes] += 1
        ranked.append((turns[shapes], content, name))
    kept = [name for *_, name in sorted(ranked)]
    surplus = []
    while len(kept) > MAX_SAMPLES or sum(sizes[name] for name in kept) > MAX_BYTES:
        surplus.append(kept.pop())
    return surplus
