"""Times paddle-ort beside Paddle, plain ONNX Runtime and OpenVINO.

python -m benchmarks.compare [--suite seven onnx others unseen] [--zoo zoo.tar.xz] [--avx2] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import models, reporting
from converters.conversion import convert
from converters.options import ConversionOptions, Feeds
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.worker.client import stop_shared_worker
from converters.worker.jobs import Job, run_job
from predictor import AnalysisConfig, create_predictor
from predictor.settings.cores import available_cores
from predictor.timing import process, race
from predictor.timing.process import Contender

PEERS = str(Path(__file__).with_name("peers.py"))
SUITES = ["seven", "onnx", "others", "unseen"]
# Ours, then those of the libraries in OpenVINO and Paddle. ONNX Runtime has no such setting.
AVX2_ONLY = {"PADDLE_ORT_KERNELS": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def paddle2onnx_alone(source: PaddleSource, path: Path) -> Path:
    """What paddle2onnx writes by itself, if anything. Its optimiser would install packages, so it is not run."""
    code = (
        "import sys, paddle2onnx; open(sys.argv[3], 'wb').write(paddle2onnx.export(*sys.argv[1:3], opset_version=17))"
    )
    subprocess.run([sys.executable, "-c", code, source.name, source.params_name, path], capture_output=True)
    return path


def plain_onnx(source: PaddleSource, path: Path) -> Path:
    """Our conversion without rewrites, so that peers also run the models that paddle2onnx fails on."""
    options = ConversionOptions(rewrite=False, verify=False)
    return run_job(Job.SAVE_ONNX, options, convert(source, options), path)[-1]


def contenders(folder: Path, inputs: list[Feeds], scratch: Path, with_ort: bool) -> list[Contender]:
    exact, fast = AnalysisConfig(folder), AnalysisConfig(folder)
    exact.set_cpu_precision("fp32")
    fast.set_cpu_precision("int16")
    source, field = find_model(folder), [process.ours(exact), process.ours(fast, "int16")]
    if isinstance(source, PaddleSource):
        field += process.paddle_settings(source)
        graphs = {"paddle2onnx": paddle2onnx_alone(source, scratch / "paddle2onnx.onnx")}
        graphs["our plain graph"] = plain_onnx(source, scratch / "plain.onnx")
    else:
        graphs = {"the file": folder}
    field += [
        Contender(f"ORT, {name}", "OnnxRuntime", str(path), script=PEERS) for name, path in graphs.items() if with_ort
    ]
    if source.name.endswith(".pdmodel"):  # OpenVINO reads these itself, and PIR models only by way of ONNX.
        graphs = {"the file": Path(source.name), "our plain graph": graphs["our plain graph"]}
    shapes: dict[str, dict[str, list[int]]] = {"free": {}}
    if len(inputs) == 1:
        shapes["fixed"] = {name: list(array.shape) for name, array in inputs[0].items()}
    for (name, path), (kind, sizes) in itertools.product(graphs.items(), shapes.items()):
        options = {"shapes": sizes, "streams": available_cores()}
        field.append(Contender(f"OpenVINO, {name}, {kind} shapes", "openvino", str(path), options, PEERS))
    return field


def measure(case: models.Case, options: argparse.Namespace, with_throughput: bool) -> dict[str, Any]:
    folder = models.folder_of(case.model, options.zoo)
    inputs = case.inputs(folder)
    workers = sorted({1, available_cores()}) if with_throughput else []
    with tempfile.TemporaryDirectory() as scratch:
        field = contenders(folder, inputs, Path(scratch), not options.avx2)
        for contender in field[:2]:  # So that start-up is a warm one.
            create_predictor(pickle.loads(bytes.fromhex(contender.options["pickled"]))).close()
        stop_shared_worker()
        results = race.race(field, inputs, options.threads, options.seconds, workers)
    ours, int16 = results[:2]
    rivals = {
        # Its other settings are so slow that a ratio to them would flatter us.
        "paddle": race.best(results, lambda name: "oneDNN" in name) and race.best(results, race.is_paddle),
        "peer": race.best(results[2:], lambda _: True),
    }
    ratios = {key: rival.median_ms / ours.median_ms for key, rival in rivals.items() if rival and ours.counts}
    if rivals["peer"] and int16.counts:
        ratios["int16"] = rivals["peer"].median_ms / int16.median_ms
    return {"case": case.label, "ratios": ratios, "engines": list(map(dataclasses.asdict, results))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", nargs="*", choices=SUITES, default=SUITES)
    parser.add_argument("--zoo", type=Path, help="the corpus's zoo archive, whose models then join `others`")
    parser.add_argument("--only", default="", help="time only the cases whose name has this in it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each engine and measurement")
    parser.add_argument("--avx2", action="store_true", help="restrict the engines to AVX2, and leave out plain ORT")
    parser.add_argument("--no-throughput", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    os.environ.update(AVX2_ONLY if options.avx2 else {})
    suites = {
        "onnx": models.ONNX,
        "seven": models.SEVEN,
        "others": models.OTHERS + models.FULL_SIZE + (models.ZOO if options.zoo else []),
        "unseen": models.UNSEEN,
    }
    found: dict[str, list[dict[str, Any]]] = {suite: [] for suite in options.suite}
    for suite, rows in found.items():
        for case in (case for case in suites[suite] if options.only in case.label):
            rows.append(measure(case, options, suite == "seven" and not options.no_throughput))
            print(case.label, rows[-1]["ratios"], file=sys.stderr)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps({"machine": reporting.machine(), **found}, indent=1))
    (options.out / "results.md").write_text(tables := reporting.tables(found))
    if found.get("seven"):
        reporting.draw_chart(found["seven"], options.out / "speed.svg")
    print(tables)


if __name__ == "__main__":
    main()
