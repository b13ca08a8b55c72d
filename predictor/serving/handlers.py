"""Finds the factory that `MODULE:FACTORY` or `FILE.py:FACTORY` names."""

from __future__ import annotations

import importlib
import operator
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from converters.errors import ModelError
from predictor.serving.runner import Factory
from predictor.serving.watching import WatchedFiles


def import_factory(reference: str, folders: Sequence[Path], watched: WatchedFiles) -> Factory:
    """A file in one of `folders` is read afresh, so that a reload sees its changes. Any other module is imported."""
    module_name, _, attribute = reference.rpartition(":")
    if not module_name:
        raise ModelError(f"Write a handler as MODULE:FACTORY, such as handler:create, not {reference!r}.")
    relative = Path(module_name if module_name.endswith(".py") else f"{module_name}.py").expanduser()
    file = next((folder / relative for folder in folders if (folder / relative).is_file()), None)
    home = str(file.parent if file else folders[0])
    if home not in sys.path:  # For the modules beside it.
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


def _executed(file: Path, watched: WatchedFiles) -> types.ModuleType:
    """Named by its path, since every model of a repository may have a handler.py."""
    watched.add(file)
    module = sys.modules[str(file)] = types.ModuleType(str(file))
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
