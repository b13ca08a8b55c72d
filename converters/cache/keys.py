"""The cache key: everything that shapes a conversion's result."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from pathlib import Path

import onnxruntime as ort

from converters import __file__ as converters_file
from converters import __name__ as converters_name
from converters.options import ConversionOptions, Target
from converters.sources.files import file_digest

_DISTRIBUTIONS = ("paddlepaddle", "paddle2onnx-", "onnx-", "onnx_ir-", "onnxruntime", "numpy-", "llvmlite-")
_START_SECONDS = 60


def cache_key(source_digest: str, options: ConversionOptions, target: Target | None = None) -> str:
    digest = hashlib.sha256()
    settings = [target, options.rewrite, options.verify, options.interpreter]
    digest.update(repr([source_digest, _own_source(), _packages(options.interpreter), settings]).encode())
    for library in (*options.ort_libraries, *options.paddle_libraries):
        digest.update(file_digest(library))
    for sample in options.samples:
        for name, array in sorted(sample.items()):
            digest.update(repr([name, array.dtype.name, array.shape]).encode() + array.tobytes())
    if options.lowerings:
        digest.update(pickled_lowerings(options))
    return digest.hexdigest()[:40]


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
    """The worker runs this converter, whichever its interpreter; and this ONNX Runtime runs the result."""
    digest = hashlib.sha256(ort.__version__.encode())
    for path in sorted(Path(converters_file).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _packages(interpreter: str | None) -> list[str]:
    """The versions of what the worker imports, found without importing it."""
    installed = set()
    for folder in _import_path(interpreter) if interpreter else sys.path:
        with contextlib.suppress(OSError):
            names = os.listdir(folder)  # noqa: PTH208  (importlib.metadata would cost a fifth of a warm start)
            installed |= {name for name in names if name.startswith(_DISTRIBUTIONS) and name.endswith(".dist-info")}
    return sorted(installed)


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
