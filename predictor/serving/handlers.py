"""Finds the factory that `MODULE:FACTORY` or `FILE.py:FACTORY` names."""

from __future__ import annotations

import importlib
import operator
import os
import sys
import types
from pathlib import Path

from converters.errors import ModelError
from predictor.serving.runner import Factory
from predictor.serving.watching import WatchedFiles

_model_folders: set[str] = set()  # Those that are on the import path.


def import_factory(reference: str, folder: Path | None, watched: WatchedFiles) -> Factory:
    """A file in the model's `folder`, or else in the current one, is read afresh. Any other module is imported."""
    module_name, _, attribute = reference.rpartition(":")
    if not module_name:
        raise ModelError(f"Write a handler as MODULE:FACTORY, such as handler:create, not {reference!r}.")
    relative = Path(module_name if module_name.endswith(".py") else f"{module_name}.py").expanduser()
    folders = [folder, folder.parent] if folder else [Path.cwd()]
    file = next((path / relative for path in folders if (path / relative).is_file()), None)
    home = str(file.parent if file else folders[0])
    if folder:
        _prefer(home)
    elif home not in sys.path:  # For the modules beside it.
        sys.path.append(home)
    importlib.invalidate_caches()
    try:
        module = _executed(file, watched) if file else importlib.import_module(module_name)
        factory = operator.attrgetter(attribute)(module)
    except (Exception, SystemExit) as error:
        raise ModelError(f"Cannot import the handler {reference}: {type(error).__name__}: {error}") from error
    if not callable(factory):
        raise ModelError(f"{reference} must be a function or class that makes a handler, not {type(factory).__name__}.")
    return factory


def _prefer(home: str) -> None:
    """Each model may have a utils.py of its own. Handlers that are running keep the modules that they imported."""
    _model_folders.add(home)
    for name, module in sys.modules.copy().items():
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if str(file).startswith(tuple(f"{path}{os.sep}{name.partition('.')[0]}" for path in _model_folders)):
            del sys.modules[name]
    sys.path[:] = [*(path for path in sys.path if path not in _model_folders), home, *(_model_folders - {home})]


def _executed(file: Path, watched: WatchedFiles) -> types.ModuleType:
    """Named by its path, since every model of a repository may have a handler.py."""
    watched.add(file)
    module = sys.modules[str(file)] = types.ModuleType(str(file))
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
