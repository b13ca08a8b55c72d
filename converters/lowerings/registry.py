"""Which operators we convert ourselves, and which we leave to paddle2onnx."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from converters.program import Op

Lowering = Callable[..., Any]
Guard = Callable[[Op], str | None]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
COMPLEX_LOWERINGS: dict[str, Lowering] = {}
STOCK: dict[str, Guard | None] = {}


def lowering(*names: str, complex: bool = False) -> Callable[[F], F]:
    """Registers `function(g, *operands, **attributes)` as the conversion of Paddle operators.

    Operands arrive in Paddle's order: a `Var`, a list of them, or None when absent. The function gets the attributes
    that it names as keywords, and the `Op` itself if it names `op`. It returns the result, or a tuple of the leading
    results; it raises `Decline` with a reason for a use that it cannot express.

    With `complex`, it serves the uses that have a complex operand or result, which are `Complex` pairs.
    """

    def register(function: F) -> F:
        for name in names:
            _claim(name, *([COMPLEX_LOWERINGS] if complex else [LOWERINGS, STOCK]))
            (COMPLEX_LOWERINGS if complex else LOWERINGS)[name] = function
        return function

    return register


def leave_to_paddle2onnx(*names: str, unless: Guard | None = None) -> None:
    """Vouches for paddle2onnx on operators. `unless` gives the reason to refuse a use that it gets wrong."""
    for name in names:
        _claim(name, LOWERINGS, STOCK)
        STOCK[name] = unless


def keywords_for(function: Lowering, op: Op) -> dict[str, Any]:
    available = op.attrs | {"op": op}
    wanted = _keyword_names(function)
    return available if wanted is None else {name: available[name] for name in wanted if name in available}


@functools.cache
def _keyword_names(function: Lowering) -> list[str] | None:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]


def _claim(name: str, *tables: dict[str, Any]) -> None:
    if any(name in table for table in tables):
        raise ValueError(f"{name} already has a conversion")
