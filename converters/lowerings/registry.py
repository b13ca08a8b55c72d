"""Which operators we convert ourselves, and which we leave to paddle2onnx."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from converters.paddle_model.program import Op

Lowering = Callable[..., Any]
Predicate = Callable[[Op], bool]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
COMPLEX_LOWERINGS: dict[str, Lowering] = {}
VOUCHED: dict[str, Predicate] = {}


def lowering(*names: str, complex: bool = False) -> Callable[[F], F]:
    """Registers `function(g, *operands, **attributes)` as the conversion of Paddle operators.

    Operands arrive in Paddle's order: a `Var`, a list of them, or None when absent. The function gets the attributes
    that it names as keywords, the `Op` itself if it names `op`, and `is_legacy` likewise. It returns the result, or a
    tuple of the leading results; it raises `Decline` with a reason for a use that it cannot express.

    With `complex`, it serves the uses that have a complex operand or result, which are `Complex` pairs.
    """

    def register(function: F) -> F:
        table = COMPLEX_LOWERINGS if complex else LOWERINGS
        for name in names:
            if table.setdefault(name, function) is not function:
                raise ValueError(f"{name} already has a lowering")
        return function

    return register


def vouch(*names: str) -> Callable[[Predicate], Predicate]:
    """Leaves to paddle2onnx the uses that the predicate accepts. Its docstring says which, in the manual."""

    def register(predicate: Predicate) -> Predicate:
        VOUCHED.update(dict.fromkeys(names, predicate))
        return predicate

    return register


def is_left_to_paddle2onnx(op: Op) -> bool:
    return op.name in VOUCHED and VOUCHED[op.name](op)


def keywords_for(function: Lowering, op: Op, **extras: Any) -> dict[str, Any]:
    """`extras` go only to a function that names them."""
    available = op.attrs | {"op": op}
    if (wanted := _keyword_names(function)) is None:
        return available
    available |= extras
    return {name: available[name] for name in wanted if name in available}


@functools.cache
def _keyword_names(function: Lowering) -> list[str] | None:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
