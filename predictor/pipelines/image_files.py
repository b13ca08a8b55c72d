"""Finds the images among the paths that a user gives."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from predictor.errors import InputError

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"}
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".pdf"}  # Taken too, so that each gets its error.
_JPEG_OR_PNG = (b"\xff\xd8\xff", b"\x89PNG")


def is_image(argument: str) -> bool:
    path = Path(argument).expanduser()
    if _has_image_suffix(path):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_JPEG_OR_PNG)


def find_images(arguments: Sequence[str], leave_out: Path | None = None) -> list[Path]:
    """Each file once, and the images in each folder."""
    found: list[Path] = []
    for path in (Path(argument).expanduser() for argument in arguments):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
        images = list(images_under(path, leave_out)) if path.is_dir() else [path]
        if not images:
            raise InputError(f"There are no images in {path}. Looked for {', '.join(sorted(_SUFFIXES))}.")
        found += images
    return list(dict.fromkeys(found))


def images_under(folder: Path, leave_out: Path | None = None) -> Iterator[Path]:
    """At any depth, in the order of their names, but not hidden ones nor those in the subfolder `leave_out`."""
    unwanted = leave_out and leave_out.resolve()
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() != unwanted)
        paths = (Path(parent, name) for name in sorted(files) if name[0] != ".")
        yield from (path for path in paths if _has_image_suffix(path) and path.is_file())


def _has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES | _UNREADABLE_SUFFIXES
