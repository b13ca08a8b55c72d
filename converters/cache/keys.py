"""An entry's name: a key for what was asked, and a stamp of the versions that answered."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from pathlib import Path

import onnxruntime as ort

from converters import __file__ as converters_file
from converters import __name__ as converters_name
from converters.lod import lod_of
from converters.options import ConversionOptions, Target
from converters.sources.files import file_digest

Versions = dict[str, str]

_OURS, _RUNTIME, _PADDLE, _CONVERTER = "paddle-ort build", "ONNX Runtime", "paddlepaddle", "paddle2onnx"
_TOOL = re.compile(r"(paddlepaddle|paddle2onnx|onnxruntime|onnx_ir|onnx|numpy|llvmlite)(?:_gpu)?-(.+)\.dist-info")
_START_SECONDS = 60


def cache_key(source_digest: str, options: ConversionOptions, target: Target | None = None) -> str:
    """For what may be used only with the very versions that made it."""
    return entry_name(request_key(source_digest, options, target), installed_versions(options.interpreter))


def entry_name(request: str, versions: Versions) -> str:
    return f"{request}-{hashlib.sha256(repr(sorted(versions.items())).encode()).hexdigest()[:12]}"


def request_key(source_digest: str, options: ConversionOptions, target: Target | None) -> str:
    """What is asked for. It is the same in every environment, so that one without Paddle finds another's entries."""
    digest = hashlib.sha256(repr([source_digest, target, options.rewrite, options.verify, options.free_sizes]).encode())
    for library in (*options.ort_libraries, *options.paddle_libraries):
        digest.update(file_digest(library))
    for sample in options.samples:
        for name, array in sorted(sample.items()):
            digest.update(repr([name, array.dtype.name, array.shape, lod_of(array)]).encode() + array.tobytes())
    if options.lowerings:
        digest.update(pickled_lowerings(options))
    return digest.hexdigest()[:32]


def installed_versions(interpreter: str | None) -> Versions:
    """The worker runs this converter with its interpreter's packages, and this ONNX Runtime runs the result."""
    tools: Versions = {}
    for folder in _import_path(interpreter) if interpreter else sys.path:
        with contextlib.suppress(OSError):
            names = os.listdir(folder)  # noqa: PTH208  (importlib.metadata would cost a fifth of a warm start)
            tools = {found[1]: found[2] for found in map(_TOOL.fullmatch, sorted(names)) if found} | tools
    return {_OURS: _own_source(), _RUNTIME: ort.__version__, **tools}


def objection(made_with: Versions, here: Versions) -> str:
    """Why an entry that was made with other versions will not do here. Empty if it will."""
    names = [_OURS, _RUNTIME]  # The verdict is for these.
    if _PADDLE in here:  # Some answers depend on its release.
        names.append(_PADDLE)
    if _CONVERTER in here:  # Where a model can be converted, other tools get their turn.
        names += here
    for name in names:
        if made_with.get(name) != here[name]:
            return f"it was made with {name} {made_with.get(name, 'absent')}, and this is {here[name]}"
    return ""


def pickled_lowerings(options: ConversionOptions) -> bytes:
    """Users' functions by value, so that the worker needs none of their modules and an edit changes the key."""
    import cloudpickle

    names = {getattr(function, "__module__", None) or "" for function in options.lowerings.values()}
    modules = [
        sys.modules[name] for name in names if name in sys.modules and not name.startswith(f"{converters_name}.")
    ]
    modules = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(dict(sorted(options.lowerings.items())))


@functools.cache
def _own_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(converters_file).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _import_path(interpreter: str) -> list[str]:
    """Only the interpreter can say: it may be a script, and .pth files add folders. Empty if it does not start."""
    import subprocess

    # As for the worker, without the caller's folders.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PADDLE_ORT_EXEC"))}
    command = [interpreter, "-P", "-c", "import os, sys; sys.stdout.buffer.write(os.fsencode(chr(10).join(sys.path)))"]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_START_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return os.fsdecode(done.stdout).splitlines()
