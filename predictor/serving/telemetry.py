"""Prometheus metrics, and logs as one JSON object a line."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any

import prometheus_client as prometheus

# Triton's clients read all of these. Those that we do not have stay at 0.
STAGES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def log(event: str, level: str = "info", **fields: Any) -> None:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    with contextlib.suppress(OSError):  # A full disk or a closed pipe must not stop the server.
        sys.stderr.write(json.dumps({"time": now, "level": level, "event": event, **fields}, default=str) + "\n")


def log_exception(event: str, error: BaseException, **fields: Any) -> None:
    log(event, "error", error="".join(traceback.format_exception(error)), **fields)


class JsonHandler(logging.Handler):
    """Puts libraries' records in the same form."""

    def emit(self, record: logging.LogRecord) -> None:
        log(self.format(record), record.levelname.lower(), logger=record.name)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)  # Memory, processor time and open files.

        def metric(kind: Any, name: str, meaning: str, *labels: str, **more: Any) -> Any:
            return kind(name, meaning, labels, namespace="paddle_ort", registry=registry, **more)

        counter, gauge = (functools.partial(metric, kind) for kind in (prometheus.Counter, prometheus.Gauge))
        histogram = functools.partial(metric, prometheus.Histogram, buckets=_SECONDS)
        self.requests = counter("requests", "Inference requests, by HTTP status or its like.", "model", "status")
        self.failed_reloads = counter("failed_reloads", "Loads and reloads that failed.", "model")
        self.latency = histogram("request_seconds", "From a request's arrival to the end of its answer.", "model")
        self.queue = histogram("queue_seconds", "Time waiting for a worker.", "model")
        self.batch = histogram("batch_size", "Requests in one run.", "model", buckets=(1, 2, 4, 8, 16, 32, 64))
        self.held_bytes = gauge("held_bytes", "Bytes of requests and responses in memory.")
        self._depth = gauge("queue_depth", "Requests waiting for a worker.", "model", "version")
        self._info = gauge("model_info", "1 for each model that is loaded.", "model", "version", "backend")

    def text(self, models: Iterable[tuple[str, str, str, int]]) -> bytes:
        """Takes each model's name, version, backend and queue depth."""
        self._depth.clear()
        self._info.clear()
        for name, version, backend, depth in models:
            self._depth.labels(name, version).set(depth)
            self._info.labels(name, version, backend).set(1)
        return prometheus.generate_latest(self.registry)


class ModelMetrics:
    """Prometheus's figures go on across a name's versions and reloads. Triton's statistics begin at each load."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.name = name
        self.batch_size = metrics.batch.labels(name)
        self._queue, self._latency = metrics.queue.labels(name), metrics.latency.labels(name)
        self._requests = functools.cache(functools.partial(metrics.requests.labels, name))
        metrics.failed_reloads.labels(name)  # A series that starts at 0 shows its first rise.
        self._durations: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
        self._rows = self._runs = self._last_milliseconds = 0
        self._lock = threading.Lock()

    def waited(self, seconds: float) -> None:
        self._queue.observe(seconds)
        self._add("queue", 1, seconds)

    def ran(self, requests: int, rows: int, seconds: float) -> None:
        for stage, spent in {"compute_input": 0, "compute_infer": seconds, "compute_output": 0}.items():
            self._add(stage, requests, spent)  # perf_analyzer aborts unless the three counts are equal.
        with self._lock:
            self._rows, self._runs = self._rows + rows, self._runs + 1

    def ended(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        if status == 200:
            self._latency.observe(seconds)
        self._add("success" if status == 200 else "fail", 1, seconds)
        self._last_milliseconds = time.time_ns() // 10**6

    def statistics(self) -> dict[str, Any]:
        with self._lock:
            return {
                "last_inference": self._last_milliseconds,
                "inference_count": self._rows,
                "execution_count": self._runs,
                "inference_stats": {stage: dict(zip(("count", "ns"), self._durations[stage])) for stage in STAGES},
                "batch_stats": [],
            }

    def _add(self, stage: str, count: int, seconds: float) -> None:
        with self._lock:
            total = self._durations[stage]
            total[0] += count
            total[1] += count * round(seconds * 1e9)
