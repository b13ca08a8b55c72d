"""Where a model's time goes, by Paddle operator."""

from __future__ import annotations

import collections
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from converters.options import Feeds
from predictor.config.analysis_config import AnalysisConfig
from predictor.predictor import ONNXRuntimePredictor

_RUNS = 10
_SUFFIX = "_kernel_time"


def trace(config: AnalysisConfig, feeds: Feeds, runs: int) -> list[dict[str, Any]]:
    """ONNX Runtime's record of every node that ran."""
    config = AnalysisConfig(config)
    with tempfile.TemporaryDirectory() as folder:
        config.enable_profile(Path(folder, "trace"))
        with ONNXRuntimePredictor(config) as model:
            for _ in range(runs):
                model.run(feeds)
            events = json.loads(Path(model.end_profiling()).read_bytes())
    return [event for event in events if event["name"].endswith(_SUFFIX)]


def profile(config: AnalysisConfig, feeds: Feeds) -> list[dict[str, Any]]:
    """The slowest first. What was fused into an operator counts towards it."""
    durations, kernels = collections.defaultdict(list), {}
    for event in trace(config, feeds, _RUNS):
        if event["args"]["op_name"] not in ("If", "Loop"):  # Their nodes are listed themselves.
            durations[event["name"]].append(event["dur"])
            kernels[event["name"]] = event["args"]["op_name"]
    rows: dict[str, dict[str, Any]] = {}
    for name, times in durations.items():
        label = name.removesuffix(_SUFFIX).partition("~")[0]
        label = label.rpartition("/")[0] if "~" in name else label
        row = rows.setdefault(label or kernels[name], {"operator": label or kernels[name], "kernels": [], "ms": 0.0})
        row["ms"] += statistics.median(times) * len(times) / _RUNS / 1000
        row["kernels"] = list(dict.fromkeys([*row["kernels"], kernels[name]]))
    return sorted(rows.values(), key=lambda row: -row["ms"])
