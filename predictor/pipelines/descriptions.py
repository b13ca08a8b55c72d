"""PaddleX's YAML files: a model's inference.yml, and a pipeline file that names several models."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from converters.errors import ModelError
from converters.sources.files import OnnxSource, PathLike
from converters.sources.finding import find_model

MODEL_DESCRIPTION = "inference.yml"
_SUFFIXES = (".yaml", ".yml")
_MODEL_SUFFIXES = (".pdiparams", ".pdmodel", ".onnx")
_MAX_BYTES = 8 * 2**20
_MAX_SECTIONS = 100_000  # YAML's aliases let a small file hold any number.
_NAMES_A_PIPELINE = re.compile(rb"""(?:^|[{,]\s*|\xef\xbb\xbf)["']?pipeline_name["']?\s*:""", re.MULTILINE)
_NUMBER_OR_FRACTION = re.compile(r"[\d.eE+\- ]+(?:/[\d.eE+\- ]+)?")


def pipeline_file(path: PathLike) -> Path | None:
    """The pipeline file that `path` is, or that is the only one in a folder without a model of its own."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path if _names_a_pipeline(path) else None
    files = list(path.iterdir())
    if any(file.suffix.lower() in _MODEL_SUFFIXES for file in files):
        return None
    found = list(filter(_names_a_pipeline, files))
    return found[0] if len(found) == 1 else None


def read_model(model: PathLike) -> tuple[Path, str]:
    """The folder that holds the model's inference.yml, and PaddleX's name for the model."""
    source = find_model(model)
    program = source.model if isinstance(source, OnnxSource) else source.program
    assert isinstance(program, Path)
    file = program.with_name(MODEL_DESCRIPTION)
    if not file.is_file():
        raise ModelError(
            f"{model} has no {MODEL_DESCRIPTION}, which says how to prepare an image for it. "
            "Use a model that PaddleX exported, or give arrays as .npy or .npz files."
        )
    description = read(file)
    for section in sections(description, file):
        scale = section.get("scale")  # PaddleX passes it to eval().
        if isinstance(scale, str) and not _NUMBER_OR_FRACTION.fullmatch(scale):
            raise ModelError(f"In {file}, scale must be a number or a fraction such as 1./255., not {scale[:80]!r}.")
    header = description.get("Global")
    name = header.get("model_name") if isinstance(header, dict) else None
    if not isinstance(name, str):
        raise ModelError(f"{file} has no Global.model_name, by which PaddleX picks the processing. Add the name.")
    return file.parent, name


def sections(description: dict[str, Any], file: Path) -> Iterator[dict[str, Any]]:
    """Every mapping in it, at any depth."""
    waiting: list[Any] = [description]
    for _ in range(_MAX_SECTIONS):
        if not waiting:
            return
        item = waiting.pop()
        if isinstance(item, dict):
            yield item
        waiting += [part for part in (item.values() if isinstance(item, dict) else item) if type(part) in (dict, list)]
    raise ModelError(f"{file} has more than {_MAX_SECTIONS} sections, or one that holds itself.")


def _names_a_pipeline(path: Path) -> bool:
    """Models come with YAML files of other kinds."""
    if path.suffix.lower() not in _SUFFIXES or path.name.startswith("."):
        return False
    return path.is_file() and os.access(path, os.R_OK) and bool(_NAMES_A_PIPELINE.search(_head(path)))


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_MAX_BYTES + 1)


def read(file: Path) -> dict[str, Any]:
    import yaml

    if len(data := _head(file)) > _MAX_BYTES:
        raise ModelError(f"{file} is larger than {_MAX_BYTES // 2**20} MB, which no PaddleX description is.")
    try:
        description = yaml.safe_load(data)
    except (yaml.YAMLError, RecursionError) as error:
        raise ModelError(f"{file} is not plain YAML: {error}") from None
    if not isinstance(description, dict):
        raise ModelError(f"{file} is empty, or holds no YAML mapping.")
    return description
