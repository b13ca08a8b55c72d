"""A model's files or bytes, and what identifies them."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path

from converters.errors import ModelError

PathLike = str | os.PathLike[str]
_HEAD_BYTES = 512
_EXTERNAL_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")  # In protobuf: the key, and its value's length.


@dataclass(frozen=True)
class PaddleSource:
    """A Paddle program and its weights: a combined file, a folder with one file per parameter, or none."""

    program: Path | bytes
    params: Path | bytes | None = None

    @property
    def in_memory(self) -> bool:
        return isinstance(self.program, bytes)

    @property
    def name(self) -> str:
        return "the program buffer" if isinstance(self.program, bytes) else str(self.program)

    @property
    def params_name(self) -> str:
        return "the weights buffer" if isinstance(self.params, bytes) else str(self.params)

    @property
    def paths(self) -> list[Path]:
        return [part for part in (self.program, self.params) if isinstance(part, Path)]

    def read_program(self) -> bytes:
        return self.program if isinstance(self.program, bytes) else self.program.read_bytes()

    def digest(self) -> str:
        """Identifies the content, wherever it lies."""
        program = self.read_program()
        digest = hashlib.sha256(hashlib.sha256(program).digest())
        if isinstance(self.params, bytes):
            digest.update(hashlib.sha256(self.params).digest())
        elif self.params is not None and self.params.is_dir():
            # Only the worker can parse the program, but every parameter's name stands in it as plain text.
            for path in sorted(self.params.rglob("*")):
                name = os.fsencode(path.relative_to(self.params).as_posix())
                if name in program and path.is_file():
                    digest.update(name + file_digest(path))
        elif self.params is not None and self.params.exists():
            digest.update(file_digest(self.params))
        return digest.hexdigest()

    content_digest = digest


@dataclass(frozen=True)
class OnnxSource:
    model: Path | bytes

    @property
    def in_memory(self) -> bool:
        return isinstance(self.model, bytes)

    @property
    def name(self) -> str:
        return "the ONNX buffer" if isinstance(self.model, bytes) else str(self.model)

    @property
    def paths(self) -> list[Path]:
        return [self.model] if isinstance(self.model, Path) else []

    def digest(self) -> str:
        return (hashlib.sha256(self.model).digest() if isinstance(self.model, bytes) else file_digest(self.model)).hex()

    def content_digest(self) -> str:
        """Covers the weights in other files too. Stored plans hold `digest`, which does not."""
        return hashlib.sha256(b"".join([self.digest().encode(), *map(file_digest, self.weight_files())])).hexdigest()

    def weight_files(self) -> list[Path]:
        """The files in the model's folder that it names as external data, found without parsing it."""
        if isinstance(self.model, bytes):
            return []
        with self.model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            names = {data[found.end() : found.end() + found[1][0]] for found in _EXTERNAL_LOCATION.finditer(data)}
        folder = self.model.parent
        paths = (folder / os.fsdecode(name) for name in sorted(names) if b"\0" not in name)
        return [path for path in paths if ".." not in path.parts and path.is_relative_to(folder) and path.is_file()]


Source = PaddleSource | OnnxSource


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def reject_placeholder(name: str, head: bytes) -> None:
    """Explains the usual results of a failed download."""
    text = head[:_HEAD_BYTES].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        raise ModelError(f"{name} is empty. Download or export it again.")
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise ModelError(f"{name} is a saved web page, not a model file. Download the raw file.")


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
