"""exec."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from converters.sources.files import read_head
from predictor.compat.startup import paddle_ort_hook
from predictor.errors import InputError
from predictor.settings import PRECISION_VARIABLE, cpu_precisions_named, environment
from predictor.tensors.recordings import make_top_folder

# Our options end where the program starts. Every later argument, even `--help` or `--`, is the program's.
CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}
Plans = Annotated[
    list[Path] | None,
    typer.Option("--plan", help="A tuning plan, or a folder of them; each model takes its own. May be repeated."),
]


def execute(
    program: Annotated[list[str], typer.Argument(metavar="COMMAND | SCRIPT | -m MODULE [ARGS]")],
    threads: Annotated[int | None, typer.Option(min=0, help="Threads for each run; 0 is one for each core.")] = None,
    precision: Annotated[str | None, typer.Option(help="On the CPU: fp32, or int16, which is faster.")] = None,
    no_fallback: Annotated[bool, typer.Option("--no-fallback", help="Fail rather than run on native Paddle.")] = False,
    plans: Plans = None,
    record: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep each model's real inputs here.")] = None,
    log: Annotated[bool, typer.Option("--log", help="Print a line for each model, with what runs it.")] = False,
) -> NoReturn:
    """Run a program written for paddle.inference, unchanged, on ONNX Runtime."""
    # Paths are made absolute, since the program may change its folder.
    plan_paths = [str(Path(path).expanduser().absolute()) for path in plans or environment.plan_paths()]
    record_folder = record or os.environ.get(environment.RECORD_VARIABLE)
    chosen = {
        environment.THREADS_VARIABLE: "" if threads is None else str(threads),
        PRECISION_VARIABLE: precision,
        environment.NO_FALLBACK_VARIABLE: "1" if no_fallback else "",
        environment.PLAN_VARIABLE: os.pathsep.join(plan_paths),
        environment.RECORD_VARIABLE: str(Path(record_folder).expanduser().absolute()) if record_folder else "",
        environment.LOG_VARIABLE: "1" if log else "",
    }
    os.environ.update({name: value for name, value in chosen.items() if value})
    command = _command(program)
    _check_environment()
    _become(command)


def _check_environment() -> None:
    """Now, rather than inside a program that may swallow the error, or start again and again."""
    environment.threads_wanted()
    cpu_precisions_named(os.environ.get(PRECISION_VARIABLE) or "fp32")
    environment.is_on(environment.NO_FALLBACK_VARIABLE)
    environment.is_on(environment.LOG_VARIABLE)
    environment.plans_by_digest(environment.plan_paths())
    if folder := os.environ.get(environment.RECORD_VARIABLE):
        make_top_folder(Path(folder))


def _command(program: list[str]) -> list[str]:
    first, *rest = program
    path = Path(first)
    if first.startswith("-"):  # Python's own options, such as -m.
        return [sys.executable, *program]
    if path.is_file():
        return [str(path.absolute()), *rest] if _is_no_python_script(path) else [sys.executable, *program]
    if found := shutil.which(first, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])):
        return [found, *rest]
    if path.is_dir():
        return [sys.executable, *program]
    raise InputError(f"{first} is neither a file nor an installed command. For a module, write `-m {first}`.")


def _is_no_python_script(path: Path) -> bool:
    """A Python script gets our interpreter, whichever its first line names."""
    if path.suffix.lower() in (".py", ".pyw", ".pyc", ".pyz", ".zip"):
        return False
    head = read_head(path)
    if head.startswith(b"#!"):
        return b"python" not in head.splitlines()[0]
    return b"\0" in head  # A compiled program.


def _become(command: list[str]) -> NoReturn:
    env = os.environ | paddle_ort_hook.environment(os.environ)
    # As if this environment were activated, for a program that itself starts `python`.
    if (scripts := sysconfig.get_path("scripts")) not in os.get_exec_path():
        env["PATH"] = os.pathsep.join([scripts, *os.get_exec_path()])
    if os.name == "posix":  # This process becomes the program, so its signals and exit status are the program's.
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(command[0], command, env)
    signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the program as well.
    sys.exit(subprocess.call(command, env=env))
