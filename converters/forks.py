"""Keeps a forked child from freeing the sessions that it inherits.

Their threads stayed behind, and freeing one would wait for them for ever. The sessions are held from before the fork,
since the child may collect garbage before any hook of ours runs in it.
"""

from __future__ import annotations

import ctypes
import os
import weakref

_sessions: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_held: list[list[object]] = []  # One entry for each fork in progress.


def protect(session: object) -> None:
    _sessions[id(session)] = session


def _hold() -> None:
    _held.append([reference() for reference in _sessions.valuerefs()])


def _leak() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held[:]))
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_held.pop, after_in_child=_leak)
