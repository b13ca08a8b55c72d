"""Switches off single lowerings and repairs, and counts how many of the wrong models verification catches.

python -m benchmarks.planted_faults CORPUS [PATTERN]

CORPUS is a folder of cases, or a tar archive of one. A case is a model folder with samples.npz, which has Paddle's
outputs. The samples only judge: verification makes its own probes.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from converters.errors import ChildDiedError
from converters.lowerings.registry import LOWERINGS
from converters.options import ConversionOptions
from converters.paddle_model.opening import open_model
from converters.paddle_model.program import parse_program
from converters.repairs import REPAIRS, repair
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.stages.converting import convert_source, warm_up
from converters.verification.ort_runner import OrtRunner, RunFailed
from converters.worker.isolation import isolated
from tests.faults import without_lowering, without_repair
from tests.oracle import difference

_PLUMBING = ("builtin.", "full", "assign")
_FAULT_SECONDS = 600

Fault = contextlib.AbstractContextManager[object]


def faults(source: PaddleSource) -> dict[str, Fault]:
    """Those that change something for this model."""

    def outline(skipped: str) -> list[tuple[object, ...]]:
        with without_repair(skipped):
            repair(program := parse_program(copy.deepcopy(document), model.is_legacy))
        return [(op.name, op.tagged_attrs, [result.type for result in op.results]) for op in program.body.walk()]

    with open_model(source) as model:
        document = model.document()
        whole = outline("")
        repairs = [step.__name__ for step in REPAIRS if outline(step.__name__) != whole]
    names = {str(name) for name, *_ in whole if name in LOWERINGS and not str(name).startswith(_PLUMBING)}
    found = {name: without_lowering(name) for name in sorted(names)}
    return found | {name: without_repair(name) for name in repairs}


def effect(case: Path, source: PaddleSource) -> str:
    """What the fault does to a model that nobody verifies."""
    unchecked = convert_source(source, ConversionOptions(verify=False, rewrite=False))
    if not unchecked.report:
        return "refused anyway"
    runner, samples = OrtRunner(unchecked, [], limits_loops=True), np.load(case / "samples.npz")
    feeds = [{key[4:]: samples[key] for key in samples if key.startswith(f"in{k}/")} for k in (0, 1)]
    try:
        results = [runner.run(given) for given in feeds]
    except RunFailed:
        return "fails at run time"
    count = sum(key.startswith("out0/") for key in samples)  # Any further outputs hold LoD.
    pairs = [(results[k][index], samples[f"out{k}/{index}"]) for k in (0, 1) for index in range(count)]
    return "silently wrong" if any(difference(*pair) for pair in pairs) else "still right"


def outcome(case: Path, source: PaddleSource, fault: Fault) -> str:
    with fault:
        if (kind := effect(case, source)) in ("refused anyway", "still right"):
            return kind
        report = convert_source(source, ConversionOptions()).report
    return f"{kind}, {f'MISSED ({report.verification.status})' if report else 'caught'}"


@contextlib.contextmanager
def unpacked(corpus: Path) -> Iterator[Path]:
    if corpus.is_dir():
        yield corpus
        return
    with tempfile.TemporaryDirectory() as folder, tarfile.open(corpus) as tar:
        tar.extractall(folder, filter="data")
        yield Path(folder)


def main() -> int:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warm_up()
    counts: collections.Counter[str] = collections.Counter()
    with unpacked(Path(sys.argv[1])) as folder:
        for case in sorted(folder.glob(sys.argv[2] if sys.argv[2:] else "*")):
            source = find_model(case)
            assert isinstance(source, PaddleSource)
            for name, fault in faults(source).items():
                try:
                    found = isolated(outcome, case, source, fault, seconds=_FAULT_SECONDS)
                except ChildDiedError:  # As a worker's death refuses a model.
                    found = "refused anyway"
                counts[f"{case.suffix[1:]}: {found}"] += 1
                if "," in found:
                    print(f"{case.name} without {name}: {found}", flush=True)
    print(*(f"{count:5} {found}" for found, count in sorted(counts.items())), sep="\n")
    return any("MISSED" in found for found in counts)


if __name__ == "__main__":
    sys.exit(main())
