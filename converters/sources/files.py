"""Finds a model among the files that users point at."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path

from converters.errors import ModelError, ModelNotFoundError

PathLike = str | os.PathLike[str]
_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # In order of preference, as in Paddle.
_PARAMS_SUFFIXES = (".pdiparams", ".pdparams")
_LEGACY_PROGRAM = "__model__"
_LEGACY_PARAMS = ("__params__", "params", "__params", "__variables__")
_ARCHIVES = (".tar", ".tgz", ".gz", ".xz", ".bz2", ".zip")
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


def find_model(first: PathLike, second: PathLike | None = None) -> Source:
    """Resolves a folder, a file, a path prefix, (program, params) or (folder, prefix)."""
    if not os.fspath(first):
        raise ModelNotFoundError("The model path is empty. Give a model folder or file.")
    path = _local(first)
    if second is not None and os.fspath(second):
        if path.is_dir():
            return _from_prefix(path / second)
        if not path.exists():
            raise ModelNotFoundError(f"{path} does not exist.")
        return PaddleSource(path, _local(second))  # A model without weights has no such file.
    if path.is_dir():
        return _from_folder(path)
    if not path.exists():
        return _from_prefix(path)
    if path.suffix.lower() in _PARAMS_SUFFIXES:
        return _from_prefix(path.with_suffix(""))
    if path.suffix.lower() in _ARCHIVES:
        raise ModelError(f"{path} is an archive. Unpack it and give the folder.")
    return _from_file(path)


def from_buffers(program: bytes, params: bytes | None) -> Source:
    # An ONNX model opens with its IR version (field 1, a number); a Paddle one with a block or with JSON.
    return OnnxSource(program) if program[:1] == b"\x08" and not params else PaddleSource(program, params or None)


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


def _local(path: PathLike) -> Path:
    if os.fspath(path).startswith("hf:"):
        from converters.sources.hub import download

        return download(os.fspath(path))
    return Path(path).expanduser().absolute()


def _from_file(path: Path) -> Source:
    if path.suffix.lower() == ".onnx":
        return OnnxSource(path)
    candidates = [path.with_suffix(suffix) for suffix in _PARAMS_SUFFIXES]
    if path.suffix.lower() not in _PROGRAM_SUFFIXES or path.stem == _LEGACY_PROGRAM:
        candidates += [path.with_name(name) for name in _LEGACY_PARAMS]
    # Without a combined file, any weights are one file each beside the program.
    return PaddleSource(path, next((params for params in candidates if params.is_file()), path.parent))


def _from_prefix(prefix: Path) -> Source:
    for suffix in (*_PROGRAM_SUFFIXES, ".onnx", ""):
        path = prefix.with_name(prefix.name + suffix)
        if path.is_file() and (suffix != ".json" or _is_program(path)):
            return _from_file(path)
    raise ModelNotFoundError(f"There is no model at {prefix}: no such folder, nor {prefix.name}.json or .pdmodel.")


def _from_folder(folder: Path) -> Source:
    models = _models_in(folder) or [
        model
        for inner in _visible(folder)
        if inner.is_dir() and os.access(inner, os.R_OK)
        for model in _models_in(inner)
    ]
    if len(models) > 1:
        listing = "".join(f"\n  {model}" for model in models)
        raise ModelError(f"{folder} holds {len(models)} models. Give the path of one:{listing}")
    if models:
        return _from_file(models[0])
    names = [path.name for path in _visible(folder)]
    cure = "It needs a program: a .json or .pdmodel file, or __model__."
    if any(name.endswith(_ARCHIVES) for name in names):
        cure = "Unpack the archive in it first."
    elif any(name.endswith(".pdparams") for name in names):
        cure = "A .pdparams file alone is a training checkpoint; export the model with paddle.jit.save."
    raise ModelNotFoundError(f"There is no inference model in {folder}. {cure}")


def _visible(folder: Path) -> list[Path]:
    """Leaves out hidden files, among them the `._` copies that macOS puts in archives."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def _models_in(folder: Path) -> list[Path]:
    files = [path for path in _visible(folder) if path.is_file()]
    by_prefix: dict[str, Path] = {}
    for path in files:  # Sorted, so that .json comes before the .pdmodel of the same name.
        if _is_program(path):
            by_prefix.setdefault(path.stem, path)
    return list(by_prefix.values()) or [path for path in files if path.suffix.lower() == ".onnx"]


def _is_program(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() == ".pdmodel" or path.name == _LEGACY_PROGRAM
    # A damaged program is still recognised, by the weights beside it, so that the error names it.
    has_own_weights = path.with_suffix(".pdiparams").exists() and not path.with_suffix(".pdmodel").exists()
    return has_own_weights or (os.access(path, os.R_OK) and b'"base_code"' in read_head(path))
