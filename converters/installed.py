"""What this installation lacks for each kind of work, in words. Empty if it lacks nothing."""

from __future__ import annotations

import importlib.util
from importlib.machinery import PathFinder

from converters.options import ConversionOptions, Target


def lacking_to_cache() -> str:
    return _listed(_absent("filelock", "platformdirs"))


def lacking_to_run_paddle(options: ConversionOptions) -> str:
    return _lacking_in_worker(options, "paddle")


def lacking_to_convert(options: ConversionOptions) -> str:
    return _lacking_in_worker(options, "paddle", "paddle2onnx", "onnx", "onnx_ir")


def lacking_to_specialise(options: ConversionOptions, target: Target) -> str:
    for_kernels = ("llvmlite", "elftools") if target.instruction_set else ()
    return _lacking_in_worker(options, "onnx", "onnx_ir", *for_kernels)


def _lacking_in_worker(options: ConversionOptions, *modules: str) -> str:
    """Another interpreter speaks for itself, once it is started."""
    import tempfile

    if not options.interpreter and (absent := _absent(*modules, "psutil")):
        return _listed(absent)
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        return "a temporary folder that can be written (see TMPDIR)"
    return ""


def _absent(*modules: str) -> list[str]:
    # Under `paddle-ort exec` there is always a module `paddle`, so only the import path can tell.
    return [name for name in modules if not (PathFinder if name == "paddle" else importlib.util).find_spec(name)]


def _listed(modules: list[str]) -> str:
    packages = {"paddle": "paddlepaddle", "onnx_ir": "onnx-ir", "elftools": "pyelftools"}
    return ", ".join(packages.get(name, name) for name in modules)
