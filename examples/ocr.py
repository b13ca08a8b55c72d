"""From an image of level text to its lines, with PP-OCR's detector and recogniser.

python examples/ocr.py IMAGE DET_MODEL REC_MODEL CHARACTER_LIST
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from predictor import AnalysisConfig, create_predictor

image = Image.open(sys.argv[1]).convert("RGB")
detector, recognizer = (create_predictor(AnalysisConfig(folder)) for folder in sys.argv[2:4])
characters = ["", *Path(sys.argv[4]).read_text("utf-8").splitlines(), " "]


def as_input(picture: Image.Image) -> np.ndarray:
    return (np.asarray(picture, "float32")[..., ::-1] / 127.5 - 1).transpose(2, 0, 1)[None]


def spans(marked: np.ndarray) -> np.ndarray:
    """The start and end of each run of True."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)


page = image.resize([max(32, round(size / 32) * 32) for size in image.size])
is_text = detector.run([as_input(page)])[0][0, 0] > 0.3
for top, bottom in spans(is_text.any(axis=1)):
    columns, margin = np.flatnonzero(is_text[top:bottom].any(axis=0)), bottom - top  # The map marks only a line's core.
    box = np.clip(
        [columns[0] - margin, top - margin * 0.7, columns[-1] + margin, bottom + margin * 0.7], 0, page.size * 2
    )
    line = page.crop(tuple(box))
    best = recognizer.run([as_input(line.resize((max(48, 48 * line.width // line.height), 48)))])[0][0].argmax(axis=-1)
    print("".join(characters[index] for index in best[np.diff(best, prepend=0) != 0]))
