"""Hands our kernels to NVIDIA's driver, which compiles them for the GPU and keeps the result in its own cache."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from converters.errors import KernelsRefusedError
from converters.runtime import control
from predictor.engines.gpu.driver import processor_count
from predictor.settings.cores import available_cores
from predictor.tensors import cuda_calls


class LoadedKernels:
    """`words` are a run's control words. They hold only while this object lives."""

    def __init__(self, ptx: Sequence[str], device: int) -> None:
        self._device = device
        self._modules: list[ctypes.c_void_p] = []
        weakref.finalize(self, _unload, self._modules, device).atexit = False
        with ThreadPoolExecutor(available_cores()) as pool:
            handles = list(pool.map(self._load, ptx))
        launcher = ctypes.cast(cuda_calls.driver().cuLaunchKernel, ctypes.c_void_p).value or 0
        self.words = np.append(control.control_words(processor_count(device)), [launcher, *handles])

    def _load(self, text: str) -> int:
        driver, module, kernel = cuda_calls.driver(), ctypes.c_void_p(), ctypes.c_void_p()
        with cuda_calls.using(self._device):
            if not (status := driver.cuModuleLoadData(ctypes.byref(module), text.encode())):
                self._modules.append(module)
                status = driver.cuModuleGetFunction(ctypes.byref(kernel), module, control.GPU_ENTRY.encode())
        if not kernel.value:
            raise KernelsRefusedError(f"NVIDIA's driver does not compile them (CUDA error {status})")
        return kernel.value


def _unload(modules: list[ctypes.c_void_p], device: int) -> None:
    with cuda_calls.using(device):
        for module in modules:
            cuda_calls.driver().cuModuleUnload(module)
