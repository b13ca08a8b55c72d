"""Keeps a forked child from freeing the sessions and results that it inherits.

A session would wait for ever for its threads, which stayed behind. A result goes back to an arena, whose lock one of
them may have held. Both are held from before the fork, since the child may free them before any hook of ours runs.
"""

from __future__ import annotations

import ctypes
import os
import weakref

import numpy as np

_protected: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_held: list[list[object]] = []  # One entry for each fork in progress.


def protect(item: object) -> None:
    _protected[id(item)] = item
    for held in _held:
        held.append(item)


def protect_result(result: object) -> None:
    while isinstance(result, np.ndarray) and isinstance(result.base, np.ndarray):
        result = result.base  # What users' own views of it will hold.
    if isinstance(result, list):
        for item in result:
            protect_result(item)
    elif not isinstance(result, dict | None):
        protect(result)


def _hold() -> None:
    _held.append(held := [])
    held += [reference() for reference in _protected.valuerefs()]


def _leak() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held[:]))
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_held.pop, after_in_child=_leak)
