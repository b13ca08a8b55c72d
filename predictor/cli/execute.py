"""exec."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import Annotated, NoReturn

import typer

from predictor.compat.startup.paddle_ort_hook import environment


def execute(args: Annotated[list[str], typer.Argument(metavar="SCRIPT ARGS | -m MODULE ARGS")]) -> NoReturn:
    """Run a program written for paddle.inference, unchanged, on ONNX Runtime."""
    command, env = [sys.executable, *args], os.environ | environment(os.environ)
    if os.name == "posix":  # This process becomes the program, so its signals and exit status are the program's.
        os.execve(sys.executable, command, env)
    signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the program as well.
    sys.exit(subprocess.call(command, env=env))
