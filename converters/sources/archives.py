"""Unpacks a model that is still in its .tar, .tar.gz or .zip, into a folder of ours."""

from __future__ import annotations

import contextlib
import functools
import lzma
import os
import shutil
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from converters.cache_folders import private_folder, trusted_folder
from converters.errors import ModelError

MAX_BYTES = 8 * 2**30  # Unpacked.
MAX_MEMBERS = 20_000  # Old models have a file for each parameter.
_FOLDER = "archives"
_IDLE_SECONDS = 30 * 24 * 3600
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, KeyError, RecursionError)

Member = tuple[str, int, Callable[[], IO[bytes] | None] | None]  # Its name, size, and if it is a file how to read it.


def unpacked(archive: Path, digest: str) -> Path:
    """The folder with the archive's files. It is kept in the cache, or if that fails until this process ends."""
    with contextlib.suppress(OSError):
        if (folder := trusted_folder(_FOLDER) / digest).is_dir():
            with contextlib.suppress(OSError):  # The cache may be read-only.
                os.utime(folder)
            return folder
    try:
        parent = private_folder(_FOLDER)
        scratch = tempfile.TemporaryDirectory(dir=parent)
    except OSError:
        parent = Path(_for_this_process(archive).name)
        scratch = tempfile.TemporaryDirectory(dir=parent)
    with scratch:
        _drop_idle(parent)
        _extract(archive, staged := Path(scratch.name, digest))
        with contextlib.suppress(OSError):  # Another process may have been quicker.
            staged.rename(parent / digest)
    return parent / digest


@functools.cache
def _for_this_process(archive: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="paddle-ort-")
    except OSError:
        raise ModelError(f"There is no writable folder to unpack {archive} in. Give the unpacked folder.") from None


def _drop_idle(parent: Path) -> None:
    for folder in parent.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _IDLE_SECONDS:
                shutil.rmtree(folder)


def _extract(archive: Path, folder: Path) -> None:
    """Writes only plain files, so no link can lead a later one out of the folder."""
    total = 0
    try:
        folder.mkdir(mode=0o700)
        for count, (name, size, open_member) in enumerate(_members(archive), 1):
            total += size
            if total > MAX_BYTES:
                raise ModelError(f"{archive} unpacks to more than {MAX_BYTES // 2**30} GiB. Give the unpacked folder.")
            if count > MAX_MEMBERS:
                raise ModelError(f"{archive} holds more than {MAX_MEMBERS:,} files. Give the unpacked folder.")
            if open_member and (content := open_member()):
                target = folder.joinpath(*_parts(name, archive))
                target.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file)
                target.chmod(archive.stat().st_mode & 0o644 | 0o600)  # No easier to read than the archive.
    except _DAMAGE as error:
        raise ModelError(
            f"{archive} is damaged or cut short, or is no .tar or .zip ({error}). Download it again."
        ) from None
    except (OSError, RuntimeError) as error:  # Such as a full disk, or a password.
        raise ModelError(f"Cannot unpack {archive}: {error}. Give the unpacked folder.") from None


def _parts(name: str, archive: Path) -> tuple[str, ...]:
    path = PureWindowsPath(name)  # It takes either slash, as archives made on Windows need.
    if path.anchor or ".." in path.parts:
        raise ModelError(f"{archive} names a file outside its own folder, {name!r}. Do not trust it.")
    return path.parts


def _members(archive: Path) -> Iterator[Member]:
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, None if info.is_dir() else functools.partial(zipped.open, info)
        return
    with tarfile.open(archive) as tar:
        sizes: dict[str, int] = {}
        for item in tar:
            # A hard link is a second name for an earlier file, and unpacks as a copy.
            is_file = item.isfile() or (item.islnk() and item.linkname in sizes)
            if is_file:
                sizes[item.name] = sizes[item.linkname] if item.islnk() else item.size
            yield (
                item.name,
                sizes[item.name] if is_file else item.size,
                functools.partial(tar.extractfile, item) if is_file else None,
            )
