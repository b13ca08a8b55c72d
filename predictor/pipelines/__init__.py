"""Image in, answer out: PaddleX's own processing around our engine. Importing this package imports no PaddleX."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.errors import ModelError
from converters.sources.files import PathLike
from predictor.config.analysis_config import AnalysisConfig
from predictor.pipelines.descriptions import MODEL_DESCRIPTION, pipeline_file

if TYPE_CHECKING:
    from predictor.pipelines.pipeline import Pipeline

Configure = Callable[[str], AnalysisConfig]


def require_extra(*more_modules: str) -> None:
    """Imports PaddleX, which takes seconds, or says why it cannot."""
    try:
        for name in ("paddlex", "cv2", *more_modules):
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModelError(f"Images need {error.name}. In paddle-ort's clone, run: pip install '.[paddlex]'") from None
    except ImportError as error:
        raise ModelError(f"PaddleX does not load: {error}. Its OpenCV needs the system's libGL and GLib.") from None
    except OSError as error:
        raise ModelError(f"PaddleX does not load: {error}. Set PADDLE_PDX_CACHE_HOME to a writable folder.") from None


def is_single_model(path: PathLike) -> bool:
    """A model folder with inference.yml, or that file."""
    path = Path(path).expanduser()
    return (path if path.name == MODEL_DESCRIPTION else path / MODEL_DESCRIPTION).is_file()


def is_pipeline(path: PathLike) -> bool:
    """Whether PaddleX has processing for it: a single model, or a pipeline file, or the folder of one."""
    return is_single_model(path) or pipeline_file(path) is not None


def open_pipeline(path: PathLike, configure: Configure = AnalysisConfig) -> Pipeline:
    """`configure` makes each model's config from its path. A pipeline is for one thread at a time."""
    require_extra()
    from predictor.pipelines.pipeline import Pipeline, on_predictor

    return Pipeline(path, lambda model: on_predictor(configure(model)))


def handler_factory(path: PathLike) -> Callable[[], Callable[[Any], Any]]:
    """For the server, which calls the result once for each worker."""
    require_extra()
    return functools.partial(open_pipeline, path)
