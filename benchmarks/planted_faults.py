"""Switches off single lowerings and repairs, and counts how many of the wrong models verification catches.

python -m benchmarks.planted_faults CORPUS.tar.xz

A corpus case is a model folder with samples.npz, which has Paddle's outputs. The samples only judge: verification
makes its own probes.
"""

from __future__ import annotations

import collections
import os
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from converters.files import PaddleSource, find_model
from converters.isolation import isolated
from converters.loading import open_model
from converters.lowerings.registry import LOWERINGS
from converters.options import ConversionOptions
from converters.pipeline import convert_source
from converters.program import parse_program
from converters.repairs import REPAIRS, repair
from converters.verification.compare import compare
from converters.verification.engines import OrtRunner, RunFailed

_PLUMBING = ("builtin.", "full", "assign")


def faults(source: PaddleSource) -> dict[str, ConversionOptions]:
    """Those that change something for this model."""

    def outline(skip: list[str]) -> list[tuple[object, ...]]:
        repair(program := parse_program(model.document(), model.is_legacy), skip)
        return [(op.name, op.tagged_attrs, [result.type for result in op.results]) for op in program.body.walk()]

    with open_model(source) as model:
        whole = outline([])
        repairs = [step.__name__ for step in REPAIRS if outline([step.__name__]) != whole]
    names = {str(name) for name, *_ in whole if name in LOWERINGS and not str(name).startswith(_PLUMBING)}
    found = {name: ConversionOptions(lowerings={name: None}) for name in sorted(names)}
    return found | {name: ConversionOptions(skipped_steps=frozenset([name])) for name in repairs}


def outcome(case: Path, source: PaddleSource, options: ConversionOptions) -> str:
    unchecked = convert_source(source, replace(options, verify=False, rewrite=False))
    if not unchecked.report:
        return "refused anyway"
    runner, samples = OrtRunner(unchecked, []), np.load(case / "samples.npz")
    try:
        results = [
            runner.run({key[4:]: samples[key] for key in samples if key.startswith(f"in{k}/")}, 20) for k in (0, 1)
        ]
    except RunFailed:
        kind = "fails at run time"
    else:
        if not any(compare(got, samples[f"out{k}/{i}"]).problem for k in (0, 1) for i, got in enumerate(results[k])):
            return "still right"
        kind = "silently wrong"
    report = convert_source(source, options).report
    outcome = {"verified": "MISSED"}.get(report.verification.status, "left to the first run") if report else "caught"
    return f"{kind}, {outcome}"


def main() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1]) as tar:
        tar.extractall(folder, filter="data")
        for case in sorted(Path(folder).glob(sys.argv[2] if sys.argv[2:] else "*")):
            source = find_model(case)
            assert isinstance(source, PaddleSource)
            for name, options in faults(source).items():
                try:
                    counts[found := isolated(outcome, case, source, options)] += 1
                except RuntimeError:
                    counts[found := "refused anyway"] += 1
                if "MISSED" in found:
                    print(f"{case.name} without {name}: {found}", flush=True)
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
