"""Hands a tensor to another library through DLPack, and learns when that library lets go of it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_DESCRIPTION_BYTES = 48  # A DLTensor. In a capsule, its owner and the owner's deleter follow it.
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def lend(capsule: Any, on_return: Callable[[], None]) -> Any:
    """A capsule of the same tensor. When its consumer is done, `on_return` is called, and only then is it freed.

    The new capsule's owner is an empty NumPy array, since NumPy's deleter is safe in any thread and at exit.
    """
    owner = np.empty(0)
    lent = owner.__dlpack__()
    ctypes.memmove(_address(lent, b"dltensor"), _address(capsule, b"dltensor"), _DESCRIPTION_BYTES)
    weakref.finalize(owner, lambda held: on_return(), capsule).atexit = False
    return lent
