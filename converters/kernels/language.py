"""The small language that kernels are written in. Running such Python code writes LLVM's text for it.

A `Value` is a 64-bit integer (addresses too), a truth value, or a vector of floats. Python's own numbers mix with
them, and are worked out on the spot. `for i in loop(...)` and `with when(...)` become loops and branches at run time,
while Python's `for` and `if` unroll and choose as the code is written.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

INTEGER, TRUTH = "i64", "i1"
FLOAT_BYTES, WORD_BYTES, LINE_BYTES = 4, 8, 64


def _operator(for_integers: str, for_floats: str = "", swap: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if self.type == INTEGER and isinstance(other, int) and (for_integers, other) in _IDLE and not swap:
            return self
        left, right = (like(self, other), self) if swap else (self, like(self, other))
        return emit(self.type, f"{for_floats if self.is_float else for_integers} {left}, {right.name}")

    return method


def _comparison(for_integers: str, for_floats: str) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Any) -> Value:
        test = f"fcmp {for_floats}" if self.is_float else f"icmp {for_integers}"
        kind = f"<{self.lanes} x i1>" if self.lanes else TRUTH
        return emit(kind, f"{test} {self}, {like(self, other).name}")

    return method


_IDLE = {("add", 0), ("sub", 0), ("mul", 1), ("udiv", 1)}


class Value:
    def __init__(self, kind: str, name: str) -> None:
        self.type, self.name = kind, name
        self.lanes = int(kind[1 : kind.index(" ")]) if kind[0] == "<" else 0
        self.is_float = kind.endswith("float>")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("this is known only at run time; use `when` or `choose`")

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    # Neither operand of these two may be negative.
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swap=True)
    __mod__, __rmod__ = _operator("urem"), _operator("urem", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__, __lshift__, __rshift__ = _operator("xor"), _operator("shl"), _operator("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    __eq__, __ne__ = _comparison("eq", "oeq"), _comparison("ne", "une")


Int = Any  # An int or a Value. No checker can follow Python's numbers through `Value`'s operators.


class Module:
    """Functions and constant data. Each is named after its text, so what comes out the same is one."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}  # By name.
        self._declarations: dict[str, str] = {}
        self._variables = itertools.count()

    def text(self, names: Collection[str]) -> str:
        """Those definitions, to be compiled apart from the others."""
        declared = (text for name, text in self._declarations.items() if name not in names)
        return "\n".join([*declared, *(self.definitions[name] for name in names)])

    def function(self, write: Callable[..., Any], arguments: int) -> Function:
        """Calls `write` with integer arguments."""
        _open.append(body := _Body(self))
        try:
            result = write(*(Value(INTEGER, f"%a{index}") for index in range(arguments)))
            leave(0 if result is None else result)
        finally:
            _open.pop()
        signature = ", ".join(f"i64 %a{index}" for index in range(arguments))
        head = f"hidden i64 @?({signature}) nounwind noinline"
        text = "\n".join([f"define {head} {{", *body.slots, *body.lines, "unreachable", "}"])
        return Function(self._define(text, f"declare {head}"))

    def data(self, content: bytes, writable: bool = False) -> Value:
        """Its address."""
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        kind = f"hidden {'global' if writable else 'constant'} [{len(content)} x i8]"
        unique = f" ; {next(self._variables)}" if writable else ""
        return address_of(self._define(f'@? = {kind} c"{escaped}", align 8{unique}', f"@? = external {kind}"))

    def declare(self, name: str, text: str) -> None:
        self._declarations[name] = text

    def _define(self, text: str, declaration: str) -> str:
        name = f"g{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        self.definitions[name], self._declarations[name] = (
            item.replace("@?", f"@{name}", 1) for item in (text, declaration)
        )
        return name


class Function:
    def __init__(self, name: str) -> None:
        self.name, self.address = name, address_of(name)

    def __call__(self, *arguments: Int) -> Value:
        return emit(INTEGER, f"call i64 @{self.name}({_listed(arguments)})")


class _Body:
    def __init__(self, module: Module) -> None:
        self.module, self.numbers = module, itertools.count()
        self.slots: list[str] = []
        self.lines: list[str] = []

    def labels(self, count: int) -> list[str]:
        return [f"b{next(self.numbers)}" for _ in range(count)]


_open: list[_Body] = []  # The functions being written, innermost last.


def module() -> Module:
    return _open[-1].module


def emit(kind: str, text: str) -> Value:
    result = Value(kind, f"%v{next(_open[-1].numbers)}")
    _open[-1].lines.append(f"{result.name} = {text}")
    return result


def perform(text: str) -> None:
    _open[-1].lines.append(text)


def address_of(name: str) -> Value:
    return Value(INTEGER, f"ptrtoint (ptr @{name} to i64)")


def integer(value: Int) -> Value:
    if isinstance(value, Value):
        return emit(INTEGER, f"zext {value} to i64") if value.type == TRUTH else value
    return Value(INTEGER, str(int(value)))


def like(model: Value, value: Any) -> Value:
    """A Python number as a constant of the model's type."""
    if isinstance(value, Value):
        return value
    if model.type == TRUTH:
        return Value(TRUTH, "true" if value else "false")
    if not model.lanes:
        return integer(value)
    element = model.type[model.type.index(" x ") + 3 : -1]
    if model.is_float:  # LLVM spells a float as the bits of the same double.
        value = f"0x{struct.pack('>d', struct.unpack('f', struct.pack('f', value))[0]).hex()}"
    return Value(model.type, f"splat ({element} {value})")


def floats(lanes: int, number: float) -> Value:
    return like(Value(f"<{lanes} x float>", ""), number)


def _listed(arguments: Sequence[Int]) -> str:
    return ", ".join(str(item if isinstance(item, Value) else integer(item)) for item in arguments)


def intrinsic(name: str, returns: str, *arguments: Value) -> Value:
    module().declare(name, f"declare {returns} @llvm.{name}({', '.join(item.type for item in arguments)})")
    text = f"call {returns} @llvm.{name}({_listed(arguments)})"
    if returns != "void":
        return emit(returns, text)
    perform(text)
    return Value(returns, "")


def call_address(address: Value, *arguments: Int) -> Value:
    """Calls a C function of integers and pointers."""
    return emit(INTEGER, f"call i64 {pointer(address).name}({_listed(arguments)})")


def leave(result: Int = 0) -> None:
    perform(f"ret {integer(result)}\n{_open[-1].labels(1)[0]}:")


# Memory


def pointer(address: Int) -> Value:
    return emit("ptr", f"inttoptr {integer(address)} to ptr")


def load_word(address: Int) -> Value:
    return emit(INTEGER, f"load i64, {pointer(address)}, align 8")


def load(address: Int, lanes: int) -> Value:
    kind = f"<{lanes} x float>"
    return emit(kind, f"load {kind}, {pointer(address)}, align 4")


def load_repeated(address: Int, lanes: int) -> Value:
    """One float, in every lane."""
    return shuffle(load(address, 1), None, [0] * lanes)


def load_repeated_pair(address: Int, lanes: int) -> Value:
    """Two floats, in turn."""
    pair = emit("<1 x double>", f"load <1 x double>, {pointer(address)}, align 4")
    pairs = emit(
        f"<{lanes // 2} x double>", f"shufflevector {pair}, <1 x double> poison, <{lanes // 2} x i32> zeroinitializer"
    )
    return emit(f"<{lanes} x float>", f"bitcast {pairs} to <{lanes} x float>")


def store(address: Int, value: Int) -> None:
    value = value if isinstance(value, Value) and value.lanes else integer(value)
    perform(f"store {value}, {pointer(address)}, align 4")


def prefetch(address: Int) -> None:
    """Into the second-level cache. Any address will do."""
    intrinsic("prefetch.p0", "void", pointer(address), *(Value("i32", setting) for setting in ("0", "2", "1")))


def stack(size: int) -> Value:
    """The address of that many bytes."""
    return emit(INTEGER, f"ptrtoint {_slot(f'[{size} x i8]', LINE_BYTES)} to i64")


def _slot(kind: str, alignment: int) -> Value:
    slot = Value("ptr", f"%v{next(_open[-1].numbers)}")
    _open[-1].slots.append(f"{slot.name} = alloca {kind}, align {alignment}")
    return slot


class Variable:
    """LLVM keeps it in a register."""

    def __init__(self, value: Int) -> None:
        self._model = value if isinstance(value, Value) else integer(value)
        self._slot = _slot(self._model.type, WORD_BYTES)
        self.value = value

    @property
    def value(self) -> Any:
        return emit(self._model.type, f"load {self._model.type}, {self._slot}, align 1")

    @value.setter
    def value(self, value: Int) -> None:
        perform(f"store {like(self._model, value)}, {self._slot}, align 1")


# Control


@contextlib.contextmanager
def when(test: Value | bool) -> Iterator[None]:
    body, after = _open[-1].labels(2)
    perform(f"br {like(Value(TRUTH, ''), test)}, label %{body}, label %{after}\n{body}:")
    yield
    perform(f"br label %{after}\n{after}:")


def either(test: Value) -> Iterator[bool]:
    """Yields True and then False, to write the two sides of a branch."""
    first, second, after = _open[-1].labels(3)
    perform(f"br {test}, label %{first}, label %{second}\n{first}:")
    yield True
    perform(f"br label %{after}\n{second}:")
    yield False
    perform(f"br label %{after}\n{after}:")


def switch(index: Value, count: int) -> Iterator[int]:
    """Yields each number below `count`, to write what happens when the index is that."""
    *cases, after = _open[-1].labels(count + 1)
    perform(f"switch {index}, label %{after} [{' '.join(f'i64 {n}, label %{case}' for n, case in enumerate(cases))}]")
    for number, case in enumerate(cases):
        perform(f"{case}:")
        yield number
        perform(f"br label %{after}")
    perform(f"{after}:")


@contextlib.contextmanager
def repeat() -> Iterator[Callable[[Value], None]]:
    """Gives `only_while(test)`, which ends the loop where the test is false."""
    top, after = _open[-1].labels(2)

    def only_while(test: Value) -> None:
        (rest,) = _open[-1].labels(1)
        perform(f"br {test}, label %{rest}, label %{after}\n{rest}:")

    perform(f"br label %{top}\n{top}:")
    yield only_while
    perform(f"br label %{top}\n{after}:")


def loop(start: Int, stop: Int, step: Int = 1, is_hot: bool = False) -> Iterator[Int]:
    """As `range`. A step that is known only at run time must be positive. A hot loop has first call on registers."""

    def goes_on(index: Int) -> Any:
        return index > stop if isinstance(step, int) and step < 0 else index < stop

    if all(isinstance(bound, int) for bound in (start, stop, step)) and len(range(start, stop, step)) < 2:
        yield from range(start, stop, step)
        return
    index, (body,) = Variable(start), _open[-1].labels(1)
    with when(goes_on(start)):
        perform(f"br label %{body}\n{body}:")
        yield (now := index.value)
        index.value = following = now + step
        (after,) = _open[-1].labels(1)
        odds = ', !prof !{!"branch_weights", i32 4000, i32 1}' if is_hot else ""
        perform(f"br {goes_on(following)}, label %{body}, label %{after}{odds}\n{after}:")


def choose(test: Value | bool, then: Any, otherwise: Any) -> Any:
    if not isinstance(test, Value):
        return then if test else otherwise
    model = next((item for item in (then, otherwise) if isinstance(item, Value)), integer(0))
    return emit(model.type, f"select {test}, {like(model, then)}, {like(model, otherwise)}")


# Arithmetic


def at_least(x: Any, low: Any) -> Any:
    """NaN stays NaN, here and in `at_most`."""
    return choose(low > x, low, x)


def at_most(x: Any, high: Any) -> Any:
    return choose(high < x, high, x)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return at_most(at_least(x, low), high)


def ceiling(count: Int, step: Int) -> Int:
    """How many steps cover the count."""
    return (count + step - 1) // step


def round_up(count: Int, step: Int) -> Int:
    return ceiling(count, step) * step


def fma(x: Value, factor: Value | float, addend: Value | float) -> Value:
    return on_floats("fma", x, like(x, factor), like(x, addend))


def on_floats(name: str, x: Value, *others: Value) -> Value:
    """One of LLVM's own functions, such as sqrt."""
    return intrinsic(f"{name}.v{x.lanes}f32", x.type, x, *others)


def convert(x: Value, how: str, element: str) -> Value:
    """`how` is LLVM's word, such as sitofp."""
    kind = f"<{x.lanes} x {element}>" if x.lanes else element
    return emit(kind, f"{how} {x} to {kind}")


def as_floats(count: Int, lanes: int) -> Value:
    if not isinstance(count, Value):
        return floats(lanes, count)
    single = emit("<1 x float>", f"bitcast {convert(count, 'sitofp', 'float')} to <1 x float>")
    return shuffle(single, None, [0] * lanes)


def first_lane(x: Value) -> Value:
    return emit(x.type[x.type.index(" x ") + 3 : -1], f"extractelement {x}, i32 0")


def any_lane(tests: Value) -> Value:
    return intrinsic(f"vector.reduce.or.v{tests.lanes}i1", TRUTH, tests)


def whole_part(x: Value) -> Value:
    """Of the first lane, as an integer. It must fit."""
    return convert(first_lane(x), "fptosi", INTEGER)


def shuffle(one: Value, other: Value | None, lanes: Sequence[int]) -> Value:
    """Lanes of two vectors of one type, counted end to end."""
    kind, mask = one.type.replace(str(one.lanes), str(len(lanes)), 1), ", ".join(f"i32 {lane}" for lane in lanes)
    second = "poison" if other is None else other.name
    return emit(kind, f"shufflevector {one}, {one.type} {second}, <{len(lanes)} x i32> <{mask}>")


def joined(vectors: Sequence[Value]) -> Value:
    """End to end, and padded to a power of two of them. LLVM takes it apart again, and drops the padding's work."""
    if len(vectors) == 1:
        return vectors[0]
    pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
    return joined([shuffle(one, other, range(2 * one.lanes)) for one, other in pairs])


def pick(sources: Sequence[tuple[Value, int]]) -> Value:
    """A vector of the given lanes of any others."""
    result = None
    for vector in {source.name: source for source, _ in sources}.values():
        placed = shuffle(vector, None, [lane if source is vector else 0 for source, lane in sources])
        taken = [index + len(sources) * (source is vector) for index, (source, _) in enumerate(sources)]
        result = placed if result is None else shuffle(result, placed, taken)
    assert result is not None
    return result


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All the lanes combined into one."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    folded = fold_lanes(combine(*(shuffle(x, None, range(start, start + half)) for start in (0, half))), combine)
    return combine(folded, shuffle(x, None, [x.lanes - 1])) if x.lanes % 2 else folded


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A lane for each, from all of its own. Their number, and their lanes, are powers of two."""
    x, half = joined(vectors), vectors[0].lanes // 2
    while half:
        lower = [lane for lane in range(x.lanes) if lane // half % 2 == 0]
        x, half = combine(shuffle(x, None, lower), shuffle(x, None, [lane + half for lane in lower])), half // 2
    return x
