"""Puts our kernels' layers into ONNX Runtime's profile, which sees only whole regions."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from converters.converted import Kernels
from converters.runtime.control import OP_TYPE, timers_of


class LayerTimes:
    def __init__(self, kernels: Kernels) -> None:
        self._regions = kernels.regions
        self._starts = np.cumsum([0, *map(len, kernels.regions)])
        self.count = int(self._starts[-1])
        self._cycles, self._lock = np.zeros(self.count), threading.Lock()

    def add(self, words: np.ndarray) -> None:
        with self._lock:
            self._cycles += timers_of(words)

    def spell_out(self, trace: Path) -> None:
        """Shares each region's time among its layers, as they shared it over all the runs."""
        events = json.loads(trace.read_bytes())
        trace.write_text(json.dumps([part for event in events for part in self._parts(event)]))

    def _parts(self, event: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if not (found := re.search(rf"/{OP_TYPE}\.(\d+)(~\d+)(.*)", event["name"])):
            yield event
            return
        region, start = int(found[1]), event["ts"]
        cycles = self._cycles[self._starts[region] : self._starts[region + 1]]
        shares = cycles / (cycles.sum() or 1)
        for index, ((label, kind, precision), share) in enumerate(zip(self._regions[region], shares)):
            kernel = kind if precision == "fp32" else f"{kind}:{precision}"
            name, duration = f"{label}/{kernel}{found[2]}.{index}{found[3]}", event["dur"] * share
            yield event | {
                "name": name,
                "ts": start,
                "dur": duration,
                "args": {"op_name": kernel, "provider": "paddle-ort"},
            }
            start += duration
