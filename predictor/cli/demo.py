"""demo."""

from __future__ import annotations

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from converters.runtime.tolerance import compare
from converters.worker.jobs import Job, run_job
from predictor import AnalysisConfig, RunError, create_predictor
from predictor.cli.bench import measure, print_measurements
from predictor.cli.options import AsJson, Precision
from predictor.cli.output import print_json, progress, say
from predictor.tensors.made_up import made_up_inputs

_CLONES = 4


def demo(precision: Precision = None, as_json: AsJson = False) -> None:
    """Export a model, convert it, compare it with Paddle, run it on clones and time it. Nothing is downloaded."""
    with tempfile.TemporaryDirectory(prefix="paddle-ort-demo-") as folder, progress() as show:
        config = AnalysisConfig()
        if precision:
            config.set_cpu_precision(precision)
        run_job(Job.EXPORT_DEMO, config.settings.conversion_options(), Path(folder))
        config.set_model(folder)
        config.disable_fallback()
        with create_predictor(config) as predictor:
            report = predictor.report
            assert report is not None
            show(f"running on {_CLONES} clones")
            batches = [made_up_inputs(predictor.inputs, {"image": [n + 1, 3, 224, 224]}, n) for n in range(_CLONES)]
            with ThreadPoolExecutor(_CLONES) as pool:
                answers = list(pool.map(lambda feeds: predictor.clone().run(feeds)[0], batches))
            for feeds, answer in zip(batches, answers):
                if problem := compare(answer, predictor.run(feeds)[0]).problem:
                    raise RunError(f"A clone's answer is {problem}.")
        found = measure(config, batches[:1], [], 1.0, True, show)
    if as_json:
        return print_json({"conversion": report.to_dict(), "clones": _CLONES, **found})
    say(f"MobileNetV3-small, with random weights.\n{report}")
    say(f"{_CLONES} clones ran batches of different sizes at once, and each got its own answer.\n")
    print_measurements(found)
