"""Reads JSON from strangers. As objects it takes 30 times its size, and a parser holds the GIL while it makes them."""

from __future__ import annotations

import codecs
import itertools
import math
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from predictor.serving.protocol import MAX_ENTRIES, MAX_STRINGS, PIECE_BYTES, Buffer, RequestError

MAX_DEPTH = 64
MAX_CONTAINERS = 2**17
MAX_VALUES = MAX_STRINGS + MAX_CONTAINERS
_DATA_ARRAY = re.compile(rb'"data"\s*:\s*\[')
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b"[],"))
_WITHOUT_BRACKETS = bytes.maketrans(b"[]", b"  ")


def loads(*parts: Buffer) -> Any:
    """Of the parts, end to end. They are counted and joined in pieces, between which other threads can run."""
    text, containers, commas = bytearray(), 0, 0
    for piece in (bytes(part[at : at + PIECE_BYTES]) for part in parts for at in range(0, len(part), PIECE_BYTES)):
        containers, commas = containers + piece.count(b"[") + piece.count(b"{"), commas + piece.count(b",")
        if containers > MAX_CONTAINERS or commas > MAX_VALUES:
            raise RequestError(
                f"Apart from tensors' numbers, JSON may have {MAX_VALUES} commas and {MAX_CONTAINERS} opening "
                "brackets. Send less, or send it as binary tensors.",
                413,
            )
        text += piece if text else piece.removeprefix(codecs.BOM_UTF8)
    value = _parsed(text)
    if containers > MAX_DEPTH:
        _check_depth(value)
    return value


@dataclass
class Numbers:
    """A long array in a request's text, which is read a piece at a time."""

    text: bytes | bytearray
    start: int
    end: int

    def pieces(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        marks, start = [], self.start
        while start < self.end:
            stop = _find(self.text, b",", start + PIECE_BYTES, self.end)
            piece, start = self.text[start:stop], stop + 1
            marks.append(piece.translate(None, _ALL_BUT_MARKS))
            yield _parsed(b"[" + piece.translate(_WITHOUT_BRACKETS) + b"]")
        found = b",".join(marks)
        if not any(_are_marks_of(found, layout) for layout in ([math.prod(shape)], shape)):
            raise RequestError(f"The data is neither {math.prod(shape)} values, nor nested as its shape {shape} says.")


def loads_request(text: bytes | bytearray, end: int) -> tuple[Any, dict[str, Numbers]]:
    """In the value, a random string stands for each long "data" array of numbers. The dict has those arrays."""
    kept: list[Buffer] = []
    arrays, position, view = {}, 0, memoryview(text)
    for found in itertools.islice(_DATA_ARRAY.finditer(text, 0, end), MAX_ENTRIES if end > PIECE_BYTES else 0):
        # An array of numbers is followed by the next key, or by the end of its object.
        start, after = found.end() - 1, end
        for mark in (b'"', b"}", b"{"):
            after = _find(text, mark, start, after)
        stop = text.rfind(b"]", start, after) + 1
        if stop - start > PIECE_BYTES // 16 and text[stop : after + 1].translate(None, b" \t\r\n") in (b"}", b',"'):
            arrays[key := secrets.token_hex(8)] = Numbers(text, start, stop)
            kept += [view[position:start], f'"{key}"'.encode()]
            position = stop
    return loads(*kept, view[position:end]), arrays


def _parsed(text: bytes | bytearray) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (owners := [item for item in level if type(item) in (list, dict)]):
            return
        level = [item for owner in owners for item in (owner.values() if type(owner) is dict else owner)]
    raise RequestError(f"The JSON is nested past the limit of {MAX_DEPTH} levels.")


def _find(text: bytes | bytearray, mark: bytes, start: int, end: int) -> int:
    return end if (found := text.find(mark, start, end)) < 0 else found


def _are_marks_of(found: bytes, shape: Sequence[int]) -> bool:
    """Whether these are the brackets and commas of an array of that shape."""
    expected = b""
    for size in reversed(shape):
        if size * (len(expected) + 1) > len(found):
            return False
        expected = b"[" + ((expected + b",") * size)[:-1] + b"]"
    return found == expected
