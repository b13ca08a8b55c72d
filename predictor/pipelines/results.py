"""PaddleX's results, as JSON values and as lines for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Result = Any  # One of PaddleX's result classes, which are dicts.
_ABOUT_FILES = ("input_path", "page_index")  # Always null, as PaddleX is given pixels.
_PER_PIXEL = ("pred", "masks", "doctr_img")


def as_json(result: Result) -> dict[str, Any]:
    # PaddleX would copy the image, and visit each pixel of a mask in Python.
    heavy = {key: result[key] for key in ("input_img", *_PER_PIXEL) if key in result}
    result.update(dict.fromkeys(heavy))
    try:
        answer = result.json["res"]
    finally:
        result.update(heavy)
    answer |= {key: [np.asarray(part).tolist() for part in heavy[key]] for key in _PER_PIXEL if key in heavy}
    return {key: value for key, value in answer.items() if key not in _ABOUT_FILES}


def as_lines(answer: dict[str, Any]) -> list[str]:
    """The labels, boxes or text in an answer of `as_json`."""
    for key, describe in _DESCRIBERS.items():
        if key in answer:
            return list(describe(answer)) or ["(nothing found)"]
    return [f"{key}: {_shortened(value)}" for key, value in answer.items()]


def _labels(answer: dict[str, Any]) -> Iterable[str]:
    labels = answer.get("label_names") or answer["class_ids"]
    return (f"{score:.3f}  {label}" for score, label in zip(answer["scores"], labels))


def _boxes(answer: dict[str, Any]) -> Iterable[str]:
    for box in answer["boxes"]:
        score = box.get("score", box.get("det_score"))
        name = box.get("label", box.get("labels", ""))
        yield f"{score:.3f}  {name}  {_whole(box['coordinate']) if 'coordinate' in box else ''}".rstrip()


def _text_boxes(answer: dict[str, Any]) -> Iterable[str]:
    return (f"{score:.3f}  {_whole(points)}" for score, points in zip(answer["dt_scores"], answer["dt_polys"]))


def _class_shares(answer: dict[str, Any]) -> Iterable[str]:
    classes, counts = np.unique(answer["pred"], return_counts=True)
    return (f"{counts[index] / counts.sum():6.1%}  class {classes[index]}" for index in np.argsort(-counts))


def _whole(numbers: Any) -> list[Any]:
    return np.rint(numbers).astype(int).tolist()


def _shortened(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 100 else f"{text[:100]}... (--json has it all)"


# By a key that marks the kind of answer. The first match wins.
_DESCRIBERS: dict[str, Callable[[dict[str, Any]], Iterable[str]]] = {
    "rec_texts": lambda answer: answer["rec_texts"],
    "rec_text": lambda answer: [answer["rec_text"]],
    "parsing_res_list": lambda answer: (block["block_content"] for block in answer["parsing_res_list"]),
    "dt_scores": _text_boxes,
    "boxes": _boxes,
    "class_ids": _labels,
    "pred": _class_shares,
}
