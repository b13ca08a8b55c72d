"""Gathers a region's weights into the one tensor that its node is given."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from converters.converted import aligned_buffer
from converters.kernels.language import FLOAT_BYTES, LINE_BYTES, round_up


class Constants:
    def __init__(self) -> None:
        self._arrays: list[tuple[int, np.ndarray]] = []
        self._size = 0

    def add(self, arrays: Sequence[np.ndarray]) -> int:
        """Where they start."""
        start = self._size
        for array in arrays:
            self._arrays.append((self._size, array))
            self._size += round_up(array.nbytes, LINE_BYTES)
        return start

    def gathered(self) -> np.ndarray:
        whole = np.frombuffer(aligned_buffer(self._size + LINE_BYTES), np.float32)
        while self._arrays:  # So that the weights are not all held twice.
            start, array = self._arrays.pop()
            whole[start // FLOAT_BYTES :][: array.size] = array.ravel()
        return whole
