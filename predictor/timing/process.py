"""An engine in a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from converters import runtime
from converters.runtime import tolerance
from converters.sources.files import PaddleSource
from converters.worker.isolation import describe_exit
from predictor.config.analysis_config import AnalysisConfig


class EngineFailed(RuntimeError):
    pass


@dataclass(frozen=True)
class Contender:
    """See `runner.py` for what `function` must be. Without a `script`, it is one of that file's."""

    name: str
    function: str
    model: str
    options: dict[str, Any] = field(default_factory=dict)
    script: str = ""
    rounded_by: tuple[str, ...] = ()  # As `tolerance.compare` takes it.


def ours(config: AnalysisConfig, name: str = "paddle-ort") -> Contender:
    rounded_by = (tolerance.INT16,) if config.resolved_settings().precision == "int16" else ()
    return Contender(name, "ours", "", {"pickled": pickle.dumps(config).hex()}, rounded_by=rounded_by)


def paddle_settings(source: PaddleSource) -> list[Contender]:
    """Paddle's best is whichever of these is fastest among those that work."""
    params = source.params_name if isinstance(source.params, Path) and source.params.is_file() else ""
    settings = {
        "Paddle": {"onednn": False},
        "Paddle oneDNN": {"onednn": True},
        "Paddle, no passes": {"onednn": False, "passes": False},
    }
    return [Contender(name, "paddle", source.name, {"params": params, **s}) for name, s in settings.items()]


class EngineProcess:
    """Suspended between commands, since idle thread pools spin and would slow whichever engine is being timed."""

    def __init__(self, contender: Contender, threads: int, inputs: Path) -> None:
        """`inputs` is a pickle of our own making, with a list of feeds."""
        self.rounded_by = contender.rounded_by
        env = os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        started = time.perf_counter()
        self._process = psutil.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("runner.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=env,
        )
        try:
            details = (contender.script, contender.function, contender.model, threads, contender.options)
            self.imports_paddle: bool = self.call("load", *details, str(inputs))
        except BaseException:
            self.close()
            raise
        self.startup_seconds = time.perf_counter() - started
        self.startup_bytes = self.peak_bytes()

    def call(self, *command: Any) -> Any:
        with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError):
            self._process.resume()
            print(json.dumps(command), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise EngineFailed(describe_exit(int(self._process.wait() or 0)))
        self._process.suspend()
        reply = json.loads(line)
        if "error" in reply:
            raise EngineFailed(runtime.summary(RuntimeError(reply["error"])))
        return reply["result"]

    def peak_bytes(self) -> int:
        if sys.platform == "linux":
            return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[0]) * 1024
        memory = self._process.memory_info()
        return getattr(memory, "peak_wset", memory.rss)

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
