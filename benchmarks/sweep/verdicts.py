"""Converts one model, runs it and Paddle on each mutation of its input, and judges the outcomes."""

from __future__ import annotations

import functools
import os
import random
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.sweep.engines import Engine, Outcome, our_engine, outcomes
from benchmarks.sweep.mutations import mutations
from benchmarks.sweep.subjects import Subject
from benchmarks.sweep.undefined import why_undefined
from converters import runtime
from converters.converted import ConvertedModel
from converters.lowerings.registry import LOWERINGS
from converters.options import ConversionOptions, Feeds
from converters.paddle_model import native
from converters.paddle_model.opening import PaddleModel, open_model
from converters.paddle_model.program import parse_program
from converters.repairs import repair
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.stages.converting import convert_source
from converters.stages.specialising import specialise
from converters.worker.isolation import isolated
from predictor.settings import Settings
from tests.oracle import difference

AGREES, BOTH_REFUSE, ONLY_WE_REFUSE = "agrees", "both refuse", "only we refuse"
UNDEFINED, NO_MODEL = "undefined in Paddle", "does not export or convert"
CRASHES, HANGS, ANSWERS, DIFFERS = "crashes", "hangs", "answers where Paddle raises", "another value"
UNCHECKED = "raises only on a CPU"
FAULTS = (CRASHES, HANGS, ANSWERS, DIFFERS, UNCHECKED)
UNVERIFIED = ConversionOptions(verify=False)

Choice = Callable[[list[str]], list[str]]  # Picks among the names of mutations.

# CUDA's kernels cannot raise: for these inputs they write zeros, or outside their buffers.
_ONLY_A_CPU_RAISES = re.compile(
    r"out of data bounds|Out of range value in index|invalid ind(ex|ice)|Integer \w+ by zero"
)
# Their draws differ from Paddle's by design, so only shapes are compared.
_RANDOM = {name for name, function in LOWERINGS.items() if function.__module__.endswith(".random")}


@dataclass(frozen=True)
class Finding:
    subject: str
    operators: frozenset[str]
    mutation: str
    verdict: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.subject}, {self.mutation}: {self.verdict}: {self.detail}"


def sweep(subject: Subject, most: int | None = None) -> list[Finding]:
    """A finding for each mutation, or for a seeded choice of `most` of them."""

    def choose(names: list[str]) -> list[str]:
        return names if most is None or most >= len(names) else random.Random(subject.name).sample(names, most)

    findings, output_count = isolated(_sweep_whole, subject, choose)
    unsettled = {item.mutation for item in findings if item.verdict != AGREES}
    if not unsettled or subject.part is None or output_count < 2:
        return findings
    # One output's error hides what the others would do. A fault stays unless a part shows it too.
    by_part = [
        item
        for index in range(output_count)
        for item in isolated(_sweep_whole, subject.part(index), lambda names: [n for n in names if n in unsettled])[0]
    ]
    explained = {item.mutation for item in by_part if item.verdict in (*FAULTS, UNDEFINED)}
    kept = [item for item in findings if item.verdict in (AGREES, *FAULTS) and item.mutation not in explained]
    return kept + by_part


def exported_and_converted(subject: Subject, folder: Path) -> tuple[PaddleSource, ConvertedModel] | str:
    """The model and its portable graph, or why there is none. It silences the process, which must be a child."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        source = find_model(subject.save(folder))
    except Exception as error:
        return runtime.summary(error)
    assert isinstance(source, PaddleSource)
    portable = convert_source(source, UNVERIFIED)
    return (source, portable) if portable.report else str(portable.report)


def _sweep_whole(subject: Subject, choose: Choice) -> tuple[list[Finding], int]:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(made := exported_and_converted(subject, Path(folder)), str):
            return [Finding(subject.name, frozenset(), "", NO_MODEL, made)], 0
        source, portable = made
        if isinstance(converted := specialise(portable, UNVERIFIED, Settings().target), str):
            return [Finding(subject.name, frozenset(), "", NO_MODEL, converted)], 0
        with open_model(source) as model:
            return _sweep_model(subject, model, our_engine(converted), choose)


def operators_and_mutations(subject: Subject, model: PaddleModel) -> tuple[frozenset[str], dict[str, Feeds]]:
    repair(program := parse_program(model.document(), model.is_legacy))
    inputs = model.signature()["inputs"]
    free_axes = [(name, axis) for name, _, shape in inputs for axis, size in enumerate(shape) if size in (None, -1)]
    cases = mutations({name: subject.feeds[name] for name, *_ in inputs}, free_axes)
    return frozenset(op.name for op in program.body.walk()), cases


def _sweep_model(subject: Subject, model: PaddleModel, ours: Engine, choose: Choice) -> tuple[list[Finding], int]:
    operators, cases = operators_and_mutations(subject, model)
    paddle = functools.partial(native.run_fresh, model.program_path, model.params_path)
    names = choose(list(cases))
    feeds = [cases[name] for name in names]
    findings = []
    for name, got, want in zip(names, outcomes(ours, feeds), outcomes(paddle, feeds)):
        verdict, detail = judge(got, want, operators)
        if verdict in (DIFFERS, ANSWERS) and (reason := why_undefined(operators, name, detail)):
            verdict, detail = UNDEFINED, reason
        elif verdict in (DIFFERS, ANSWERS):  # An earlier input may have spoilt its memory.
            (again,) = outcomes(paddle, [cases[name]], litter=0xFF)
            verdict, detail = judge(got, again, operators)
            if verdict == DIFFERS and want.outputs and _difference(again.outputs, want.outputs):
                verdict, detail = UNDEFINED, "Paddle's answer depends on what its memory held before"
        findings.append(Finding(subject.name, operators, name, verdict, detail))
    return findings, len(model.signature()["outputs"])


def judge(ours: Outcome, theirs: Outcome, operators: frozenset[str]) -> tuple[str, str]:
    if ours.hung and theirs.hung:  # As for a loop of 2**32 trips: the input asks for it.
        return BOTH_REFUSE, "neither finishes"
    if ours.death:
        return HANGS if ours.hung else CRASHES, f"{ours.death}; Paddle: {theirs.error or theirs.death or 'answers'}"
    if _ONLY_A_CPU_RAISES.search(ours.error):
        return UNCHECKED, f"{ours.error}; Paddle: {theirs.error or theirs.death or 'answers'}"
    if ours.outputs is None:
        return BOTH_REFUSE if theirs.outputs is None else ONLY_WE_REFUSE, ours.error
    if theirs.hung:
        return UNDEFINED, "Paddle does not finish"
    if theirs.outputs is None:
        return ANSWERS, theirs.error or theirs.death
    problem = _difference(ours.outputs, theirs.outputs, only_shapes=bool(operators & _RANDOM))
    return DIFFERS if problem else AGREES, problem


def _difference(ours: list[np.ndarray], theirs: list[np.ndarray], only_shapes: bool = False) -> str:
    for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        if want.dtype.kind == "c" and got.dtype.kind != "c":
            got = runtime.as_complex(got)
        if got.dtype.kind == "c" and want.dtype.kind != "c":
            want = runtime.as_complex(want)
        if problem := difference(np.zeros_like(got), np.zeros_like(want)) if only_shapes else difference(got, want):
            return f"output {index}: {problem}"
    return ""
