"""Opens a Paddle model in the worker: a private copy of its files, checked against each other."""

from __future__ import annotations

import contextlib
import json
import mmap
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle.base import core

from converters import legacy
from converters.errors import ModelError
from converters.files import PaddleSource, reject_placeholder
from converters.isolation import isolated, memory_files
from converters.program import Json, Program, TensorType, parse_program
from converters.stock import PROGRAM_VERSION
from converters.weights import read_weights


@dataclass
class PaddleModel:
    program_path: Path
    params_path: Path
    weights: dict[str, np.ndarray]
    saved: Json | legacy.pb.ProgramDesc

    @property
    def is_legacy(self) -> bool:
        return not isinstance(self.saved, dict)

    def document(self) -> Json:
        """The program as current PIR. Raises, or reports a dead child, when Paddle cannot translate it."""
        if not isinstance(self.saved, dict):
            return isolated(legacy.translate, self.saved)
        if self.saved["base_code"]["version"] < PROGRAM_VERSION:
            # Paddle patches older programs as it loads them, but cannot load custom operators.
            with contextlib.suppress(RuntimeError, ValueError):
                return isolated(_upgraded, self.program_path)
        return json.loads(self.program_path.read_bytes())


@contextlib.contextmanager
def open_model(source: PaddleSource) -> Iterator[PaddleModel]:
    """Raises ModelError, naming the file, unless the program is sound and the weights are exactly its own."""
    data = source.read_program()
    reject_placeholder(source.program_name, data)
    saved: Json | legacy.pb.ProgramDesc
    # A .pdmodel starts with the byte of a newline, so only the name or a key tells it from indented JSON.
    if source.program_name.lower().endswith(".json") or data[:1] == b"{" or b'"base_code"' in data[:512]:
        saved, program = _parse_json(data, source.program_name)
        expected = {name: kind for name, kind in program.parameters.items() if isinstance(kind, TensorType)}
        name, data = "model.json", json.dumps(saved).encode()
    else:
        saved = legacy.parse_description(data, source.program_name)
        expected, name = legacy.saved_parameters(saved), "model.pdmodel"
    with memory_files({name: data, "model.pdiparams": b""}) as folder:
        params_path = folder / "model.pdiparams"
        _gather_params(source, expected, params_path)
        with params_path.open("rb") as file:
            view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if params_path.stat().st_size else b""
        yield PaddleModel(folder / name, params_path, read_weights(view, expected, source.params_name), saved)


def _parse_json(data: bytes, file: str) -> tuple[Json, Program]:
    try:
        document = json.loads(data)
        int(document["base_code"]["version"])
        program = parse_program(document)
        names = [op.attrs["name"] for op in (*program.inputs, *program.outputs)]
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ModelError(f"{file} is truncated or is not a Paddle program ({problem}). Export it again.") from None
    if not program.outputs or not all(isinstance(name, str) for name in names):
        raise ModelError(f"{file} has no outputs, so it is not an inference model. Export it with paddle.jit.save.")
    return document, program


def _gather_params(source: PaddleSource, expected: dict[str, TensorType], target: Path) -> None:
    """Writes the weights as one combined file."""
    params = source.params
    with target.open("wb") as combined:
        if isinstance(params, bytes):
            combined.write(params)
        elif params is not None and not params.is_dir():
            with params.open("rb") as file:
                shutil.copyfileobj(file, combined)
        elif expected and (params is None or not any((params / name).is_file() for name in expected)):
            raise ModelError(
                f"{source.program_name} has {len(expected)} parameters, but its weights are missing. "
                "Put the .pdiparams file of the same name beside it, or give both."
            )
        elif params is not None:
            for name in sorted(expected):
                combined.write(_parameter_file(params, name, expected[name]))


def _parameter_file(folder: Path, name: str, expected: TensorType) -> bytes:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"The program names a parameter outside {folder}: {name}. Export it again.")
    if not (folder / name).is_file():
        raise ModelError(f"{folder / name} is missing; the program has one file for each parameter. Copy them all.")
    data = (folder / name).read_bytes()
    read_weights(data, {name: expected}, str(folder / name))
    return data


def _upgraded(path: Path) -> Json:
    program = paddle.pir.Program()
    core.deserialize_pir_program(str(path), program)
    return legacy.serialize(program)
