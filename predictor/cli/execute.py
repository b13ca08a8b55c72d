"""exec."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import Annotated, NoReturn

import typer

from predictor.compat.startup.paddle_ort_hook import environment
from predictor.errors import InputError
from predictor.settings import PRECISION_VARIABLE, cpu_precisions_named


def execute(
    args: Annotated[list[str], typer.Argument(metavar="[--precision int16] SCRIPT ARGS | -m MODULE ARGS")],
) -> NoReturn:
    """Run a program written for paddle.inference, unchanged, on ONNX Runtime."""
    env = os.environ | environment(os.environ)
    if args[0].startswith("--precision="):
        args = [*args[0].split("=", 1), *args[1:]]
    if args[0] == "--precision":
        if not args[2:]:
            raise InputError("--precision takes fp32 or int16, and then the program to run.")
        cpu_precisions_named(args[1])
        env[PRECISION_VARIABLE], args = args[1], args[2:]
    command = [sys.executable, *args]
    if os.name == "posix":  # This process becomes the program, so its signals and exit status are the program's.
        os.execve(sys.executable, command, env)
    signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the program as well.
    sys.exit(subprocess.call(command, env=env))
