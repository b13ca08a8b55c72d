"""The sizes of each Paddle operator's operands, recorded as steps of arithmetic on the inputs' sizes.

ONNX Runtime names only the node that failed. With these, an error can say what that operator was given.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Mapping, Sequence

# ONNX metadata, and only a hint: {"steps": [[function, *operands], ...], "shapes": [[step, ...], ...],
# "operators": {position: [nearest layer, shape, ...]}}. Steps and shapes are named by their places.
OPERANDS_KEY = "paddle_ort.operands"

FUNCTIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "sum": int,
    "floor": lambda size, divisor: size // divisor if divisor else 0,
    "maximum": max,
    "minimum": min,
    "broadcast": lambda *sizes: max(sizes) if all(sizes) else 0,
    "is_negative": lambda size: int(size < 0),
    "is_zero": lambda size: int(size == 0),
}


def operands_at(record: str, position: str, inputs: Mapping[str, Sequence[int]]) -> tuple[str, list[list[int | None]]]:
    """The operator's nearest layer, and its operands' shapes. A size that depends on data is None."""
    table = json.loads(record)
    values: list[int | None] = []
    for function, *operands in table["steps"]:
        if function == "number":
            values.append(operands[0])
        elif function == "input":
            values.append(dict(enumerate(inputs.get(operands[0], ()))).get(operands[1]))
        else:
            given = [values[place] for place in operands]
            values.append(FUNCTIONS[function](*given) if function in FUNCTIONS and None not in given else None)
    layer, *shapes = table["operators"].get(position, [""])
    return layer, [[values[step] for step in table["shapes"][shape]] for shape in shapes]
