"""The elementwise work that a layer does on each result before it stores it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from converters.kernels.functions import FUNCTIONS
from converters.kernels.language import Value


@dataclass(frozen=True, eq=False)
class Term:
    """An operator on other terms, or else a leaf: RESULT, a `Read` of a tensor, or a constant for each channel."""

    op_type: str = ""
    operands: tuple[Term, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    leaf: Any = None

    def walk(self) -> Iterator[Term]:
        """Each term once, after its operands."""
        seen: set[Term] = set()
        pending = [(self, False)]
        while pending:
            term, is_ready = pending.pop()
            if is_ready:
                yield term
            elif term not in seen:
                seen.add(term)
                pending += [(term, True), *((operand, False) for operand in reversed(term.operands))]

    def leaves(self, kind: type) -> list[Term]:
        return [term for term in self.walk() if isinstance(term.leaf, kind)]

    def replacing(self, new: Mapping[Term, Term]) -> Term:
        made = dict(new)
        for term in self.walk():
            if term not in made:
                operands = tuple(made[operand] for operand in term.operands)
                made[term] = Term(term.op_type, operands, term.attrs) if operands else term
        return made[self]

    def evaluate(self, value_of_leaf: Callable[[Term], Value]) -> Value:
        values: dict[Term, Value] = {}
        for term in self.walk():
            operands = [values[operand] for operand in term.operands]
            values[term] = FUNCTIONS[term.op_type][0](*operands, **term.attrs) if operands else value_of_leaf(term)
        return values[self]

    @property
    def instructions(self) -> int:
        return sum(FUNCTIONS[term.op_type][1] for term in self.walk() if term.operands)


RESULT = Term()  # What the layer itself has computed.
