"""Copies inputs into page-locked memory, which a GPU reads by itself.

From any other memory, CUDA's driver first makes a second copy. Results stay out of this memory, as a forked child would
share it rather than inherit it.
"""

from __future__ import annotations

import collections
import ctypes
import threading
import weakref

import numpy as np

from converters.runtime import forks
from predictor.tensors import cuda_calls

_WORTHWHILE_BYTES = range(2**18, 2**28 + 1)
_FOR_ANY_DEVICE = 1


class _Block:
    def __init__(self, address: int, size: int, device: int) -> None:
        self.address, self.size = address, size
        weakref.finalize(self, _free, address, device).atexit = False
        forks.protect(self)


def _free(address: int, device: int) -> None:
    with cuda_calls.using(device):
        cuda_calls.runtime().cudaFreeHost(ctypes.c_void_p(address))


class _Loan:
    """What an array and all its views keep alive."""

    def __init__(self, block: _Block, spare: collections.deque[_Block], like: np.ndarray) -> None:
        self._block, self._spare = block, spare
        self.__array_interface__ = {
            "version": 3,
            "typestr": like.dtype.str,
            "shape": like.shape,
            "data": (block.address, False),
        }

    def __del__(self) -> None:
        self._spare.append(self._block)


class PinnedCopies:
    """For one input. Locking memory is slow, so two blocks take turns: one is fed while the other is still held."""

    def __init__(self, device: int) -> None:
        self._device, self._lock = device, threading.Lock()
        self.release()

    def release(self) -> None:
        """A block that is in use goes with its array."""
        with self._lock:
            self._spare: collections.deque[_Block] = collections.deque()
            self._unmade = 2

    def copy(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes not in _WORTHWHILE_BYTES or array.dtype.kind not in "biuf":
            return array.copy()
        with self._lock:
            block, spare = self._take(array.nbytes), self._spare
        if block is None:
            return array.copy()
        pinned = np.asarray(_Loan(block, spare, array))
        np.copyto(pinned, array)
        return pinned

    def _take(self, size: int) -> _Block | None:
        if self._spare:
            if (block := self._spare.pop()).size >= size:
                return block
            self._unmade += 1
        if not self._unmade:
            return None
        address, size = ctypes.c_void_p(), 1 << (size - 1).bit_length()
        with cuda_calls.using(self._device):
            if cuda_calls.runtime().cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _FOR_ANY_DEVICE):
                cuda_calls.runtime().cudaGetLastError()  # Or ONNX Runtime would take the failure for its own.
                return None
        self._unmade -= 1
        return _Block(address.value or 0, size, self._device)
