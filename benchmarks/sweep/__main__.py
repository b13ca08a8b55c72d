"""python -m benchmarks.sweep [CORPUS] [--only PATTERN] [--gpu]

Sweeps every row of the tests' differential tables, and every case of CORPUS, a folder or an archive. Prints each fault,
then the counts. Exits with 1 if there is a fault.
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import sys
import tarfile
import tempfile
from pathlib import Path

import predictor  # noqa: F401  (before ONNX Runtime, as it turns the telemetry off)
from benchmarks.sweep import on_gpu
from benchmarks.sweep.subjects import from_corpus, from_tables
from benchmarks.sweep.verdicts import AGREES, FAULTS, sweep
from converters.lowerings.registry import COMPLEX_LOWERINGS, LOWERINGS, VOUCHED
from converters.stages import converting


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path)
    parser.add_argument("--only", action="append", metavar="PATTERN", help="as in 'pooling.*' or 'corpus.pool.*'")
    parser.add_argument("--verbose", action="store_true", help="print refusals and undefined answers too")
    parser.add_argument("--gpu", action="store_true", help="compare a GPU with our CPU, in place of that with Paddle")
    args = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    uncovered = {*LOWERINGS, *COMPLEX_LOWERINGS, *VOUCHED}
    with tempfile.TemporaryDirectory() as folder:
        if args.corpus and args.corpus.is_file():
            with tarfile.open(args.corpus) as archive:
                archive.extractall(folder, filter="data")
            args.corpus = Path(folder)
        subjects = [*from_tables(), *(from_corpus(args.corpus) if args.corpus else ())]
        converting.warm_up()
        for subject in subjects:
            if not any(fnmatch.fnmatch(subject.name, pattern) for pattern in args.only or ["*"]):
                continue
            for finding in (on_gpu.sweep if args.gpu else sweep)(subject):
                counts[finding.verdict] += 1
                uncovered -= finding.operators
                if finding.verdict in FAULTS or (args.verbose and finding.verdict != AGREES):
                    print(finding, flush=True)
    for verdict, count in counts.most_common():
        print(f"{count:7} {verdict}")
    if not args.only:
        print("No model covers:", *sorted(uncovered))
    sys.exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
