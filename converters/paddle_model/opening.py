"""Opens a Paddle model in the worker: a private copy of its files, checked against each other."""

from __future__ import annotations

import contextlib
import glob
import json
import mmap
import operator
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import paddle
from paddle.base import core

from converters import runtime
from converters.errors import ModelError, ModelNotFoundError
from converters.paddle_model.float32_form import float32_form
from converters.paddle_model.legacy import translation
from converters.paddle_model.outputs import with_distinct_names
from converters.paddle_model.program import Json, Program, TensorType, Type, parse_program
from converters.paddle_model.weights import Parameters, read_share, read_weights, tensor_type, write_weights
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
        """The program as current PIR. Raises RuntimeError when Paddle cannot translate it."""
        if not isinstance(self.saved, dict):
            try:
                return isolated(translation.translate, self.saved)
            except Exception as error:  # Paddle's own are of many types, SystemError among them.
                raise RuntimeError(runtime.summary(error)) from error
        if self.saved["base_code"]["version"] < translation.program_version():
            # Paddle patches older programs as it loads them, but cannot load custom operators.
            with contextlib.suppress(Exception):
                return isolated(_upgraded, self.program_path)
        return json.loads(self.program_path.read_bytes())


@contextlib.contextmanager
def open_model(source: PaddleSource) -> Iterator[PaddleModel]:
    """Raises ModelError, naming the file, unless the program is sound and the weights are its own.

    The private copy is in a form that the installed Paddle runs, even if the user's files are not.
    """
    data = source.read_program()
    saved, expected = _parse(data, source.name)
    with memory_files({"gathered.pdiparams": b""}) as folder:
        params_path = folder / "gathered.pdiparams"
        _gather_params(source, expected, params_path)
        with params_path.open("rb") as file:
            view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if params_path.stat().st_size else b""
        weights, is_shared = _read_own_weights(source, view, expected)
        saved, widened = float32_form(saved, weights, source.params_name)
        if isinstance(saved, dict):
            name, data = "model.json", json.dumps(with_distinct_names(saved)).encode()
        else:
            name, data = "model.pdmodel", _runnable(saved)
        with memory_files({name: data, "model.pdiparams": b""}) as own:
            if widened or is_shared:
                write_weights(params_path := own / "model.pdiparams", weights | widened)
            yield PaddleModel(own / name, params_path, weights | widened, saved)


def _parse(data: bytes, file: str) -> tuple[Json | translation.pb.ProgramDesc, Parameters]:
    reject_placeholder(file, data)
    # A .pdmodel starts with the byte of a newline, so only the name or a key tells it from indented JSON.
    if file.lower().endswith(".json") or data[:1] == b"{" or b'"base_code"' in data[:512]:
        document, program = _parse_json(data, file)
        return document, {name: kind for name, kind in program.parameters.items() if isinstance(kind, TensorType)}
    description = translation.parse_description(data, file)
    return description, translation.saved_parameters(description)


def _runnable(description: translation.pb.ProgramDesc) -> bytes:
    with contextlib.suppress(Exception):  # Translation then fails too, and reports why.
        return isolated(translation.runnable, description)
    return description.SerializeToString()


def _read_own_weights(source: PaddleSource, view: Any, own: Parameters) -> tuple[dict[str, np.ndarray], bool]:
    """Also says whether the file holds more. With `combine_params`, one file serves all of a layer's methods."""
    try:
        return read_weights(view, own, source.params_name), False
    except ModelError:
        if not isinstance(source.params, Path) or not source.params.is_file():
            raise
        prefix = glob.escape(source.params.stem)
        beside = sorted(source.params.parent.glob(f"{prefix}.*"))
        programs = [path for path in beside if path.suffix in (".json", ".pdmodel")]
        # The export leaves a program for each method, named after it, and a .meta file.
        if not any(path.suffix == ".meta" for path in beside) and all(p.stem == source.params.stem for p in programs):
            raise
    everyones = dict(own)
    for path in programs:
        with contextlib.suppress(ModelError):  # Some other file of that name.
            everyones = {**_parse(path.read_bytes(), str(path))[1], **everyones}
    return read_share(view, own, everyones, source.params_name), True


def signature_job(channel: object, source: PaddleSource) -> dict[str, list[list[Any]]]:
    with open_model(source) as model:
        return model.signature()


def _described(name: str, kind: Type | Literal["string"]) -> list[Any]:
    if kind == "string":
        return [name, kind, [None]]
    if not isinstance(kind, TensorType):
        raise ModelError(f"{name} is not a dense tensor, and a predictor has no way to pass it.")
    return [name, kind.dtype.name, list(kind.shape)]


def _legacy_side(description: translation.pb.ProgramDesc, op_type: str) -> list[tuple[str, Any]]:
    block = description.blocks[0]
    types = {var.name: var.type for var in block.vars}
    columns = {
        next(attr.i for attr in op.attrs if attr.name == "col"): (op.outputs if op_type == "feed" else op.inputs)[0]
        for op in block.ops
        if op.type == op_type
    }
    names = [columns[column].arguments[0] for column in sorted(columns)]
    return [(name, _legacy_type(types[name]) if name in types else None) for name in names]


def _legacy_type(kind: translation.pb.VarType) -> Type | Literal["string"]:
    if kind.type == kind.STRINGS:
        return "string"
    return tensor_type(kind.dense_tensor.tensor) if kind.HasField("dense_tensor") else None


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


def _gather_params(source: PaddleSource, expected: Parameters, target: Path) -> None:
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


def _parameter_file(folder: Path, name: str, expected: TensorType | None) -> bytes:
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
