"""Reads a .pdmodel and has Paddle translate it to PIR."""

from __future__ import annotations

import functools
import json
import re

import paddle
from google.protobuf.message import DecodeError
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

from converters.errors import ModelError
from converters.paddle_model.legacy.attributes import lacks_attributes, with_current_attributes
from converters.paddle_model.legacy.editing import last_to_first
from converters.paddle_model.legacy.ranks import even_out_branches, joins_scalars, restore_joined_scalars
from converters.paddle_model.legacy.repairs import (
    align_broadcasts,
    forget_zero_sizes,
    keep_exact_constants,
    lacking_outputs,
    restore_decreased_axes,
    restore_outputs,
    spell_out_whole_reductions,
    unwrap_appends_in_branches,
    update_ranks,
)
from converters.paddle_model.legacy.respelling import is_dropped, respell_for_running, respell_for_translation
from converters.paddle_model.legacy.respellings.registry import RESPELLINGS
from converters.paddle_model.program import Json
from converters.paddle_model.weights import Parameters, tensor_type
from converters.runtime.memory_files import memory_files

_PADDLE_2 = 2_000_000
_SAVED_TYPES = (pb.VarType.DENSE_TENSOR, pb.VarType.VOCAB)


def parse_description(data: bytes, file: str) -> pb.ProgramDesc:
    try:
        description = pb.ProgramDesc.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        description = pb.ProgramDesc()
    if not description.blocks or not description.IsInitialized():
        raise ModelError(f"{file} is truncated or is not a Paddle program. Download or export it again.")
    if not any(op.type == "fetch" for op in description.blocks[0].ops):
        raise ModelError(f"{file} has no outputs, so it is not an inference model. Export it with paddle.jit.save.")
    for op in (op for block in description.blocks for op in block.ops):
        for attr in (attr for attr in op.attrs if attr.name == "op_callstack"):
            del attr.strings[:]  # Paddle would bury the cause of an error under the exporter's Python stack.
    return description


def saved_parameters(description: pb.ProgramDesc) -> Parameters:
    """Everything in the weights file, which may be more than the operators use."""
    return {
        var.name: tensor_type(var.type.dense_tensor.tensor) if var.type.type == pb.VarType.DENSE_TENSOR else None
        for var in description.blocks[0].vars
        if var.persistable and var.type.type in _SAVED_TYPES and var.name not in ("feed", "fetch")
    }


def unknown_operators(description: pb.ProgramDesc) -> list[str]:
    """Operators from a plug-in, or that the installed Paddle has dropped and that have no respelling."""
    used = {op.type for block in description.blocks for op in block.ops}
    return sorted(used - set(core.get_all_op_names()) - set(RESPELLINGS))


def runnable(description: pb.ProgramDesc) -> bytes:
    """The program as it is or, if the installed Paddle cannot run that, its equivalent in today's operators.

    May kill the process: call it through `isolated`.
    """
    program = _updated(description)
    update_ranks(program)
    reasons = (
        any(lacks_attributes(op) for block in description.blocks for op in block.ops),
        *(test(op) for _, _, op in last_to_first(program) for test in (is_dropped, joins_scalars, lacking_outputs)),
    )
    if not any(reasons):
        return description.SerializeToString()
    restore_outputs(program)
    restore_joined_scalars(program)
    respell_for_running(program)
    return program.serialize_to_string()


def translate(description: pb.ProgramDesc) -> Json:
    """May kill the process: call it through `isolated`."""
    program = _updated(description)
    unwrap_appends_in_branches(program)
    respell_for_translation(program)
    restore_outputs(program)
    even_out_branches(program)
    update_ranks(program)
    restore_joined_scalars(program)
    spell_out_whole_reductions(program)
    align_broadcasts(program)
    keep_exact_constants(program)
    document = serialize(_translated(program))
    restore_decreased_axes(description, document)
    return document


def _translated(program: core.ProgramDesc) -> paddle.pir.Program:
    try:
        return paddle.pir.translate_to_pir(program)
    except SystemError as error:
        if not (found := re.search(r"Op (\w+) should have corresponding OpInfo", str(error))):
            raise
        use = "this use of " if found[1] in RESPELLINGS else ""
        cause = ", such as on a LoD that is fed with an input" if use else ""
        raise RuntimeError(f"{use}the operator {found[1]} has no conversion{cause}") from None


def serialize(program: paddle.pir.Program) -> Json:
    with memory_files({"program.json": b""}) as folder:
        core.serialize_pir_program(program=program, file_path=str(folder / "program.json"))
        return json.loads((folder / "program.json").read_bytes())


@functools.cache
def program_version() -> int:
    """The format that the installed Paddle writes."""
    return serialize(paddle.pir.Program())["base_code"]["version"]


def _updated(description: pb.ProgramDesc) -> core.ProgramDesc:
    program = core.ProgramDesc(with_current_attributes(description).SerializeToString())
    if description.version.version < _PADDLE_2:
        forget_zero_sizes(program)
    return program
