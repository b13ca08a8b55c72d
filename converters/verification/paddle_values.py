"""What Paddle computes from one set of inputs. Its runs are most of a first load, so one serves every comparison."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from converters.options import Feeds
from converters.paddle_model.program import TensorType, Value
from converters.verification.engines import Reference
from converters.verification.ort_runner import RunFailed


class PaddleValues:
    """Starts Paddle in the background. `watched` are the inner values that may be asked for."""

    def __init__(self, paddle: Reference, feeds: Feeds, watched: Sequence[Value]) -> None:
        self._paddle, self._feeds, self._watched = paddle, feeds, watched
        self._early = watched if paddle.shows_values_with_outputs else ()
        self._started = paddle.start(feeds, self._early)
        self._outputs: list[np.ndarray] | None = None
        self._inside: tuple[list[np.ndarray], dict[Value, np.ndarray]] | None = None

    def cancel(self) -> None:
        if self._started:
            self._started.cancel()

    def outputs(self) -> list[np.ndarray]:
        if self._outputs is not None:
            return self._outputs
        if not self._early:
            self._outputs = self._paddle.run(self._feeds, started=self._started)
            return self._outputs
        with contextlib.suppress(RunFailed):  # Perhaps only for showing its values.
            self._inside = _split(self._paddle.run(self._feeds, self._early, self._started), self._early)
        self._outputs = self._inside[0] if self._inside else self._paddle.run(self._feeds)
        return self._outputs

    def with_inner(self, inner: Sequence[Value]) -> list[np.ndarray]:
        """The outputs, then the values of `inner`, all from one run."""
        self.outputs()
        if self._inside is None or not self._inside[1].keys() >= set(inner):
            wanted = list(dict.fromkeys([*self._watched, *inner]))
            self._inside = _split(self._paddle.run(self._feeds, wanted), wanted)
        outputs, known = self._inside
        return [*outputs, *(known[value] for value in inner)]


def as_declared(array: np.ndarray, value: Value) -> np.ndarray:
    """Old programs declare [1] for what is 0-D inside Paddle, and the graph follows the declaration."""
    assert isinstance(value.type, TensorType)
    return array.reshape([1] * value.type.rank) if array.size == 1 else array


def _split(arrays: list[np.ndarray], inner: Sequence[Value]) -> tuple[list[np.ndarray], dict[Value, np.ndarray]]:
    count = len(arrays) - len(inner)
    return arrays[:count], dict(zip(inner, arrays[count:]))
