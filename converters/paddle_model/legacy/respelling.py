"""Replaces a legacy program's old operators by their respellings: for Paddle to run, or for it to translate."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from paddle.base import core

from converters.lod import LOD_SUFFIX
from converters.paddle_model.legacy.editing import infer_again, is_tensor, new_variable, operators, variable
from converters.paddle_model.legacy.respellings.registry import RESPELLINGS, Respelling
from converters.paddle_model.legacy.respellings.rows import offsets
from converters.paddle_model.legacy.row_tracking import RowTracker
from converters.paddle_model.legacy.writing import LeaveAsSaved, Tensor, Writer, schemas


def is_dropped(op: core.OpDesc) -> bool:
    """Whether an operator has a respelling, and the installed Paddle cannot run it as it was meant."""
    if op.type() == "matrix_nms":  # Paddle no longer gives its LoD, which is all that tells old models' images apart.
        return not op.outputs().get("RoisNum")
    if op.type() == "unpool":  # Paddle no longer works out its size.
        return op.attr("output_size") == [0, 0]
    return op.type() in RESPELLINGS and op.type() not in _with_kernels()


@functools.cache
def _with_kernels() -> set[str]:
    return set(core._get_all_register_op_kernels()) & set(schemas())  # type: ignore[attr-defined]


def respell_for_running(program: core.ProgramDesc) -> None:
    """Replaces only what Paddle has dropped. LoD stays LoD."""
    _ForRunning(program).visit(program.block(0))


def respell_for_translation(program: core.ProgramDesc) -> None:
    """Replaces every old operator. LoD becomes counts of rows, and an output's LoD a further output, NAME@lod."""
    walk = _ForTranslation(program)
    walk.visit(program.block(0))
    walk.fetch_lods()


class _Walk:
    def __init__(self, program: core.ProgramDesc) -> None:
        self.program = program
        self._loosened: set[str] = set()  # Variables that turned out to have another dtype, or a size that varies.

    def serves(self, op: core.OpDesc) -> bool:
        raise NotImplementedError

    def read(self, w: Writer, name: str) -> Tensor:
        raise NotImplementedError

    def write(self, w: Writer, value: Tensor, name: str) -> None:
        raise NotImplementedError

    def passed(self, w: Writer, op: core.OpDesc) -> None:
        """Called with each operator that stays, or did not set its results' LoD. `w` writes after it."""

    def visit(self, block: core.BlockDesc) -> None:
        w = Writer(block, 0)
        while w.index < block.op_size():
            op = block.op(w.index)
            if op.has_attr("sub_block"):
                self.visit(self.program.block(op._block_attr_id("sub_block")))
            position = w.index
            w.index += 1
            results = self._respelled(w, op) if self.serves(op) else None
            if results is None:
                self._loosen_results(block, op)
            for slot, values in (results or {}).items():
                for value, name in zip([values] if isinstance(values, Tensor) else values, op.outputs().get(slot, [])):
                    self._redeclare(block, value, name)
                    self.write(w, value, name)
            self.passed(w, op)
            if results is not None:
                block._remove_op(position, position + 1)
                w.index -= 1

    def _respelled(self, w: Writer, op: core.OpDesc) -> dict[str, Any] | None:
        function, start = RESPELLINGS[op.type()], w.index
        try:
            results = function(w, **self._arguments(w, function, op))
        except LeaveAsSaved:
            if w.index > start:
                w.block._remove_op(start, w.index)
            w.index = start
            return None
        return results if isinstance(results, dict) else {"Out": results}

    def _arguments(self, w: Writer, function: Respelling, op: core.OpDesc) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters
        saved = {name: op.attr(name) for name in op.attr_names()}
        for slot, names in op.inputs().items():
            is_list = slot in parameters and parameters[slot].annotation.startswith("list")
            if tensors := [self.read(w, name) for name in names]:
                saved[slot] = tensors if is_list or len(tensors) > 1 else tensors[0]
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        wanted = {name: value for name, value in saved.items() if takes_all or name in parameters}
        return wanted | {"op": op} if "op" in parameters else wanted

    def _redeclare(self, block: core.BlockDesc, value: Tensor, name: str) -> None:
        """Old exporters declared the most rows that there can be, or another dtype than the kernel gives."""
        var = variable(block, name)
        if not var.persistable():
            if (var.shape(), var.dtype()) != (value.shape, variable(block, value.name).dtype()):
                self._loosened.add(name)
            Tensor(value.writer, name).declared(value.shape, value.dtype)

    def _loosen_results(self, block: core.BlockDesc, op: core.OpDesc) -> None:
        """What the exporter derived from a size that varies is no more certain."""
        if self._loosened.isdisjoint(op.input_arg_names()) or op.type() == "fetch" or op.has_attr("sub_block"):
            return
        results = {name: variable(block, name) for name in op.output_arg_names() if is_tensor(block, name)}
        before = {name: var.shape() for name, var in results.items()}
        dtypes = {name: var.dtype() for name, var in results.items()}
        infer_again(op)
        for name, var in results.items():
            inferred = var.shape() if len(var.shape()) == len(before[name]) and not var.persistable() else before[name]
            var.set_shape([old if old == new else -1 for old, new in zip(before[name], inferred)])
            if (var.shape(), var.dtype()) != (before[name], dtypes[name]):
                self._loosened.add(name)


class _ForRunning(_Walk):
    def serves(self, op: core.OpDesc) -> bool:
        return is_dropped(op)

    def read(self, w: Writer, name: str) -> Tensor:
        return _WithLoD(w, name)

    def write(self, w: Writer, value: Tensor, name: str) -> None:
        w.assign(value.apply("lod_reset", Y=offsets(value.counts)) if value.counts else value, name)


class _WithLoD(Tensor):
    def rows(self) -> Tensor:
        """Paddle has no operator that reads a LoD, but it can add up a 1 for each row."""
        ones = self.writer.full([self.size(0), 1], 1, "float32").apply("lod_reset", Y=self)
        var = variable(self.writer.block, ones.name)
        var.set_legacy_lod_level(1)
        return ones.apply("sequence_pool", pooltype="SUM", is_test=True).reshape(-1).astype("int32")


class _ForTranslation(_Walk):
    def __init__(self, program: core.ProgramDesc) -> None:
        super().__init__(program)
        self._tracker = RowTracker(program)

    def serves(self, op: core.OpDesc) -> bool:
        return op.type() in RESPELLINGS

    def read(self, w: Writer, name: str) -> Tensor:
        return self._tracker.read(w, name)

    def write(self, w: Writer, value: Tensor, name: str) -> None:
        w.assign(value, name)
        self._tracker.write(w, name, value.counts)

    def passed(self, w: Writer, op: core.OpDesc) -> None:
        self._tracker.pass_through(w, op)

    def fetch_lods(self) -> None:
        block = self.program.block(0)
        fetches = sorted((op for op in operators(block) if op.type() == "fetch"), key=lambda op: op.attr("col"))
        w, column = Writer(block, block.op_size()), len(fetches)
        for name in dict.fromkeys(op.input("X")[0] for op in fetches):
            if rows := self.read(w, name).counts:
                w.assign(offsets(rows), new_variable(block, core.VarDesc.VarType.INT32, [-1], name + LOD_SUFFIX))
                fetch = w.insert("fetch")
                fetch.copy_from(fetches[0])
                fetch.set_input("X", [name + LOD_SUFFIX])
                fetch._set_int32_attr("col", column)
                column += 1
