"""The inputs that PaddleX prepares for a model from images."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from converters.options import Feeds
from predictor.errors import InputError, RunCancelledError
from predictor.pipelines.pipeline import Pipeline, by_name
from predictor.tensors.specs import TensorSpec


def from_images(model: str, files: Sequence[Path], inputs: Sequence[TensorSpec]) -> list[Feeds]:
    """The model is never run, so it need not convert."""
    samples: list[Feeds] = []

    def keep(x: Sequence[np.ndarray]) -> NoReturn:
        feeds = by_name([spec.name for spec in inputs if spec.required], x)
        samples.append({name: np.ascontiguousarray(array) for name, array in feeds.items()})
        raise RunCancelledError

    pipeline = Pipeline(model, lambda _: keep)
    for file in files:
        try:
            with contextlib.suppress(RunCancelledError):
                pipeline.predict(file.read_bytes())
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    return samples
