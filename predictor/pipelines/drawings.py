"""PaddleX's drawings of its results, in fonts that are on this machine."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
from paddlex.utils import fonts
from paddlex.utils.cache import CACHE_DIR
from PIL import Image

from predictor.errors import RunError
from predictor.pipelines.results import Result

# Those with Chinese come first. Matplotlib brings the last.
_FAMILIES = [
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "WenQuanYi Zen Hei",
    "PingFang SC",
    "Microsoft YaHei",
    "DejaVu Sans",
]


def draw(result: Result) -> dict[str, Image.Image]:
    """By PaddleX's name for each. Most results have one."""
    _use_local_fonts()
    try:
        drawings = result.img
    except Exception as error:
        raise RunError(f"PaddleX cannot draw this result: {type(error).__name__}: {error}") from error
    return {name: Image.fromarray(item) if isinstance(item, np.ndarray) else item for name, item in drawings.items()}


@functools.cache
def _use_local_fonts() -> None:
    """PaddleX downloads a font the first time that it draws with it, unless the font has a path."""
    from matplotlib.font_manager import FontProperties, findfont

    for font in vars(fonts).values():
        if isinstance(font, fonts.Font) and not font._local_path:
            own = Path(CACHE_DIR, "fonts", font._font_name)
            font._local_path = str(own if own.is_file() else findfont(FontProperties(_FAMILIES)))
