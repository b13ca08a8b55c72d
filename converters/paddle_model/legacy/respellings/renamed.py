"""Operators that live on under another name, or with other names for their slots and attributes."""

from __future__ import annotations

import functools
from typing import Any

from paddle.base import core

from converters.paddle_model.legacy.respellings.registry import respelling
from converters.paddle_model.legacy.writing import Tensor, Writer

# The old name: today's name, and today's names for the inputs and attributes that changed.
_RENAMED: dict[str, tuple[str, dict[str, str]]] = {
    "expand": (
        "tile",
        {"expand_times": "repeat_times", "ExpandTimes": "RepeatTimes", "expand_times_tensor": "repeat_times_tensor"},
    ),
    "squeeze": ("squeeze2", {}),
    "unsqueeze": ("unsqueeze2", {}),
    "transpose": ("transpose2", {}),
    "top_k": ("top_k_v2", {}),
    "diag": ("diag_v2", {"Diagonal": "X"}),
    "minus": ("elementwise_sub", {}),
    "fill_zeros_like": ("fill_any_like", {}),
    "fill_zeros_like2": ("fill_any_like", {}),
    "sync_batch_norm": ("batch_norm", {}),
}


def _renamed(kind: str, names: dict[str, str], w: Writer, op: core.OpDesc, **saved: Any) -> dict[str, list[Tensor]]:
    return w.results(kind, **{names.get(name, name): value for name, value in saved.items()})


for _old, _new in _RENAMED.items():
    respelling(_old)(functools.partial(_renamed, *_new))
