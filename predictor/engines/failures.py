"""Retells ONNX Runtime's errors in the model's terms: the Paddle operator, its layer and its operands' sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from converters import runtime
from converters.size_steps import operands_at

# Nodes are named "add #12 layer/Add~7". A failure inside a loop, branch or region names the innermost last.
_NODE = re.compile(r"Name:'(\S+ #[\d/#]*\d[^']*)/[\w.]+~\d+' Status Message:")
_POSITION = re.compile(r"in \S+ (#[\d/#]*\d)")


def explain(error: Exception, feeds: Mapping[str, Any], operand_record: str) -> str:
    shapes = {name: list(feed.shape) for name, feed in feeds.items() if hasattr(feed, "shape")}
    cause = runtime.summary(error)
    if runtime.CHECK_MARK not in str(error) and len(parts := _NODE.split(str(error))) > 1:
        cause = f"in {parts[-2]}, {runtime.summary(Exception(parts[-1]))}"
    text = f"The model failed on inputs {', '.join(f'{name} {shape}' for name, shape in shapes.items())}: {cause}"
    if not operand_record or not (position := _POSITION.match(cause)):
        return text
    layer, operands = operands_at(operand_record, position[1], shapes)
    if not operands:
        return text
    listed = " and ".join(str(shape).replace("None", "?") for shape in operands)
    place = f" follows layer {layer}, and" if layer not in cause else ""
    return f"{text.rstrip('. ')}. That operator{place} was given {listed}."
