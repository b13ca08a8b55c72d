"""Which of a program's values depend on which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from converters.paddle_model.program import Block, Op, Program, Value


class Dataflow:
    def __init__(self, program: Program) -> None:
        self.uses: dict[Value, list[tuple[Op, int]]] = defaultdict(list)  # Operators, with the operand's position.
        self._dependents: dict[Value | None, list[Value]] = defaultdict(list)
        for op in program.body.walk():
            for position, operand in enumerate(op.operands):
                if operand is not None:
                    self.uses[operand].append((op, position))
            for source, dependents in _links(op):
                self._dependents[source] += dependents

    def downstream(self, sources: Iterable[Value], through: Callable[[Value], bool] = lambda _: True) -> set[Value]:
        """`sources`, and what is computed from them by way of values that `through` accepts."""
        pending = list(found := set(sources))
        while pending:
            for value in self._dependents[pending.pop()]:
                if value not in found and through(value):
                    found.add(value)
                    pending.append(value)
        return found


def within(op: Op) -> Iterator[Op]:
    """The operator, and all those nested in it."""
    return Block([], [op]).walk()


def read_by(op: Op) -> Iterator[Value]:
    return (value for inner in within(op) for value in inner.operands if value)


def _links(op: Op) -> Iterator[tuple[Value | None, list[Value]]]:
    """A loop or branch passes each of its values on apart from the others, but its condition decides them all."""
    ends = [block.ops[-1].operands for block in op.blocks if block.ops]
    if op.name == "while":
        args = op.blocks[0].args
        for condition, *state in (op.operands, *ends):
            yield condition, op.results
            yield from ((value, [arg, result]) for value, arg, result in zip(state, args, op.results))
        return
    yield from ((operand, op.results) for operand in op.operands)
    yield from ((value, [result]) for end in ends for value, result in zip(end, op.results))
