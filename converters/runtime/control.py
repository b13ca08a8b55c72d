"""Loads a model's kernels, and tells them what a run needs, through an input that they read while they work."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from converters.errors import KernelsRefusedError
from converters.runtime.memory_files import memory_descriptor

DOMAIN, OP_TYPE = "paddle_ort", "Region"
CONTROL_INPUT = "paddle_ort.control"
# Its words. SHRINK halves the planner's limits that often, so that small inputs go the way of large ones.
# From FIRST_LAYER on, each layer has two words, if IS_PROFILED or if the kernels are switchable.
CANCELLED, THREADS, SHRINK, IS_PROFILED, FIRST_LAYER = range(5)
TIMER, FORM, LAYER_WORDS = range(3)  # FORM is a place in CPU_PRECISIONS.
# On a GPU, THREADS counts its processors. Then come the address of the driver's launch, and each kernel's handle.
LAUNCHER, FIRST_KERNEL = FIRST_LAYER, FIRST_LAYER + 1
GPU_ENTRY = "paddle_ort_layer"  # The one kernel in each piece of PTX.

_loads = itertools.count(1)


def register_kernels(options: ort.SessionOptions, library: bytes) -> None:
    """From memory, so that a model given as bytes leaves nothing on the disk."""
    try:
        with os.fdopen(memory_descriptor(), "wb") as file:
            file.write(library)
            file.flush()
            # The loader knows a library by its path, and descriptors are used again. So each load spells it anew.
            detour = f"{next(_loads):b}".replace("0", "./").replace("1", "../fd/")
            options.register_custom_ops_library(f"/proc/self/fd/{detour}{file.fileno()}")
    except Exception as error:
        raise KernelsRefusedError(f"this system does not let a process load code from memory ({error})") from None


def control_words(threads: int, shrink: int = 0, timers: int = 0, forms: Sequence[int] = ()) -> np.ndarray:
    words = np.zeros(FIRST_LAYER + max(timers, len(forms)) * LAYER_WORDS, np.int64)
    words[FIRST_LAYER + FORM :: LAYER_WORDS][: len(forms)] = forms
    words[THREADS], words[SHRINK], words[IS_PROFILED] = threads, shrink, timers > 0
    return words


def timers_of(words: np.ndarray) -> np.ndarray:
    return words[FIRST_LAYER + TIMER :: LAYER_WORDS]
