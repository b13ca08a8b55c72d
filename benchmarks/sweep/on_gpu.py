"""Runs the sweep's inputs on a GPU. They are judged against our own CPU, which the sweep holds to Paddle."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.sweep import verdicts
from benchmarks.sweep.engines import Outcome, our_engine, outcomes
from benchmarks.sweep.subjects import Subject
from benchmarks.sweep.undefined import why_undefined
from converters.converted import ConvertedModel
from converters.errors import ChildDiedError
from converters.options import Feeds, Target
from converters.paddle_model.opening import open_model
from converters.stages.specialising import specialise
from converters.worker.isolation import isolated
from predictor.cancellation import Cancellation
from predictor.engines.gpu.cuda import GpuEngine, require_gpu
from predictor.settings import Settings
from predictor.tensors.binding import on_host

_SECONDS = 5
_MOST_BYTES = 2**20  # Of a result that is kept for comparison.
_NO_MEMORY = re.compile("alloc|memory", re.IGNORECASE)


@dataclass(frozen=True)
class Prepared:
    """All that can be done without a GPU."""

    name: str
    operators: frozenset[str]
    model: ConvertedModel
    runs: dict[str, tuple[Feeds, Outcome]]  # By mutation.


def sweep(subject: Subject) -> list[verdicts.Finding]:
    """Each step has a child, since a bad access spoils CUDA for its whole process."""
    if (prepared := isolated(prepare, subject)) is None:
        return [verdicts.Finding(subject.name, frozenset(), "", verdicts.NO_MODEL)]
    try:
        return isolated(findings, prepared)
    except ChildDiedError as error:
        return [verdicts.Finding(subject.name, prepared.operators, "", verdicts.CRASHES, str(error))]


def prepare(subject: Subject) -> Prepared | None:
    """None for a model that does not export or convert."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(made := verdicts.exported_and_converted(subject, Path(folder)), str):
            return None
        source, portable = made
        with open_model(source) as paddle_model:
            operators, cases = verdicts.operators_and_mutations(subject, paddle_model)
    if isinstance(model := specialise(portable, verdicts.UNVERIFIED, Target("gpu")), str):
        raise RuntimeError(f"{subject.name}: {model}")
    runs = zip(cases.items(), outcomes(our_engine(portable), list(cases.values())))
    kept = {name: (feeds, outcome) for (name, feeds), outcome in runs if _can_judge(outcome)}
    return Prepared(subject.name, operators, model, kept)


def _can_judge(outcome: Outcome) -> bool:
    if outcome.death or _NO_MEMORY.search(outcome.error):
        return False
    return sum(output.nbytes for output in outcome.outputs or ()) <= _MOST_BYTES


def findings(prepared: Prepared) -> list[verdicts.Finding]:
    settings = Settings()
    settings.gpu.enabled, settings.gpu.memory_limit, settings.threads = True, 2**31, 1
    require_gpu(settings)
    engine, found = GpuEngine(prepared.model, settings), []
    for mutation, (feeds, want) in prepared.runs.items():
        try:
            with (cancellation := Cancellation()).after(_SECONDS):
                got = Outcome([np.asarray(on_host(output)) for output in engine.run(feeds, None, cancellation)])
        except RuntimeError as error:
            got = Outcome(error=str(error))
        if want.outputs:  # The graph's last outputs may be LoD, which the engine attaches to the others.
            want = Outcome(want.outputs[: len(engine.outputs)])
        verdict, detail = verdicts.judge(got, want, prepared.operators)
        is_different = verdict == verdicts.DIFFERS
        if is_different and (reason := why_undefined(prepared.operators, mutation, detail, on_a_gpu=True)):
            verdict, detail = verdicts.UNDEFINED, reason
        found.append(verdicts.Finding(prepared.name, prepared.operators, mutation, verdict, detail))
    return found
