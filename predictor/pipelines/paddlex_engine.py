"""Our engine as one of PaddleX's, so that it builds its processing as usual and never imports Paddle."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from paddlex.inference.models import bindings
from paddlex.inference.models.engines import RunnerEngine

from converters.errors import ModelError

ENGINE = "paddle_ort"
# Takes a model's inputs in the alphabetical order of their names, and returns its outputs.
Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
OpenRunner = Callable[[str], Runner]

logging.getLogger("paddlex").setLevel(logging.WARNING)


class _Engine(RunnerEngine):
    """Defining the class registers it."""

    entities = name = ENGINE

    def build_runner(self, *, model_dir: Path, engine_config: dict[str, Any], **_: Any) -> Runner:
        return engine_config["open_runner"](str(model_dir))

    def validate_runner(self, runner: Runner) -> None:
        """PaddleX only calls a runner, so any function will do."""


def engine_arguments(open_runner: OpenRunner) -> dict[str, Any]:
    """For PaddleX's `create_predictor` and `create_pipeline`."""
    return {"engine": ENGINE, "engine_config": {"open_runner": open_runner}}


def bind(model_name: str) -> None:
    """Gives the model, on our engine, the processing that it has on Paddle Inference."""
    binding = bindings.try_get_binding(model_name, "paddle_static")
    if binding is None:
        raise ModelError(f"PaddleX has no processing for an exported model named {model_name!r}. Check the name.")
    bindings.register_predictor_binding_map(binding.predictor, {ENGINE: model_name})
