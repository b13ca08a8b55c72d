"""Registers checks by operator name, and puts them in front of an operator."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from converters.errors import Decline
from converters.graph.builder import Builder, Complex, Var
from converters.graph.checks import failing_if
from converters.lowerings.registry import keywords_for
from converters.paddle_model.program import Op


class Check(NamedTuple):
    # Booleans; the run fails if any is true. Each of a list is checked apart, so that each can move to an input.
    faults: Var | list[Var]
    on: Var | Sequence[Var]  # The operands that carry the check. For a constant, the first operand that is not.
    reason: str


Checks = Iterator[Check]
F = TypeVar("F", bound=Callable[..., Checks])

EVERY_OPERATOR = "*"
CHECKS: dict[str, list[Callable[..., Checks]]] = collections.defaultdict(list)


def checks(*names: str) -> Callable[[F], F]:
    """Registers a generator of `Check`s, which is called like a lowering. An operator may have several.

    It may also name `is_legacy`, since Paddle runs a .pdmodel by other rules. A complex operand comes as its
    real part.
    """

    def register(function: F) -> F:
        for name in names:
            CHECKS[name].append(function)
        return function

    return register


def checked_operands(g: Builder, op: Op, operands: list[Any], is_legacy: bool) -> list[Any]:
    """The operands, made to fail the run first if they do not suit the operator."""
    plain = _mapped(operands, lambda x: x.real if isinstance(x, Complex) else x)
    variables = [x for x in _leaves(plain) if x.const is None]
    pending: dict[Var, list[Check]] = collections.defaultdict(list)
    for function in (*CHECKS[EVERY_OPERATOR], *CHECKS.get(op.name, ())):
        for check in function(g, *plain, **keywords_for(function, op, is_legacy=is_legacy)):
            if any(faults.const is not None and faults.const.any() for faults in _leaves(check.faults)):
                raise Decline(check.reason)
            for x in dict.fromkeys(x for x in _leaves(check.on) if x.const is None) or variables[:1]:
                pending[x].append(check)

    def guarded(x: Var, carrier: Var) -> Var:
        for check in pending.get(carrier, ()):
            for faults in _leaves(check.faults):
                x = failing_if(g, faults, x, check.reason)
        return x

    def guarded_number(x: Var | Complex) -> Var | Complex:
        return Complex(guarded(x.real, x.real), guarded(x.imag, x.real)) if isinstance(x, Complex) else guarded(x, x)

    return _mapped(operands, guarded_number)


def _mapped(item: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(item, list):
        return [_mapped(inner, function) for inner in item]
    return None if item is None else function(item)


def _leaves(item: Any) -> Iterator[Var]:
    if isinstance(item, list | tuple):
        for inner in item:
            yield from _leaves(inner)
    elif item is not None:
        yield item
