"""The table from each old operator to the function that writes it in today's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Respelling = Callable[..., Any]
F = TypeVar("F", bound=Respelling)

RESPELLINGS: dict[str, Respelling] = {}


def respelling(*names: str) -> Callable[[F], F]:
    """Registers `function(w, **slots_and_attributes)`, where `w` is a `Writer`.

    The function gets the input slots and attributes that it names, by their saved names; its defaults serve files
    that lack one. A slot is a `Tensor`, or a list of them if it is annotated so. It may also name `op`, the saved
    operator. It returns "Out", or a dict by output slot.
    """

    def register(function: F) -> F:
        RESPELLINGS.update(dict.fromkeys(names, function))
        return function

    return register
