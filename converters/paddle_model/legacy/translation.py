"""Reads a .pdmodel and has Paddle translate it to PIR."""

from __future__ import annotations

import functools
import json

import paddle
from google.protobuf.message import DecodeError
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

from converters.errors import ModelError
from converters.paddle_model.legacy.repairs import (
    align_broadcasts,
    keep_exact_constants,
    restore_decreased_axes,
    spell_out_whole_reductions,
    unwrap_appends_in_branches,
    update_ranks,
)
from converters.paddle_model.legacy.respelling import respell_operators
from converters.paddle_model.program import Json, TensorType
from converters.paddle_model.weights import tensor_type
from converters.runtime.memory_files import memory_files

_SCALAR_FIELDS = {pb.INT: "i", pb.LONG: "l", pb.FLOAT: "f", pb.FLOAT64: "float64", pb.BOOLEAN: "b", pb.STRING: "s"}


def parse_description(data: bytes, file: str) -> pb.ProgramDesc:
    try:
        description = pb.ProgramDesc.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        description = pb.ProgramDesc()
    if not description.blocks or not description.IsInitialized():
        raise ModelError(f"{file} is truncated or is not a Paddle program. Download or export it again.")
    if not any(op.type == "fetch" for op in description.blocks[0].ops):
        raise ModelError(f"{file} has no outputs, so it is not an inference model. Export it with paddle.jit.save.")
    return description


def saved_parameters(description: pb.ProgramDesc) -> dict[str, TensorType]:
    """Everything in the weights file, which may be more than the operators use."""
    return {
        var.name: tensor_type(var.type.dense_tensor.tensor)
        for var in description.blocks[0].vars
        if var.persistable and var.type.type == pb.VarType.DENSE_TENSOR and var.name not in ("feed", "fetch")
    }


def unknown_operators(description: pb.ProgramDesc) -> list[str]:
    """Operators that the installed Paddle has dropped, or that came from a plug-in."""
    used = {op.type for block in description.blocks for op in block.ops}
    return sorted(used - set(core.get_all_op_names()))


def translate(description: pb.ProgramDesc) -> Json:
    """May kill the process: call it through `isolated`."""
    _update_attributes(description)
    program = core.ProgramDesc(description.SerializeToString())
    unwrap_appends_in_branches(program)
    update_ranks(program)
    spell_out_whole_reductions(program)
    align_broadcasts(program)
    respell_operators(program)
    keep_exact_constants(program)
    document = serialize(paddle.pir.translate_to_pir(program))
    restore_decreased_axes(description, document)
    return document


def serialize(program: paddle.pir.Program) -> Json:
    with memory_files({"program.json": b""}) as folder:
        core.serialize_pir_program(program=program, file_path=str(folder / "program.json"))
        return json.loads((folder / "program.json").read_bytes())


@functools.cache
def program_version() -> int:
    """The format that the installed Paddle writes."""
    return serialize(paddle.pir.Program())["base_code"]["version"]


def _update_attributes(description: pb.ProgramDesc) -> None:
    """Paddle's executor fills in new attributes and accepts old integer types. Its translator does neither."""
    protos = paddle.base.framework.OpProtoHolder.instance().op_proto_map
    for op in (op for block in description.blocks for op in block.ops if op.type in protos):
        saved = {attr.name: attr for attr in op.attrs}
        defaults = core.get_op_attrs_default_value(op.type.encode())
        for formal in protos[op.type].attrs:
            attr, field = saved.get(formal.name), _SCALAR_FIELDS.get(formal.type)
            if field and attr is None and formal.name in defaults and not formal.extra:
                op.attrs.add(name=formal.name, type=formal.type, **{field: defaults[formal.name]})
            elif attr is not None and attr.type == pb.INT and formal.type == pb.FLOAT:
                attr.type, attr.f = pb.FLOAT, attr.i
