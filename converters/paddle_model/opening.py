"""Opens a Paddle model in the worker: a private copy of its files, checked against each other."""

from __future__ import annotations

import contextlib
import json
import mmap
import operator
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from converters.errors import ModelError, ModelNotFoundError
from converters.paddle_model.legacy import translation
from converters.paddle_model.outputs import with_distinct_names
from converters.paddle_model.program import Json, Program, TensorType, Type, parse_program
from converters.paddle_model.weights import read_weights, tensor_type
from converters.runtime.memory_files import memory_files
from converters.sources.files import PaddleSource, reject_placeholder
from converters.worker.isolation import isolated


@dataclass
class PaddleModel:
    program_path: Path
    params_path: Path
    weights: dict[str, np.ndarray]
    saved: Json | translation.pb.ProgramDesc

    @property
    def is_legacy(self) -> bool:
        return not isinstance(self.saved, dict)

    def signature(self) -> dict[str, list[list[Any]]]:
        """[name, dtype, shape] for each input and output, as declared. Needs no translation."""
        if isinstance(self.saved, dict):
            program = parse_program(self.saved)
            sides = [
                [(op.attrs["name"], op.results[0].type) for op in ops] for ops in (program.inputs, program.outputs)
            ]
        else:
            sides = [_legacy_side(self.saved, "feed"), _legacy_side(self.saved, "fetch")]
        inputs, outputs = ([_described(*item) for item in side] for side in sides)
        return {"inputs": inputs, "outputs": outputs}

    def document(self) -> Json:
        """The program as current PIR. Raises, or reports a dead child, when Paddle cannot translate it."""
        if not isinstance(self.saved, dict):
            return isolated(translation.translate, self.saved)
        if self.saved["base_code"]["version"] < translation.program_version():
            # Paddle patches older programs as it loads them, but cannot load custom operators.
            with contextlib.suppress(RuntimeError, ValueError):
                return isolated(_upgraded, self.program_path)
        return json.loads(self.program_path.read_bytes())


@contextlib.contextmanager
def open_model(source: PaddleSource) -> Iterator[PaddleModel]:
    """Raises ModelError, naming the file, unless the program is sound and the weights are exactly its own."""
    data = source.read_program()
    reject_placeholder(source.name, data)
    saved: Json | translation.pb.ProgramDesc
    # A .pdmodel starts with the byte of a newline, so only the name or a key tells it from indented JSON.
    if source.name.lower().endswith(".json") or data[:1] == b"{" or b'"base_code"' in data[:512]:
        saved, program = _parse_json(data, source.name)
        expected = {name: kind for name, kind in program.parameters.items() if isinstance(kind, TensorType)}
        name, data = "model.json", json.dumps(with_distinct_names(saved)).encode()
    else:
        saved = translation.parse_description(data, source.name)
        expected, name = translation.saved_parameters(saved), "model.pdmodel"
    with memory_files({name: data, "model.pdiparams": b""}) as folder:
        params_path = folder / "model.pdiparams"
        _gather_params(source, expected, params_path)
        with params_path.open("rb") as file:
            view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if params_path.stat().st_size else b""
        yield PaddleModel(folder / name, params_path, read_weights(view, expected, source.params_name), saved)


def signature_job(channel: object, source: PaddleSource) -> dict[str, list[list[Any]]]:
    with open_model(source) as model:
        return model.signature()


def _described(name: str, kind: Type) -> list[Any]:
    if not isinstance(kind, TensorType):
        raise ModelError(f"{name} is not a dense tensor, and a predictor has no way to pass it.")
    return [name, kind.dtype.name, list(kind.shape)]


def _legacy_side(description: translation.pb.ProgramDesc, op_type: str) -> list[tuple[str, Type]]:
    block = description.blocks[0]
    tensors = {var.name: var.type.dense_tensor.tensor for var in block.vars if var.type.HasField("dense_tensor")}
    columns = {
        next(attr.i for attr in op.attrs if attr.name == "col"): (op.outputs if op_type == "feed" else op.inputs)[0]
        for op in block.ops
        if op.type == op_type
    }
    names = [columns[column].arguments[0] for column in sorted(columns)]
    return [(name, tensor_type(tensors[name]) if name in tensors else None) for name in names]


def _parse_json(data: bytes, file: str) -> tuple[Json, Program]:
    try:
        document = json.loads(data)
        operator.index(document["base_code"]["version"])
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
        elif params is not None and params.is_file():
            with params.open("rb") as file:
                shutil.copyfileobj(file, combined)
        elif expected and (params is None or not any((params / name).is_file() for name in expected)):
            absent = "its weights are missing" if params is None or params.is_dir() else f"{params} does not exist"
            raise ModelNotFoundError(
                f"{source.name} has {len(expected)} parameters, but {absent}. "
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
    return translation.serialize(program)
