"""Finds a model among the files that users point at."""

from __future__ import annotations

import os
from pathlib import Path

from converters.errors import ModelError, ModelNotFoundError
from converters.sources.files import (
    OnnxSource,
    PaddleSource,
    PathLike,
    Source,
    file_digest,
    read_head,
    reject_placeholder,
)

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # In order of preference, as in Paddle.
_PARAMS_SUFFIXES = (".pdiparams", ".pdparams")
_LEGACY_PROGRAM = "__model__"
_LEGACY_PARAMS = ("__params__", "params", "__params", "__variables__")
_COMPANIONS = (".yml", ".yaml", ".info")  # What exporters save beside a model.
_OPTIMIZED = "_optimized"  # Paddle's own copy of a model, with operators fused for one machine.
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
_ARCHIVE_MARKS = ((0, b"\x1f\x8b"), (0, b"PK\x03\x04"), (0, b"\xfd7zXZ"), (0, b"BZh"), (257, b"ustar"))
_WEIGHTS_MARK = bytes(4)  # The first tensor's version. No program starts so.
_MAX_WRAPPERS = 8


def find_model(first: PathLike, second: PathLike | None = None) -> Source:
    """Resolves a folder, an archive, a file, a path prefix, (program, params) or (folder, prefix)."""
    if not os.fspath(first):
        raise ModelNotFoundError("The model path is empty. Give a model folder or file.")
    path = _local(first)
    if second is not None and os.fspath(second):
        return _from_pair(path, second)
    if path.is_dir():
        return _from_folder(path)
    if not path.exists():
        return _from_prefix(path)
    if _is_archive(path):
        return _from_archive(path)
    if path.suffix.lower() in _PARAMS_SUFFIXES + _COMPANIONS or path.name.lower() in _LEGACY_PARAMS:
        return _from_companion(path)
    return _from_file(path)


def from_buffers(program: bytes, params: bytes | None) -> Source:
    if params and program.startswith(_WEIGHTS_MARK) and not params.startswith(_WEIGHTS_MARK):
        program, params = params, program
    # An ONNX model opens with its IR version (field 1, a number); a Paddle one with a block or with JSON.
    return OnnxSource(program) if program[:1] == b"\x08" and not params else PaddleSource(program, params or None)


def _local(path: PathLike) -> Path:
    if os.fspath(path).startswith("hf:"):
        from converters.sources.hub import download

        return download(os.fspath(path))
    return Path(path).expanduser().absolute()


def _from_pair(path: Path, second: PathLike) -> Source:
    if path.is_dir():
        return _from_prefix(path / second)
    if not path.exists():
        raise ModelNotFoundError(f"{path} does not exist.")
    params = _local(second)  # A model without weights has no such file.
    if _head(path).startswith(_WEIGHTS_MARK) and params.is_file() and not _head(params).startswith(_WEIGHTS_MARK):
        return PaddleSource(params, path)
    return PaddleSource(path, params)


def _from_file(path: Path) -> Source:
    if path.suffix.lower() == ".onnx":
        return OnnxSource(path)
    names = [path.stem + suffix for suffix in _PARAMS_SUFFIXES]
    # With combine_params, the programs model.forward.json and model.other.json share model.pdiparams.
    names.append(Path(path.stem).stem + _PARAMS_SUFFIXES[0])
    if path.suffix.lower() not in _PROGRAM_SUFFIXES or path.stem.lower() == _LEGACY_PROGRAM:
        names += _LEGACY_PARAMS
    # Without a combined file, any weights are one file each beside the program.
    return PaddleSource(path, _beside(path, *names) or path.parent)


def _from_prefix(prefix: Path) -> Source:
    for suffix in (*_PROGRAM_SUFFIXES, ".onnx", "", *_ARCHIVES):
        if (path := _beside(prefix, prefix.name + suffix)) and (suffix != ".json" or _is_program(path)):
            return _from_archive(path) if suffix in _ARCHIVES else _from_file(path)
    raise ModelNotFoundError(f"There is no model at {prefix}: no such folder, nor {prefix.name}.json or .pdmodel.")


def _from_companion(path: Path) -> Source:
    """The model that a weights or settings file belongs to."""
    models = _models_in(path.parent)
    named = [model for model in models if path.name.lower().startswith(f"{model.stem.lower()}.")]
    if named:
        return _from_file(max(named, key=lambda model: len(model.name)))
    if not models and path.suffix.lower() in _COMPANIONS:
        raise ModelNotFoundError(f"{path} holds settings, and there is no model beside it. Give the model's folder.")
    source = _from_folder(path.parent)
    if path.suffix.lower() not in _COMPANIONS and not (isinstance(source, PaddleSource) and source.params == path):
        raise ModelNotFoundError(f"{path} holds weights, and no program beside it has its name. Give both files.")
    return source


def _from_archive(path: Path) -> Source:
    from converters.sources.archives import unpacked

    reject_placeholder(str(path), read_head(path))
    folder = unpacked(path, file_digest(path).hex()[:40])
    for _ in range(_MAX_WRAPPERS):
        if len(inner := _visible(folder)) == 1 and inner[0].is_dir():
            folder = inner[0]
    return _from_folder(folder, archive=path)


def _from_folder(folder: Path, archive: Path | None = None) -> Source:
    paths = _visible(folder)
    models = _models_in(folder) or [
        model for inner in paths if inner.is_dir() and os.access(inner, os.R_OK) for model in _models_in(inner)
    ]
    if not models and not archive:  # An archive inside an archive could go on for ever.
        models = [path for path in paths if path.name.lower().endswith(_ARCHIVES) and path.is_file()]
    if len(models) > 1:
        listing = "".join(f"\n  {model}" for model in models)
        raise ModelError(f"{archive or folder} holds {len(models)} models. Give the path of one:{listing}")
    if models:
        return _from_archive(models[0]) if _is_archive(models[0]) else _from_file(models[0])
    cure = "It needs a program: a .json or .pdmodel file, or __model__."
    if any(path.name.lower().endswith(_ARCHIVES) for path in paths):
        cure = "Unpack the archive in it first."
    elif any(path.suffix.lower() == ".pdparams" for path in paths):
        cure = "A .pdparams file alone is a training checkpoint; export the model with paddle.jit.save."
    raise ModelNotFoundError(f"There is no inference model in {archive or folder}. {cure}")


def _visible(folder: Path) -> list[Path]:
    """Leaves out hidden files, among them the `._` copies that macOS puts in archives."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def _beside(path: Path, *names: str) -> Path | None:
    """The first of these files in the path's folder. Its letters' case counts only if no name is there exactly."""
    if exact := next((file for name in names if (file := path.parent / name).is_file()), None):
        return exact
    if not path.parent.is_dir() or not os.access(path.parent, os.R_OK):
        return None
    files = _visible(path.parent)
    return next(
        (file for name in names for file in files if file.name.lower() == name.lower() and file.is_file()), None
    )


def _models_in(folder: Path) -> list[Path]:
    files = [path for path in _visible(folder) if path.is_file()]
    by_prefix: dict[str, Path] = {}
    for path in sorted(filter(_is_program, files), key=lambda path: path.name.lower()):  # So .json comes first.
        by_prefix.setdefault(path.stem, path)
    originals = [path for prefix, path in by_prefix.items() if prefix.lower() != _OPTIMIZED]
    return originals or list(by_prefix.values()) or [path for path in files if path.suffix.lower() == ".onnx"]


def _is_program(path: Path) -> bool:
    if path.name.lower() == _LEGACY_PROGRAM or path.suffix.lower() == ".pdmodel":
        return True
    if path.name.lower() == "model":
        return _beside(path, *_LEGACY_PARAMS) is not None
    if path.suffix.lower() != ".json":
        return False
    # A damaged program is still recognised, by the weights beside it, so that the error names it.
    has_own_weights = path.with_suffix(".pdiparams").exists() and not path.with_suffix(".pdmodel").exists()
    return has_own_weights or b'"base_code"' in _head(path)


def _is_archive(path: Path) -> bool:
    head = _head(path)
    return path.name.lower().endswith(_ARCHIVES) or any(head.startswith(mark, at) for at, mark in _ARCHIVE_MARKS)


def _head(path: Path) -> bytes:
    return read_head(path) if path.is_file() and os.access(path, os.R_OK) else b""
