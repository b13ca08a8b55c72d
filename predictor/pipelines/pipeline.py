"""Builds PaddleX's processing for a model or a pipeline file, from local files only."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddlex
from paddlex.inference.common.batch_sampler import ImageBatchSampler
from paddlex.inference.pipelines import BasePipeline
from paddlex.inference.pipelines._parallel import AutoParallelImageSimpleInferencePipeline
from paddlex.utils.cache import CACHE_DIR
from paddlex.utils.config import AttrDict, create_attr_dict

from converters.errors import ConversionError, ModelError
from converters.sources.files import PathLike
from predictor.config.analysis_config import AnalysisConfig
from predictor.errors import DeviceError, InputError, RunError
from predictor.pipelines import decoding, descriptions, results
from predictor.pipelines.paddlex_engine import OpenRunner, Runner, bind, engine_arguments
from predictor.predictor import create_predictor

# With these, a pipeline file would send a model to another engine, or to a remote server.
_ENGINE_KEYS = ("engine", "engine_config", "use_hpip", "hpi_config", "genai_config")
_OUR_ERRORS = (ModelError, ConversionError, DeviceError, InputError, RunError, MemoryError)


class Pipeline:
    """Called with a request, it returns PaddleX's result as JSON values."""

    def __init__(self, path: PathLike, open_runner: OpenRunner) -> None:
        self._max_pixels = decoding.pixel_limit()
        file = descriptions.pipeline_file(path)
        try:
            self._paddlex = _from_file(file, open_runner) if file else _from_model(path, open_runner)
        except _OUR_ERRORS:
            raise
        except Exception as error:
            raise ModelError(f"PaddleX cannot use {path}: {_described(error)}") from error

    def __call__(self, request: Any) -> dict[str, Any]:
        return results.as_json(self.predict(decoding.image_bytes(request)))

    def predict(self, data: bytes) -> results.Result:
        """PaddleX's own result for an image file's bytes."""
        image = decoding.decode(data, self._max_pixels)
        try:
            (result,) = self._paddlex.predict(image)
        except _OUR_ERRORS:
            raise
        except Exception as error:
            height, width, _ = image.shape
            raise RunError(f"PaddleX failed on this {width} x {height} image: {_described(error)}") from error
        return result


def on_predictor(config: AnalysisConfig) -> Runner:
    model = create_predictor(config)
    names = sorted(model.get_input_names())

    def run(x: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(np.asarray, model.run(by_name(names, x))))

    return run


def by_name(names: Sequence[str], arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    if len(names) != len(arrays):
        raise ModelError(
            f"PaddleX prepares {len(arrays)} inputs, but the model takes {list(names)}. "
            f"Check that its {descriptions.MODEL_DESCRIPTION} is its own."
        )
    return dict(zip(sorted(names), arrays))


def _from_model(path: PathLike, open_runner: OpenRunner) -> Any:
    folder, name = descriptions.read_model(path)
    bind(name)
    model = paddlex.create_predictor(name, model_dir=str(folder), **engine_arguments(open_runner))
    if not isinstance(model.batch_sampler, ImageBatchSampler):
        raise ModelError(f"{name} does not take a single image. Give it arrays, through its program file.")
    return model


def _from_file(file: Path, open_runner: OpenRunner) -> Any:
    pipeline = descriptions.read(file)
    known = [
        name for name, kind in BasePipeline.all().items() if issubclass(kind, AutoParallelImageSimpleInferencePipeline)
    ]
    if (wanted := pipeline.get("pipeline_name")) not in known:
        raise ModelError(f"{file} is for {wanted!r}. The pipelines that take an image are {known}.")
    for section in descriptions.sections(pipeline, file):
        for key in _ENGINE_KEYS:
            section.pop(key, None)
        if "model_name" in section:
            try:
                section["model_dir"] = str(_local_model(section, file))
            except (ModelError, OSError) as error:
                section["model_config_error"] = str(error)  # PaddleX raises it, but only if it uses this model.
    create_attr_dict(config := AttrDict(pipeline))  # As PaddleX reads such a file: text such as "None" is a value.
    return paddlex.create_pipeline(config=config, **engine_arguments(open_runner))


def _local_model(section: dict[str, Any], file: Path) -> Path:
    """Given no folder, PaddleX would download the model."""
    name, given = str(section["model_name"]), section.get("model_dir")
    if given in (None, "", "None"):
        places = [file.parent / f"{name}{ending}" for ending in ("", "_infer", "_infer.tar")]
        places.append(Path(CACHE_DIR, "official_models", name))
        found = next((str(place) for place in places if place.exists()), None)
        if found is None:
            raise ModelError(
                f"{name} has no model_dir, and nothing is downloaded. "
                f"Set its model_dir, put it in {places[0]}, or switch its step off."
            )
    else:
        beside = file.parent / Path(str(given)).expanduser()
        found = str(beside if beside.exists() else given)
    folder, _ = descriptions.read_model(found)
    bind(name)
    return folder


def _described(error: Exception) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
