"""What one worker thread runs: a clone of the model, a handler, or both."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from converters.errors import ChildDiedError, ModelError
from converters.options import Feeds
from predictor.cancellation import Cancellation
from predictor.errors import InputError, OutOfMemoryError, RunError
from predictor.predictor import ONNXRuntimePredictor
from predictor.serving import bounded_json, tensors
from predictor.serving.calls import Call
from predictor.serving.protocol import Limits, RequestError
from predictor.sharing import Borrower, SharedEngines

Factory = Callable[[], Callable[[Any], Any]]
_NO_MEMORY = re.compile(r"Failed to allocate|bad_alloc")
_DEVICE_FAULT = re.compile(r"\b(CUDA|CUDNN|CUBLAS) (failure|error)|EP_FAIL|ENGINE_ERROR")


class Runner:
    """Made on the thread that uses it. `sample` is an input that the model is known to take."""

    def __init__(
        self,
        model: ONNXRuntimePredictor | None,
        sample: Feeds | None,
        factory: Factory | None,
        shared: SharedEngines,
        limits: Limits,
    ) -> None:
        self._model, self._sample, self._limits = model and model.clone(), sample, limits
        self._borrower = Borrower(shared)
        self._handler = factory() if factory else None
        if factory and not callable(self._handler):
            raise ModelError(f"A handler's factory must return a callable, not {type(self._handler).__name__}.")

    def run(self, call: Call, cancellation: Cancellation) -> list[np.ndarray]:
        if not call.is_for_handler:
            assert self._model is not None
            return self._model.run(call.feeds, call.outputs, cancellation=cancellation)
        assert self._handler is not None
        self._borrower.begin(cancellation)
        (elements,), answers, size = call.feeds.values(), [], 0
        for element in elements.flat:
            if cancellation.reason:
                raise cancellation.reason
            answers.append(_as_json(self._handler(bounded_json.loads(element) if call.is_json else element)))
            self._limits.check_response(size := size + len(answers[-1]))
        return [tensors.strings(answers, elements.shape)]

    def works(self) -> bool:
        """Whether the model still runs on its sample."""
        try:
            if self._model and self._sample:
                self._model.run(self._sample)
        except Exception:
            return False
        return True

    def shrink(self) -> None:
        for engine in self._borrower.shared.engines:
            engine.shrink(0, lambda: None)

    def close(self) -> None:
        self._model = None
        if self._handler:
            self._handler = None
            gc.collect()  # A handler's objects often refer to each other, and they hold its models.


def status_for(error: BaseException, call: Call) -> int:
    """Whose fault a failed call was, as far as the error itself can tell."""
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, InputError):
        return 400
    if isinstance(error, MemoryError | OutOfMemoryError):
        return 503
    if not isinstance(error, RunError):
        return 500
    cause = error.__context__
    if isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)):
        return 503
    if isinstance(cause, OSError | ChildDiedError) or _DEVICE_FAULT.search(str(cause)):
        return 500
    return 500 if call.is_for_handler else 400  # A handler makes its models' inputs itself.


def _as_json(value: Any) -> bytes:
    return orjson.dumps(value, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
