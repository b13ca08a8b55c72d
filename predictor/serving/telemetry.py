"""Prometheus metrics, and logs as one JSON object a line."""

from __future__ import annotations

import datetime
import functools
import json
import logging
import sys
import traceback
from typing import Any

import prometheus_client as prometheus

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def log(event: str, level: str = "info", **fields: Any) -> None:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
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
        histogram = functools.partial(
            prometheus.Histogram, labelnames=["model"], namespace="paddle_ort", registry=registry
        )
        self.requests = prometheus.Counter(
            "paddle_ort_requests",
            "Inference requests, by HTTP status or its like.",
            ["model", "status"],
            registry=registry,
        )
        self.latency = histogram("request_seconds", "From a request's arrival to its answer.", buckets=_SECONDS)
        self.queue = histogram("queue_seconds", "Time waiting for a worker.", buckets=_SECONDS)
        self.batch = histogram("batch_size", "Requests in one run.", buckets=(1, 2, 4, 8, 16, 32, 64))

    def text(self) -> bytes:
        return prometheus.generate_latest(self.registry)


class ModelMetrics:
    def __init__(self, metrics: Metrics, name: str) -> None:
        self.name = name
        self.queue_seconds, self.batch_size = metrics.queue.labels(name), metrics.batch.labels(name)
        self._latency = metrics.latency.labels(name)
        self._requests = functools.cache(functools.partial(metrics.requests.labels, name))

    def count(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        if status == 200:
            self._latency.observe(seconds)
