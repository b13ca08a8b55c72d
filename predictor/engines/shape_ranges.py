"""Paddle's file of shape ranges (a ShapeRangeInfos message as text), for the inputs of a model."""

from __future__ import annotations

import collections
import json
import re
import threading
from pathlib import Path
from typing import Any

from predictor.settings import ShapeRange

_FIELDS = ("min_shape", "max_shape", "opt_shape")


def read_ranges(path: Path) -> dict[str, ShapeRange]:
    ranges = {}
    for body in re.findall(r"shape_range_info\s*\{(.*?)\}", path.read_text("utf-8"), re.DOTALL):
        name = re.search(r'name:\s*(".*")', body)
        low, high, usual = (list(map(int, re.findall(rf"{field}:\s*(\d+)", body))) for field in _FIELDS)
        if name:
            ranges[json.loads(name[1])] = low, high, usual
    if not ranges:
        raise ValueError(f"{path} holds no shape ranges. Make it with collect_shape_range_info and some runs.")
    return ranges


class RangeCollector:
    """Called with the feeds of each run. The file is current after every one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: dict[str, collections.Counter[tuple[int, ...]]] = collections.defaultdict(collections.Counter)
        self._lock = threading.Lock()

    def __call__(self, feeds: dict[str, Any]) -> None:
        with self._lock:
            lines = []
            for name, feed in feeds.items():
                seen = self._seen[name]
                seen[tuple(feed.shape)] += 1
                bounds = map(min, zip(*seen)), map(max, zip(*seen)), seen.most_common(1)[0][0]
                lines += ["shape_range_info {", f"  name: {json.dumps(name, ensure_ascii=False)}"]
                lines += [*(f"  {field}: {size}" for field, sizes in zip(_FIELDS, bounds) for size in sizes), "}"]
            self._path.write_text("\n".join([*lines, ""]), "utf-8")
