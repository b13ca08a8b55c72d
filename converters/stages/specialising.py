"""The second stage: turns a portable graph into the one for a target, and checks it. It needs no Paddle."""

from __future__ import annotations

import collections
import copy
import gc
import json
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from converters import runtime
from converters.converted import OVERLAP_KEY, ConvertedModel
from converters.graph import graphs, onnx_files
from converters.graph.builder import Builder
from converters.graph.cuda_overlap import runs_may_overlap
from converters.graph.nodes import OPSET, placeholder
from converters.graph.packing import pack
from converters.kernels.compiler import compile_regions
from converters.options import FLOAT32, SWITCHABLE, ConversionOptions, Precisions, Target
from converters.precision import half
from converters.rewrites import rewrite
from converters.rewrites.cuda_repairs import repair_for_cuda
from converters.runtime.instruction_sets import CUDA_HOST, INSTRUCTION_SETS, InstructionSet
from converters.sources.files import OnnxSource
from converters.verification.against_portable import Edit, PortableCheck, PortableReference
from converters.verification.ort_runner import OrtRunner
from converters.worker.channel import Channel


def warm_up() -> None:
    Builder().Abs(placeholder(np.int64, [1]))


def specialise_job(
    channel: Channel, portable: ConvertedModel | OnnxSource, options: ConversionOptions, target: Target
) -> ConvertedModel | str:
    return specialise(portable, options, target, channel.report_progress)


def specialise(
    portable: ConvertedModel | OnnxSource,
    options: ConversionOptions,
    target: Target,
    progress: Callable[[str], None] = lambda _: None,
) -> ConvertedModel | str:
    """The specialised model, or why there is none."""
    progress(f"specialising for {target}")
    try:
        if target.only_repairs:
            return _repaired(portable, options)
        if isinstance(portable, OnnxSource):
            portable = onnx_files.read(portable, options.ort_libraries)
        reference = PortableReference(portable, options) if options.verify else None
        wanted = CUDA_HOST if target.has_gpu_kernels else INSTRUCTION_SETS.get(target.instruction_set)
        # Kernels that this processor cannot run are checked as the same program, in instructions that it has.
        is_foreign = wanted and (target.has_gpu_kernels or not wanted.runs_here)
        checked = wanted.emulated() if wanted and is_foreign else wanted
        specialisation = _Specialisation(portable, options, target, reference, checked, compiled={})
        model = specialisation.run(progress)
        return model if isinstance(model, str) or checked is wanted else specialisation.rebuilt(model, wanted)
    except Exception as error:  # A fault of ours must not keep the portable graph from running.
        traceback.print_exc()
        return runtime.summary(error) or type(error).__name__


def _repaired(source: ConvertedModel | OnnxSource, options: ConversionOptions) -> ConvertedModel:
    """At the graph's own opset, so that nothing else changes. An ONNX model that needs no repair gives no graph."""
    is_onnx = isinstance(source, OnnxSource)
    portable = onnx_files.read(source, options.ort_libraries, False) if isinstance(source, OnnxSource) else source
    model = onnx_files.editable(portable, keeps_opset=True)
    opset = model.opset_imports.get("", OPSET)
    if not repair_for_cuda(model.graph, opset) and is_onnx:
        return ConvertedModel(portable.report)
    _mark_overlap(model)
    graphs.finish(model.graph, opset)
    return pack(model, portable.report)


def _mark_overlap(model: ir.Model) -> None:
    model.metadata_props[OVERLAP_KEY] = json.dumps(runs_may_overlap(model.graph))


@dataclass(frozen=True)
class _Specialisation:
    portable: ConvertedModel
    options: ConversionOptions
    target: Target
    reference: PortableReference | None
    instruction_set: InstructionSet | None
    compiled: dict[str, bytes]

    def run(self, progress: Callable[[str], None]) -> ConvertedModel | str:
        specialised, precisions = self._build(), self.target.precisions
        gc.collect()  # The graph holds a copy of the rearranged weights.
        runner = OrtRunner(specialised, self.options.ort_libraries)
        if not self.options.verify:
            return specialised
        progress("comparing with the portable graph")
        if self.target.half:  # A CPU would run float16 nodes in float32, and see none of their rounding.
            difference = self._check().compare()
        elif "int8" in precisions.exceptions.values():  # Tuning has judged its error, which has no bound here.
            difference = self._in(FLOAT32)._check().compare()
        elif precisions.usual == "int16":
            return self._within_the_bound(specialised, self._check(runner), progress)
        else:
            difference = self._check(runner).compare()
        verification = specialised.report.verification
        verification.max_error = max(verification.max_error, difference.error)
        return difference.problem or specialised

    def rebuilt(self, checked: ConvertedModel, instruction_set: InstructionSet | None) -> ConvertedModel:
        same = self._keeping_float32(checked.report.float32_layers)
        return replace(replace(same, instruction_set=instruction_set, compiled={})._build(), report=checked.report)

    def _within_the_bound(
        self, model: ConvertedModel, check: PortableCheck, progress: Callable[[str], None]
    ) -> ConvertedModel | str:
        difference = check.compare(explain=not _int16_layers(model))
        if difference.problem and (labels := _int16_layers(model)):
            progress("looking for the layers that need float32")
            kept = _needing_float32(labels, self._in(SWITCHABLE)._check())
            safer = self._keeping_float32(kept)
            model = safer._build()
            model.report.float32_layers = kept
            difference = safer._check(OrtRunner(model, self.options.ort_libraries)).compare()
        model.report.int16_error = difference.error
        return difference.problem or model

    def _keeping_float32(self, labels: list[str]) -> _Specialisation:
        precisions = self.target.precisions
        return self._in(replace(precisions, exceptions={**precisions.exceptions, **dict.fromkeys(labels, "fp32")}))

    def _in(self, precisions: Precisions) -> _Specialisation:
        return replace(self, target=replace(self.target, precisions=precisions))

    def _check(self, runner: OrtRunner | None = None) -> PortableCheck:
        assert self.reference is not None
        return PortableCheck(self.reference, runner or self._runner(), self._runner)

    def _runner(self, edit: Edit | None = None) -> OrtRunner:
        return OrtRunner(self._build(edit, emulate=True), self.options.ort_libraries, self.target.half)

    def _build(self, edit: Edit | None = None, emulate: bool = False) -> ConvertedModel:
        target, report = self.target, copy.deepcopy(self.portable.report)
        model = onnx_files.editable(self.portable)
        graph = model.graph
        if edit:
            edit(graph)
        if may_rewrite := self.options.rewrite and not report.rewrite_failure:
            counts = collections.Counter(report.rewrites) + collections.Counter(
                rewrite(graph, target.device, target.has_gpu_kernels)
            )
            report.rewrites = dict(counts)
        if target.half:
            half.to_half(graph, target.float32_ops, emulate)
        if target.half_io and not emulate:
            half.with_half_edges(graph)
        kernels = (
            compile_regions(graph, self.instruction_set, target.precisions, self.compiled)
            if self.instruction_set and may_rewrite
            else None
        )
        if target.device == "gpu":
            repair_for_cuda(graph)
            _mark_overlap(model)
        graphs.finish(graph)
        return replace(pack(model, report), kernels=kernels)


def _int16_layers(model: ConvertedModel) -> list[str]:
    return list(model.kernels.lowest) if model.kernels else []


def _needing_float32(labels: list[str], check: PortableCheck) -> list[str]:
    """Adds layers to those in int16 while the check holds. A group that breaks it is halved, and tried again."""
    taken: set[str] = set()
    pending = [labels] if check.holds_with(taken) else []
    while pending:
        if check.holds_with({*taken, *(group := pending.pop())}):
            taken.update(group)
        elif half_way := len(group) // 2:
            pending += [group[half_way:], group[:half_way]]
    return [label for label in labels if label not in taken]
