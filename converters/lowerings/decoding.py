"""Decoding and masking of padded sequences."""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.ragged import count_true, largest
from converters.lowerings.registry import lowering


@lowering("sequence_mask")
def sequence_mask(g: Builder, lengths: Var, max_len: Var) -> Var:
    width = max_len.astype(np.int64).scalar()
    width = g.cond(width < 0, lambda: [largest(g, lengths.astype(np.int64))], lambda: [width])[0]
    return g.arange(width).astype(lengths.dtype) < lengths[..., None]


@lowering("viterbi_decode")
def viterbi_decode(
    g: Builder, emissions: Var, transitions: Var, lengths: Var, *, include_bos_eos_tag: bool
) -> tuple[Var, Var]:
    """The last row of `transitions` scores the first tag, and the row before it the last tag."""
    ends = (transitions[-1], transitions[-2]) if include_bos_eos_tag else None
    lengths = _lengths(lengths)
    return _best_paths(g, emissions, transitions, ends, lengths, largest(g, lengths))


@lowering("crf_decoding")
def crf_decoding(g: Builder, emissions: Var, transitions: Var, labels: Var | None, lengths: Var | None) -> Var:
    """The first two rows of `transitions` score the first and the last tag. With labels, marks where they are met."""
    lengths, width = _lengths(lengths), emissions.size(1)
    _, paths = _best_paths(g, emissions, transitions[2:], (transitions[0], transitions[1]), lengths, width)
    if labels is None:
        return paths
    return g.Equal(paths, labels.reshape(paths.sizes())) & _inside(g, width, lengths)


def _best_paths(
    g: Builder, emissions: Var, transitions: Var, ends: tuple[Var, Var] | None, lengths: Var, width: Var
) -> tuple[Var, Var]:
    """Each sequence's best score, and its tags padded with zeros to `width`."""
    by_time, column = emissions.transpose(1, 0, 2), lengths[:, None]
    same_tag, steps = g.arange(emissions.size(2)), g.Max(width, 1)

    def advance(t: Var, totals: Var) -> list[Var]:
        options, moves = totals[:, :, None] + transitions, (column > t) & (t > 0)
        best = g.ReduceMax(options, [1], keepdims=0) + by_time[t]
        return [g.Where(moves, best, totals), g.Where(moves, g.ArgMax(options, axis=1, keepdims=0), same_tag)]

    totals, sources = g.loop(advance, [by_time[0] + ends[0] if ends else by_time[0]], count=steps)
    if ends:
        totals = g.Where(column > 0, totals + ends[1], totals)
    tags = _traced_back(g, sources, g.ArgMax(totals, axis=1))[:width, :, 0].transpose(1, 0)
    return g.ReduceMax(totals, [1], keepdims=0), g.Where(_inside(g, width, lengths), tags, 0)


@lowering("gather_tree")
def gather_tree(g: Builder, ids: Var, parents: Var) -> Var:
    last = g.arange(ids.size(2)).expand(ids.sizes(1))
    return g.GatherElements(ids, _traced_back(g, parents.astype(np.int64), last), axis=2)


def _traced_back(g: Builder, sources: Var, last: Var) -> Var:
    """Follows [time, batch, choice] pointers back from the choices `last`; returns the choices at every time."""
    steps = sources.size(0)

    def retreat(i: Var, choices: Var) -> list[Var]:
        return [g.GatherElements(sources[steps - 1 - i], choices, axis=1), choices]

    return g.loop(retreat, [last], count=steps)[1][::-1]


@lowering("ctc_align")
def ctc_align(
    g: Builder, tokens: Var, lengths: Var | None, *, blank: int, merge_repeated: bool, padding_value: int
) -> tuple[Var, Var]:
    stays = _inside(g, tokens.size(1), _lengths(lengths)) & ~g.Equal(tokens, blank)
    if merge_repeated:
        stays = stays & ~g.Equal(tokens, g.Pad(tokens, [0, 1, 0, 0], -1)[:, :-1])
    _, order = g.TopK(stays.astype(np.int32), tokens.sizes(1), outputs=2)
    counts = count_true(g, stays)
    packed = g.GatherElements(tokens, order, axis=1)
    return g.Where(_inside(g, tokens.size(1), counts), packed, padding_value), counts[:, None]


@lowering("edit_distance")
def edit_distance(
    g: Builder, guess: Var, truth: Var, guess_lengths: Var | None, truth_lengths: Var | None, *, normalized: bool
) -> tuple[Var, Var]:
    """Fills the usual table one anti-diagonal at a time, since the cells on one do not depend on each other."""
    rows, columns = _lengths(guess_lengths)[:, None], _lengths(truth_lengths)[:, None]
    guess, truth = (g.Pad(tokens, [0, 1, 0, 0]) for tokens in (guess, truth))
    row = g.arange(guess.size(1))

    def advance(i: Var, older: Var, newer: Var, distance: Var) -> list[Var]:
        diagonal, above = (g.Pad(cells, [0, 1, 0, 0], np.inf)[:, :-1] for cells in (older, newer))
        facing = g.Gather(truth, g.Clip(i + 1 - row, 0, truth.size(1) - 1), axis=1)
        cells = g.Min(g.Min(above, newer) + 1, diagonal + (~g.Equal(guess, facing)).astype(np.float32))
        return [newer, cells, g.Where(g.Equal(rows + columns, i + 1), g.GatherElements(cells, rows, axis=1), distance)]

    unreachable = g.full(guess.sizes(), np.inf, np.float32)
    state = [unreachable, g.Where(row > 0, unreachable, 0), g.full(rows.sizes(), 0, np.float32)]
    distance = g.loop(advance, state, count=largest(g, rows + columns))[2]
    return distance.sizes(0, 1), distance / columns.astype(np.float32) if normalized else distance


def _lengths(lengths: Var | None) -> Var:
    if lengths is None:
        raise Decline("it takes its sequence lengths from LoD; export the model with padded inputs and their lengths")
    return lengths.g.Reshape(lengths.astype(np.int64), [-1])


def _inside(g: Builder, width: Var, lengths: Var) -> Var:
    return g.arange(width) < lengths[:, None]
