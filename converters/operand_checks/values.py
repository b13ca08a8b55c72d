"""Numbers that an operator cannot work with: divisors, bounds, counts and lengths."""

from __future__ import annotations

import math

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.operands import IntArray, result_dtype
from converters.lowerings.ragged import any_true
from converters.lowerings.reductions import element_count, reduced_axes
from converters.operand_checks.conditions import (
    all_of,
    any_of,
    differ,
    finite,
    in_range,
    not_empty,
    not_nan,
    same_sizes,
)
from converters.operand_checks.registry import Check, Checks, checks
from converters.paddle_model.program import Op

_MOST_ELEMENTS = 2**62


@checks("divide", "floor_divide", "trunc_divide", "remainder")
def division(g: Builder, x: Var, y: Var, *, op: Op) -> Checks:
    """A processor traps on both."""
    dtype = result_dtype(op)
    if dtype.kind in "iu":
        yield Check(g.Equal(y, 0), y, "an integer is divided by zero")
    if dtype.kind == "i" and dtype.itemsize >= 4 and x.dtype == dtype:
        yield Check(all_of(g, [g.Equal(x, np.iinfo(dtype).min), g.Equal(y, -1)]), y, "a quotient overflows")


@checks("clip")
def clip(g: Builder, x: Var, low: Var, high: Var) -> Checks:
    if low.const is None or high.const is None:
        is_ordered = low.scalar().astype(x.dtype) <= high.scalar().astype(x.dtype)
        yield Check(~is_ordered, [low, high], "its bounds are not in order")


@checks("var", "std")
def moments(g: Builder, x: Var, *, axis: list[int], correction: float) -> Checks:
    if correction > 1:
        count = element_count(x, reduced_axes(g, x, axis))
        yield Check(count < math.ceil(correction), x, "there are fewer elements than the correction")


@checks("logcumsumexp")
def logcumsumexp(g: Builder, x: Var) -> Checks:
    yield not_nan(x)


@checks("arange", "range_v2")
def arange(g: Builder, start: Var, stop: Var, step: Var, *, op: Op) -> Checks:
    bounds = [start, stop, step]
    yield Check(g.Equal(step, 0), bounds, "the step is 0")
    if any(bound.dtype.kind == "f" for bound in bounds) or result_dtype(op).kind == "f" or step.const is None:
        first, last, stride = (bound.scalar().astype(np.float64) for bound in bounds)
        yield finite(start)
        yield finite(stop)
        is_countable = ((last - first) / stride < _MOST_ELEMENTS) & (
            g.Abs(stride) < _MOST_ELEMENTS if step.dtype.kind == "i" else True
        )
        yield Check(~is_countable, bounds, "the elements cannot be counted")


@checks("strided_slice")
def strided_slice(g: Builder, x: Var, starts: IntArray, ends: IntArray, strides: IntArray) -> Checks:
    if (steps := g.ints(strides)).const is None:
        yield Check((steps > _MOST_ELEMENTS) | (steps < -_MOST_ELEMENTS), x, "a step overflows")


@checks("eye")
def eye(g: Builder, rows: Var, columns: Var) -> Checks:
    """-1 columns stands for as many as there are rows."""
    yield Check([rows < 0, columns < -1], [rows, columns], "a size is negative")


@checks("linspace", "logspace")
def spaces(g: Builder, start: Var, stop: Var, number: Var, *_: Var, op: Op) -> Checks:
    yield Check(number < (1 if op.name == "logspace" else 0), number, "the number of elements is too small")


@checks("sequence_mask")
def sequence_mask(g: Builder, lengths: Var, max_len: Var) -> Checks:
    """A negative `max_len` stands for the longest length."""
    yield Check(g.Equal(max_len, 0), max_len, "the mask has no width")
    has_no_longest = (g.Size(lengths) > 0) & ~any_true(g, lengths >= 0)
    yield Check(all_of(g, [max_len.scalar() < 0, has_no_longest]), lengths, "every length is negative")


def _padded(sequences: Var, lengths: Var | None) -> Checks:
    """Sequences of [batch, time, ...], and the length of each."""
    if lengths is not None:
        yield same_sizes(lengths, sequences, axes=[0])
        yield in_range(lengths, sequences.size(1) + 1, "a length")


@checks("viterbi_decode", "crf_decoding")
def best_paths(g: Builder, emissions: Var, transitions: Var, *others: Var | None, op: Op) -> Checks:
    """Paddle masks by multiplying, so an infinite score turns into NaN."""
    tags, lengths = emissions.size(2), others[-1]
    yield from _padded(emissions, lengths)
    yield not_empty(emissions)
    rows = tags + (2 if op.name == "crf_decoding" else 0)
    faults = any_of(g, [differ(g, transitions.size(0), rows), differ(g, transitions.size(1), tags)])
    yield Check(faults, emissions, "the transitions do not fit the tags")
    yield finite(emissions)
    yield finite(transitions)
    if op.name == "viterbi_decode" and lengths is not None:
        yield Check(~any_true(g, lengths > 0), lengths, "every sequence is empty")
        yield Check(tags < 2, emissions, "there are too few tags")
    elif others[0] is not None:
        yield same_sizes(others[0], emissions, axes=[0, 1])


@checks("gather_tree")
def gather_tree(g: Builder, ids: Var, parents: Var) -> Checks:
    yield not_empty(ids, [0])
    yield in_range(parents, ids.size(2), "a parent")


@checks("ctc_align")
def ctc_align(g: Builder, tokens: Var, lengths: Var | None) -> Checks:
    yield from _padded(tokens, lengths)


@checks("edit_distance")
def edit_distance(
    g: Builder, guess: Var, truth: Var, guess_lengths: Var | None, truth_lengths: Var | None, *, normalized: bool
) -> Checks:
    yield same_sizes(guess, truth, axes=[0])
    yield from _padded(guess, guess_lengths)
    yield from _padded(truth, truth_lengths)
    if normalized and truth_lengths is not None:
        yield Check(truth_lengths < 1, truth_lengths, "a reference is empty")
