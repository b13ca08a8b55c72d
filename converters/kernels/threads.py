"""What each thread does in a run of a region.

ONNX Runtime may start the threads late, or one after another. So a thread takes its own share of a phase, then any
share that nobody has taken, and waits only for shares that are under way.
"""

from __future__ import annotations

from collections.abc import Sequence

from converters.kernels.atomics import add_shared, clock, load_shared, pause, replace_shared, yield_to_other_threads
from converters.kernels.language import (
    LINE_BYTES,
    WORD_BYTES,
    Function,
    Int,
    Variable,
    at_least,
    at_most,
    ceiling,
    choose,
    either,
    loop,
    module,
    repeat,
    round_up,
    stack,
    store,
    switch,
    when,
)
from converters.kernels.layers.layer import Rows
from converters.kernels.planning import each_phase, reads_of
from converters.kernels.records import Band, Job
from converters.runtime.control import CANCELLED, FIRST_LAYER, IS_PROFILED, LAYER_WORDS, TIMER

_COUNTER_BYTES = 2 * LINE_BYTES  # Processors fetch lines in pairs.
_SPINS = 2000  # Before a waiting thread lets others have its core.


class _Memory:
    """The counters, what a team keeps, and then each thread's own."""

    def __init__(self, job: Job, thread: Int) -> None:
        self.counters = round_up(job.memory, _COUNTER_BYTES)
        shared = self.counters + (job.threads + 1) * _COUNTER_BYTES
        tables = round_up(job.count * (Rows.BYTES + Band.BYTES), LINE_BYTES)
        each = tables + job.ring_bytes + job.scratch_bytes + choose(job.team > 1, 0, job.kept_bytes) + _COUNTER_BYTES
        self.rows = shared + choose(job.team > 1, job.kept_bytes, 0) + thread * each
        self.bands, self.rings = self.rows + job.count * Rows.BYTES, self.rows + tables
        self.scratch = self.rings + job.ring_bytes
        self.kept = choose(job.team > 1, shared, self.scratch + job.scratch_bytes)

    def counter(self, index: Int) -> Int:
        return self.counters + index * _COUNTER_BYTES


def memory_bytes(job: Job) -> Int:
    job.memory = 0
    return _Memory(job, job.threads).rows + _COUNTER_BYTES


def clear_counters(job: Job) -> None:
    memory = _Memory(job, 0)
    for index in loop(0, job.threads + 1):
        store(memory.counter(index), 0)


def write_worker(kernels: Sequence[Function], most_reads: int, find_bands: Function) -> Function:
    """work(job, thread)"""
    make = module().function(lambda *arguments: _make_rows(kernels, most_reads, *arguments), 7)
    take_share = module().function(lambda *arguments: _take_share(make, find_bands, *arguments), 4)

    def write(address: Int, thread: Int) -> None:
        job = Job(address)
        memory = _Memory(job, thread)
        done = memory.counter(job.threads)
        for is_team in either(job.team > 1):
            if is_team:
                turn = Variable(0)
                for group in loop(0, job.groups):
                    _point_at_group(job, memory, group)
                    for start, _ in each_phase(job):
                        for other in loop(thread, thread + job.team):
                            share = choose(other < job.team, other, other - job.team)
                            with when(load_shared(memory.counter(share)) == turn.value):  # noqa: SIM117
                                with when(replace_shared(memory.counter(share), turn.value, turn.value + 1)):
                                    take_share(address, thread, start, share)
                                    add_shared(done, 1)
                        turn.value += 1
                        _wait(done, turn.value * job.team)
            else:
                group = Variable(add_shared(done, 1))
                with repeat() as only_while:
                    only_while(group.value < job.groups)
                    _point_at_group(job, memory, group.value)
                    for start, _ in each_phase(job):
                        take_share(address, thread, start, 0)
                    group.value = add_shared(done, 1)

    return module().function(write, 2)


def _wait(counter: Int, wanted: Int) -> None:
    spins = Variable(0)
    with repeat() as only_while:
        only_while(load_shared(counter) < wanted)
        spins.value += 1
        pause()
        with when(spins.value > _SPINS):
            yield_to_other_threads()


def _point_at_group(job: Job, memory: _Memory, group: Int) -> None:
    first_image = at_most(group * job.group, job.batch - job.group)  # The last group may overlap the one before.
    for index in loop(0, job.count):
        facts, plan = job.facts(index), job.plan(index)
        is_outside = facts.is_outside > 0
        Rows.at(memory.rows, index).set(
            base=choose(is_outside, plan.data, choose(plan.is_kept > 0, memory.kept, memory.rings) + plan.offset),
            origin=choose(is_outside, -first_image * plan.height, 0),
            capacity=choose(is_outside, plan.batch * plan.height, plan.capacity),
            pitch=plan.width * facts.pixel_bytes,
            height=plan.height,
            width=plan.width,
        )


def _take_share(make: Function, find_bands: Function, address: Int, thread: Int, start: Int, share: Int) -> None:
    job = Job(address)
    memory, phase = _Memory(job, thread), job.plan(start)

    def make_rows(index: Int, *bounds: Int) -> None:
        make(address, thread, index, *bounds)

    for is_split in either(phase.is_split > 0):
        if is_split:
            # Its rows for one block, then for the next: a share is part of a block, whole ones, and part of another.
            rows, step = phase.height * job.group, job.facts(start).row_step
            units = job.facts(start).blocks * ceiling(rows, step)
            done, stop = Variable(units * share // job.team), units * (share + 1) // job.team
            with repeat() as only_while:
                only_while(done.value < stop)
                each = ceiling(rows, step)
                block, first = done.value // each, done.value % each
                blocks = choose(first > 0, 1, at_least((stop - done.value) // each, 1))
                last = at_most(first + stop - done.value, each)
                make_rows(start, first * step, at_most(last * step, rows), block, block + blocks)
                done.value += blocks * (last - first)
            continue
        for index in loop(start, phase.phase_stop):
            Band.at(memory.bands, index).set(first_held=0, held_stop=0)
        each = phase.steps // job.team
        for step in loop(share * each, (share + 1) * each):
            find_bands(address, memory.bands, start, step)
            for index in loop(start, phase.phase_stop):
                band, rows = Band.at(memory.bands, index), Rows.at(memory.rows, index)
                with when(band.first < band.stop):
                    # Where nothing held is of use, starting the ring anew keeps the band in one piece.
                    is_past = band.first >= band.held_stop + job.plan(index).goes_back
                    with when((band.first < band.first_held) | is_past):
                        band.set(first_held=band.first, held_stop=band.first)
                        rows.origin = choose(job.plan(index).is_kept > 0, rows.origin, band.first)
                    with when(band.held_stop < band.stop):
                        make_rows(index, band.held_stop, band.stop, 0, job.facts(index).blocks)
                        band.set(held_stop=band.stop, first_held=at_least(band.first_held, band.stop - rows.capacity))


def _make_rows(
    kernels: Sequence[Function], most_reads: int, address: Int, thread: Int, index: Int, *bounds: Int
) -> None:
    job = Job(address)
    memory, facts = _Memory(job, thread), job.facts(index)
    operands, position = stack((most_reads + 1) * Rows.BYTES), Variable(0)

    def hand_over(source: Int, offset: Int) -> None:
        rows, given = Rows.at(memory.rows, source), Rows.at(operands, position.value)
        given.set(**{name: getattr(rows, name) + (offset if name == "base" else 0) for name in Rows.FIELDS})
        position.value += 1

    hand_over(index, 0)
    for read in reads_of(job, facts):
        hand_over(read.source, read.offset)
    is_profiled, began = load_shared(job.control + IS_PROFILED * WORD_BYTES) > 0, Variable(0)
    with when(is_profiled):
        began.value = clock()
    with when(load_shared(job.control + CANCELLED * WORD_BYTES) == 0):
        for number in switch(facts.kernel, len(kernels)):
            kernels[number](operands, job.constants + facts.constants, memory.scratch, *bounds)
    with when(is_profiled):
        add_shared(job.control + (FIRST_LAYER + facts.number * LAYER_WORDS + TIMER) * WORD_BYTES, clock() - began.value)
