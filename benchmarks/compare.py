"""Times paddle-ort beside Paddle, stock paddle2onnx on ONNX Runtime, and OpenVINO.

python -m benchmarks.compare [--suite seven others unseen] [--zoo zoo.tar.xz] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import models, reporting
from converters.options import Feeds
from converters.sources.files import PaddleSource, find_model
from converters.worker.client import stop_shared_worker
from predictor import AnalysisConfig
from predictor.settings.cores import available_cores
from predictor.timing import process, race
from predictor.timing.process import Contender

PEERS = str(Path(__file__).with_name("peers.py"))
SUITES = ["seven", "others", "unseen"]
STOCK, OPENVINO = "paddle2onnx + ORT", "OpenVINO"


def stock_onnx(source: PaddleSource, path: Path) -> Path:
    """What paddle2onnx writes by itself, if anything. Its optimiser would install packages, so it is not run."""
    code = (
        "import sys, paddle2onnx; open(sys.argv[3], 'wb').write(paddle2onnx.export(*sys.argv[1:3], opset_version=17))"
    )
    subprocess.run([sys.executable, "-c", code, source.name, source.params_name, path], capture_output=True)
    return path


def contenders(folder: Path, inputs: list[Feeds], scratch: Path) -> list[Contender]:
    source = find_model(folder)
    assert isinstance(source, PaddleSource)
    onnx = str(stock_onnx(source, scratch / "stock.onnx"))
    shapes = {name: list(array.shape) for name, array in inputs[0].items()} if len(inputs) == 1 else {}
    # OpenVINO reads .pdmodel files itself, and PIR models only by way of ONNX.
    readable = source.name if source.name.endswith(".pdmodel") else onnx
    return [
        process.ours(AnalysisConfig(folder)),
        *process.paddle_settings(source),
        Contender(STOCK, "OnnxRuntime", onnx, script=PEERS),
        Contender(OPENVINO, "openvino", readable, {"shapes": shapes, "streams": available_cores()}, PEERS),
    ]


def measure(case: models.Case, options: argparse.Namespace, with_throughput: bool) -> dict[str, Any]:
    folder = models.folder_of(case.model, options.zoo)
    inputs = case.inputs(folder)
    stop_shared_worker()
    workers = sorted({1, available_cores()}) if with_throughput else []
    with tempfile.TemporaryDirectory() as scratch:
        field = contenders(folder, inputs, Path(scratch))
        results = race.race(field, inputs, options.threads, options.seconds, workers)
    ours = results[0]
    rivals = {
        "paddle": race.best(results, race.is_paddle),
        "peer": race.best(results, lambda name: name != ours.name),
    }
    ratios = {key: rival.median_ms / ours.median_ms for key, rival in rivals.items() if rival and ours.counts}
    return {"case": case.label, "ratios": ratios, "engines": list(map(dataclasses.asdict, results))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", nargs="*", choices=SUITES, default=SUITES)
    parser.add_argument("--zoo", type=Path, help="the corpus's zoo archive, whose models then join `others`")
    parser.add_argument("--only", default="", help="time only the cases whose name has this in it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each engine and measurement")
    parser.add_argument("--no-throughput", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    suites = {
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
