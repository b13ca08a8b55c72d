"""Converted models on disk, by key."""

from __future__ import annotations

import contextlib
import io
import json
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from converters.atomic_files import PARTIAL_PREFIX, writing
from converters.cache_folders import cache_root, private_folder, require_trust, trusted_folder
from converters.converted import ALIGNMENT, ConvertedModel, Kernels, aligned_buffer, is_read_rather_than_mapped
from converters.report import ConversionReport

DEFAULT_LIMIT_MB = 4096
_CHECKSUM_BYTES = 4
_ABANDONED_SECONDS = 3600
_PARTIAL = f"{PARTIAL_PREFIX}*/*.entry"
_BAD_HEADER = (ValueError, KeyError, TypeError)

# An entry is: a line of JSON padded to ALIGNMENT, the weights, the graph, any kernels, and a CRC-32 of all that.


@dataclass(frozen=True)
class Entry:
    key: str
    source: str
    target: str
    status: str
    size: int
    last_used: float


def size_limit() -> int:
    setting = os.environ.get("PADDLE_ORT_CACHE_MB") or DEFAULT_LIMIT_MB
    try:
        return int(float(setting) * 2**20)
    except (ValueError, OverflowError):
        raise ValueError(f"PADDLE_ORT_CACHE_MB must be a number of megabytes, not {setting!r}.") from None


def load(key: str) -> ConvertedModel | None:
    """None if there is no such entry. Raises OSError, with the cause, for one that cannot be used."""
    try:
        path = trusted_folder("models") / f"{key}.entry"
        with path.open("rb") as file:
            require_trust(path, os.fstat(file.fileno()))
            header = json.loads(line := file.readline())
            data = _read(file) if is_read_rather_than_mapped(header["copied"]) else _mapped(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except _BAD_HEADER:
        raise OSError(f"{path} is damaged") from None
    if zlib.crc32(data[:-_CHECKSUM_BYTES]).to_bytes(_CHECKSUM_BYTES) != data[-_CHECKSUM_BYTES:]:
        raise OSError(f"{path} is damaged")
    if header["key"] != key:
        raise OSError(f"{path} is another entry under this name")
    with contextlib.suppress(OSError):
        os.utime(path)
    graph_start = len(line) + header["weights"]
    graph_end = graph_start + header["graph"]
    model = ConvertedModel(ConversionReport.from_dict(header["report"]), copied_bytes=header["copied"])
    model.weights, model.graph = data[len(line) : graph_start], data[graph_start:graph_end]
    if header["kernels"]:
        model.kernels = Kernels(library=bytes(data[graph_end:-_CHECKSUM_BYTES]), **header["kernels"])
    model.cache_entry = str(path)
    return model


def versions_of(request: str) -> Iterator[dict[str, str]]:
    """What each entry for that request was made with, most recently used first. Raises OSError as `load` does."""
    for path, _ in _files(trusted_folder("models"), f"{request}-*.entry"):
        try:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                yield dict(json.loads(file.readline())["versions"])
        except _BAD_HEADER:
            raise OSError(f"{path} is damaged") from None


def store(key: str, model: ConvertedModel, source: str, target: str, versions: dict[str, str]) -> None:
    """Raises OSError, with the cause, if it cannot."""
    header = {"key": key, "source": source, "target": target, "versions": versions, "report": model.report.to_dict()}
    kernels = model.kernels and {name: item for name, item in vars(model.kernels).items() if name != "library"}
    sizes = {"weights": len(model.weights), "graph": len(model.graph), "copied": model.copied_bytes}
    line = json.dumps({**header, **sizes, "kernels": kernels}).encode()
    parts = [line + b" " * (-(len(line) + 1) % ALIGNMENT) + b"\n", model.weights, model.graph]
    parts += [model.kernels.library] if model.kernels else []
    room = size_limit() - sum(map(len, parts)) - _CHECKSUM_BYTES
    if room < 0:
        raise OSError("it is larger than PADDLE_ORT_CACHE_MB allows")
    folder = private_folder("models")
    _evict(folder, room)
    with writing(folder / f"{key}.entry") as path:
        path.touch(0o600)
        with path.open("wb") as file:
            checksum = 0
            for part in parts:
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))


def remove(request: str) -> None:
    """Whatever versions made it."""
    for path, _ in _files(private_folder("models"), f"{request}-*.entry"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def building(key: str, patience: float) -> Iterator[None]:
    """Lets one process build an entry while the others wait for it."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # filelock.Timeout is an OSError.
            # Keys share 256 locks, since a lock file can never be deleted safely.
            stack.enter_context(filelock.FileLock(private_folder("locks") / key[:2], timeout=patience, mode=0o600))
        yield


def entries() -> list[Entry]:
    """Most recently used first."""
    found = []
    for path, status in _files(cache_root() / "models", "*.entry"):
        state: str
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline())
            report = ConversionReport.from_dict(header["report"])
            source, target = header["source"], header["target"]
            state = report.verification.status if report else "does not convert"
        except OSError:
            source, target, state = "", "", "unreadable"
        except _BAD_HEADER:
            source, target, state = "", "", "damaged"
        found.append(Entry(path.stem, source, target, state, status.st_size, status.st_mtime))
    return found


def clear() -> int:
    """Returns the bytes freed. Only files of ours go, whatever else the folder holds."""
    files = [item for pattern in ("*.entry", _PARTIAL) for item in _files(cache_root() / "models", pattern)]
    files += _files(cache_root() / "tensorrt", "*/Tensorrt*")
    for path, _ in files:
        path.unlink(missing_ok=True)
    for folder, _ in _files(cache_root() / "archives", "[0-9a-f]" * 16 + "*"):
        files += [(path, status) for path, status in _files(folder, "**/*") if path.is_file()]
        shutil.rmtree(folder)
    return sum(status.st_size for _, status in files)


def _read(file: io.BufferedReader) -> memoryview:
    """Weights that are used where they lie must be out of reach of whatever happens to the file."""
    file.seek(0)
    data = aligned_buffer(os.fstat(file.fileno()).st_size)
    return data[: file.readinto(data)]


def _mapped(file: io.BufferedReader) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _evict(folder: Path, room: int) -> None:
    for path, status in _files(folder, _PARTIAL):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    for path, status in _files(folder, "*.entry"):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def _files(folder: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in folder.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
            found.append((path, path.stat()))
    return sorted(found, key=lambda item: -item[1].st_mtime_ns)
