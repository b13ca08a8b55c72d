"""The job that serves runs on native Paddle, for a model that does not convert."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from converters import runtime
from converters.lod import lod_of
from converters.options import Feeds
from converters.paddle_model import native
from converters.paddle_model.opening import PaddleModel, open_model
from converters.sources.files import PaddleSource
from converters.worker.channel import Channel

# Their kernels skip work when the output already exists, so a second run gives stale values.
_STALE_ON_REUSE = (b"index_put", b"index_add", b"index_elementwise_put")


def serve_job(
    channel: Channel, source: PaddleSource, threads: int, libraries: Sequence[Path], calls: Sequence[native.ConfigCall]
) -> None:
    """Answers with the signature, then each ("run", feeds) or ("shrink",), until the parent stops the worker."""
    native.load_libraries(libraries)
    with open_model(source) as model:
        channel.serve(_Engine(model, threads, calls), (os.getpid(), model.signature()))


class _Engine:
    def __init__(self, model: PaddleModel, threads: int, calls: Sequence[native.ConfigCall]) -> None:
        self._model, self._threads, self._calls = model, threads, calls
        program = model.program_path.read_bytes()
        self._reusable = not any(name in program for name in _STALE_ON_REUSE)
        self._predictor = self._create()
        self._spent = False
        self._with_lod: set[str] = set()

    def _create(self) -> Any:
        try:
            return native.create_native(self._model.program_path, self._model.params_path, self._threads, self._calls)
        except Exception as error:
            raise RuntimeError(runtime.summary(error)) from None

    def run(self, feeds: Feeds) -> list[Any]:
        with_lod = {name for name, feed in feeds.items() if lod_of(feed)}
        if self._spent or self._with_lod - with_lod:  # Results would keep the LoD of the run before.
            self._predictor = self._create()
        self._with_lod = with_lod
        self._spent = True  # Stays so after a failure, which can leave Paddle's state half written.
        try:
            outputs = native.run_native(self._predictor, feeds)
        except Exception as error:
            raise RuntimeError(runtime.summary(error)) from None
        self._spent = not self._reusable
        return outputs

    def shrink(self) -> None:
        self._predictor, self._spent = None, True  # Its own try_shrink_memory frees next to nothing.
        runtime.trim_heap()
