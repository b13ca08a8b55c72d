"""Integers that are known only at run time, as polynomials. Two formulas are equal only if their values always are."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from converters.size_steps import FUNCTIONS

_MAX_TERMS = 16  # A longer polynomial becomes one symbol, so that formulas stay small.
_serial_numbers = itertools.count()


class Symbol:
    """What no polynomial says: `function(*operands)`, or with no function an unknown that the operands decide."""

    def __init__(self, name: Hashable, operands: tuple[Size, ...], function: Callable[..., int] | None, least: float):
        self.name, self.operands, self.function, self.least = name, operands, function, least
        self.order = next(_serial_numbers)
        self.unknowns: frozenset[Symbol] = frozenset([] if function else [self]).union(*map(unknowns_in, operands))


Product = tuple[Symbol, ...]
_symbols: weakref.WeakValueDictionary[Hashable, Symbol] = weakref.WeakValueDictionary()


class Formula:
    """A sum of products of symbols, each times a whole number. It is never a mere number."""

    def __init__(self, terms: Mapping[Product, int]) -> None:
        self.terms = dict(terms)
        self._hash = hash(frozenset(terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms.items(), terms_of(other).items())
        return _sum((_sorted(left + right), a * b) for (left, a), (right, b) in pairs)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Size = int | Formula


def unknown(name: Hashable, *decided_by: Size, least: float = 0) -> Formula:
    return _symbol(name, decided_by, least, is_unknown=True)


def terms_of(size: Size) -> Mapping[Product, int]:
    return size.terms if isinstance(size, Formula) else {(): size} if size else {}


def as_symbol(size: Size) -> Symbol | None:
    """The symbol, if the size is just that."""
    terms = list(terms_of(size).items())
    return terms[0][0][0] if len(terms) == 1 and len(terms[0][0]) == 1 and terms[0][1] == 1 else None


def unknowns_in(size: Size) -> frozenset[Symbol]:
    return frozenset().union(*(symbol.unknowns for factors in terms_of(size) for symbol in factors))


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def lower_bound(size: Size) -> float:
    bound = 0.0
    for factors, n in terms_of(size).items():
        if factors and n < 0:
            return -math.inf
        if len(factors) > 1 and min(symbol.least for symbol in factors) < 0:
            return -math.inf
        bound += n * math.prod(symbol.least for symbol in factors)
    return bound


def is_never_negative(size: Size) -> bool:
    return lower_bound(size) >= 0


def grows(size: Size) -> bool:
    """Whether it never falls as its unknowns rise."""
    for factors, n in terms_of(size).items():
        if factors and n < 0:
            return False
        if len(factors) > 1 and min(symbol.least for symbol in factors) < 0:
            return False
        if not all(map(_symbol_grows, factors)):
            return False
    return True


@functools.lru_cache(4096)
def _symbol_grows(symbol: Symbol) -> bool:
    if symbol.function is None:
        return not symbol.operands
    if symbol.name == "floor":
        return isinstance(divisor := symbol.operands[1], int) and divisor > 0 and grows(symbol.operands[0])
    return symbol.name in ("maximum", "minimum", "broadcast", "sum") and all(map(grows, symbol.operands))


def evaluate(size: Size, value_of: Callable[[Symbol], int]) -> int:
    return evaluator(value_of)(size)


def evaluator(
    value_of: Callable[[Symbol], Any], functions: Mapping[Any, Callable[..., Any]] | None = None
) -> Callable[[Size], Any]:
    """`value_of` gives the unknowns. With `functions` by name, they may be anything that adds and multiplies."""

    @functools.cache
    def of_symbol(symbol: Symbol) -> Any:
        if symbol.function is None:
            return value_of(symbol)
        return (functions[symbol.name] if functions else symbol.function)(*map(of_size, symbol.operands))

    @functools.cache
    def of_size(size: Size) -> Any:
        terms = sorted(terms_of(size).items(), key=lambda term: [symbol.order for symbol in term[0]])
        return sum(math.prod(map(of_symbol, factors), start=n) for factors, n in terms)

    return of_size


def needed_unknowns(size: Size) -> Iterator[Symbol]:
    """Those that evaluating it asks for."""
    seen, pending = set(), [size]
    while pending:
        for symbol in (symbol for factors in terms_of(pending.pop()) for symbol in factors if symbol not in seen):
            seen.add(symbol)
            if symbol.function is None:
                yield symbol
            else:
                pending += symbol.operands


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division leaves no remainder, whatever the symbols are."""
    if size == divisor != 0:
        return 1
    size, divisor = _cancelled(size, divisor)
    return size if divisor == 1 else None


def floor_quotient(size: Size, divisor: Size) -> Size:
    if size == divisor != 0:
        return 1
    size, divisor = _cancelled(size, divisor)
    if not isinstance(divisor, int) or divisor <= 0:
        least = 0 if is_never_negative(size) and is_never_negative(divisor) else -math.inf
        return _symbol("floor", (size, divisor), least)
    whole = _sum((factors, n // divisor) for factors, n in terms_of(size).items() if not factors or not n % divisor)
    rest = size - whole * divisor
    if isinstance(rest, int):
        return whole
    offset = rest.terms.get((), 0)
    inner = as_symbol(rest - offset)
    if inner and inner.name == "floor" and isinstance(first := inner.operands[1], int):
        # So that any chain of strided windows over one size comes to one form.
        return whole + floor_quotient(inner.operands[0] + offset * first, first * divisor)
    return whole + _symbol("floor", (rest, divisor), 0 if is_never_negative(rest) else -math.inf)


def is_negative(size: Size) -> Size:
    """1 or 0."""
    if is_never_negative(size) or is_never_negative(-size - 1):
        return int(not is_never_negative(size))
    return _symbol("is_negative", (size,), 0)


def is_zero(size: Size) -> Size:
    """1 or 0."""
    never_zero = {symbol for factors in terms_of(size) for symbol in factors if symbol.least > 0}
    size = _cancelled(size, Formula({_sorted(never_zero): 1}))[0] if never_zero else size
    if isinstance(size, int):
        return int(size == 0)
    if is_never_negative(size - 1) or is_never_negative(-size - 1):
        return 0
    return _symbol("is_zero", (size,), 0)


def maximum(one: Size, other: Size) -> Size:
    if is_never_negative(one - other) or is_never_negative(other - one):
        return one if is_never_negative(one - other) else other
    return _symbol("maximum", (one, other), max(lower_bound(one), lower_bound(other)))


def minimum(one: Size, other: Size) -> Size:
    if is_never_negative(one - other) or is_never_negative(other - one):
        return other if is_never_negative(one - other) else one
    return _symbol("minimum", (one, other), min(lower_bound(one), lower_bound(other)))


def broadcast(*sizes: Size) -> Size:
    """What they broadcast to, if they do."""
    members: set[Size] = set()
    for size in sizes:
        symbol = as_symbol(size)
        members.update(symbol.operands if symbol and symbol.name == "broadcast" else [size])
    members.discard(1)
    if numbers := [size for size in members if isinstance(size, int)]:
        return numbers[0]
    if len(members) < 2:
        return members.pop() if members else 1
    return _symbol("broadcast", tuple(sorted(members, key=hash)), int(min(map(lower_bound, members)) > 0))


def _symbol(name: Hashable, operands: tuple[Size, ...], least: float, is_unknown: bool = False) -> Formula:
    symbol = _symbols.get((name, operands))
    if symbol is None:
        function = None if is_unknown else FUNCTIONS[str(name)]
        symbol = _symbols[name, operands] = Symbol(name, operands, function, least)
    return Formula({(symbol,): 1})


def _sorted(factors: Iterable[Symbol]) -> Product:
    return tuple(sorted(factors, key=lambda symbol: symbol.order))


def _sum(terms: Iterable[tuple[Product, int]]) -> Size:
    totals: dict[Product, int] = collections.defaultdict(int)
    for factors, n in terms:
        totals[factors] += n
    kept = {factors: n for factors, n in totals.items() if n}
    if kept.keys() <= {()}:
        return kept.get((), 0)
    total = Formula(kept)
    return total if len(kept) <= _MAX_TERMS else _symbol("sum", (total,), lower_bound(total))


def _cancelled(size: Size, divisor: Size) -> tuple[Size, Size]:
    """The same fraction, without the factors that all its terms share."""
    terms = [*terms_of(size).items(), *terms_of(divisor).items()]
    if divisor == 0:
        return size, divisor
    number = math.gcd(*(n for _, n in terms))
    shared: Any = collections.Counter(terms[0][0])
    for factors, _ in terms:
        shared &= collections.Counter(factors)

    def reduced(size: Size) -> Size:
        return _sum(
            (_sorted((collections.Counter(factors) - shared).elements()), n // number)
            for factors, n in terms_of(size).items()
        )

    return reduced(size), reduced(divisor)
