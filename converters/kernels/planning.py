"""Plans a run from its sizes alone. This is written in the kernels' language, so that a new shape needs no Python.

A *phase* is a run of layers with no waiting between threads. It goes in *steps*: in each, every layer makes the band of
rows that the later ones need, while that is in the cache. A tensor that is read only within its phase has just a ring
of rows for each thread. Any other is *kept* whole.
"""

from __future__ import annotations

from collections.abc import Iterator

from converters.kernels.language import (
    LINE_BYTES,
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
    when,
)
from converters.kernels.records import Band, Job, LayerFacts, LayerPlan, ReadFacts

MAX_TENSORS = 1024  # In a region, since its plan is on the stack.
_STEP_BYTES = 384 * 1024  # Of results in one step.
_PHASE_CONSTANT_BYTES = 384 * 1024  # Every step reads them all.
_MAX_OVERLAP = 12
_MEETING_CYCLES = 2500  # What it costs threads to wait for each other, and to read each other's rows.
_WAKING_CYCLES = 150_000
_WEIGHT_REUSE = 192  # Pixels that a weight should serve each time that it is read from memory.
_NOTHING = 2**62


def reads_of(job: Job, facts: LayerFacts) -> Iterator[ReadFacts]:
    for index in loop(facts.first_read, facts.read_stop):
        yield ReadFacts.at(job.reads, index)


def write_bands() -> Function:
    """bands(job, bands, a layer of the phase, step): finds the rows that each layer of the phase needs in that step."""

    def write(job_address: Int, bands: Int, member: Int, step: Int) -> None:
        job = Job(job_address)
        start, stop, steps = job.plan(member).phase_start, job.plan(member).phase_stop, job.plan(member).steps
        for index in loop(start, stop):
            rows = job.plan(index).height * job.group
            first, last = rows * step // steps, rows * (step + 1) // steps
            has_share = (job.plan(index).is_kept > 0) & (first < last)
            Band.at(bands, index).set(first=choose(has_share, first, _NOTHING), stop=choose(has_share, last, 0))
        for index in loop(stop - 1, start - 1, -1):
            band = Band.at(bands, index)
            with when(band.first < band.stop):
                _pass_needs_back(job, bands, index, start)

    return module().function(write, 4)


def _pass_needs_back(job: Job, bands: Int, index: Int, phase_start: Int) -> None:
    band, facts, height = Band.at(bands, index), job.facts(index), job.plan(index).height
    images, tops = [band.first // height, (band.stop - 1) // height], [band.first % height, (band.stop - 1) % height]
    spare = facts.row_step - 1  # It is a power of two.
    tops = [tops[0] & ~spare, at_most(tops[1] | spare, height - 1)]
    band.set(first=images[0] * height + tops[0], stop=images[1] * height + tops[1] + 1)
    for read in reads_of(job, facts):
        with when(read.source >= phase_start):
            rows, source = job.plan(read.source).height, Band.at(bands, read.source)
            ends = [tops[0] * read.stride - read.before, tops[1] * read.stride - read.before + read.reach - 1]
            first, last = (
                image * rows + at_most(at_least(y, 0) // read.spread, rows - 1) for image, y in zip(images, ends)
            )
            source.set(first=at_most(source.first, first), stop=at_least(source.stop, last + 1))


def write_planner(bands: Function) -> Function:
    """plan(job), once the tensors' sizes are in its plans."""

    def write(address: Int) -> None:
        job = Job(address)
        _choose_team(job)
        _cut_into_phases(job)
        _size_rings(job, bands)
        _place_kept_tensors(job)

    return module().function(write, 1)


def _pixels(plan: LayerPlan) -> Int:
    return plan.height * plan.width


def _row_bytes(job: Job, index: Int) -> Int:
    return job.plan(index).width * job.facts(index).pixel_bytes


def _choose_team(job: Job) -> None:
    """Threads take whole images where those divide evenly, since they then never wait for each other."""
    cycles, constants, reuse, scratch = (Variable(0) for _ in range(4))
    for index in loop(job.inputs, job.count):
        facts, plan = job.facts(index), job.plan(index)
        cycles.value += at_most(facts.cycles * _pixels(plan), job.limit(_WAKING_CYCLES))
        constants.value += facts.constant_bytes
        reuse.value += facts.constant_bytes * at_most(_pixels(plan), 8 * _WEIGHT_REUSE)
        scratch.value = at_least(scratch.value, plan.scratch_bytes)
    threads = choose(cycles.value * job.batch < job.limit(_WAKING_CYCLES), 1, job.threads)
    # Small images go several at a time, until the weights are worth reading, and each call is worth making.
    for_weights = ceiling(constants.value * _WEIGHT_REUSE, reuse.value + 1)
    wanted = at_least(for_weights, job.limit(_WAKING_CYCLES) // (cycles.value + 1))
    wanted = at_least(wanted, 1)
    alone = round_up(ceiling(job.batch, wanted), threads)
    waste = alone * ceiling(job.batch, alone) - job.batch
    is_starved = (constants.value > 4 * job.limit(_PHASE_CONSTANT_BYTES)) & (job.batch * 6 < for_weights * threads)
    is_team = (waste * 8 > job.batch) | is_starved
    groups = choose(is_team, ceiling(job.batch, wanted), alone)
    job.set(threads=threads, team=choose(is_team, threads, 1), groups=groups, group=ceiling(job.batch, groups))
    job.scratch_bytes = round_up(scratch.value, LINE_BYTES)


def _is_better_split(job: Job, index: Int) -> Int:
    facts, plan = job.facts(index), job.plan(index)
    pixels, rows = _pixels(plan) * job.group, ceiling(plan.height, facts.row_step) * job.group
    cycles = at_most(pixels, 2**24) * facts.cycles
    idle_cycles = (round_up(rows, job.team) - rows) * cycles // rows // job.team
    is_uneven = (idle_cycles > job.limit(_MEETING_CYCLES)) & (idle_cycles * job.team * 16 > cycles)
    # Each thread then reads only its own share of the weights.
    is_mostly_weights = facts.constant_bytes > at_least(
        pixels * facts.pixel_bytes * 3, job.limit(_PHASE_CONSTANT_BYTES)
    )
    # Attention would otherwise prepare each head's keys in every thread.
    is_by_heads = (facts.is_alone > 0) & (facts.blocks >= job.team)
    return (job.team > 1) & (facts.blocks > 1) & (is_uneven | is_mostly_weights | is_by_heads)


def _cut_into_phases(job: Job) -> None:
    """From the last layer back, each joins the phase after it unless one of the cases below holds."""
    for index in loop(0, job.count):
        job.plan(index).set(overlap=0, is_split=0, is_kept=1, phase_stop=0)
    stop, constants, is_closed = Variable(job.count), Variable(0), Variable(0)
    for index in loop(job.count - 1, job.inputs - 1, -1):
        facts, plan = job.facts(index), job.plan(index)
        is_split = _is_better_split(job, index)
        is_alone = is_split | (facts.is_alone > 0)
        overlap = at_most(plan.overlap, plan.height)
        repeated = overlap * plan.width * facts.cycles
        cases = [
            is_alone | (is_closed.value > 0),
            plan.overlap > choose(plan.height > 1, _MAX_OVERLAP, _NOTHING),  # Its ring would be most of it.
            (job.team > 1)
            & (repeated > job.limit(_MEETING_CYCLES))
            & (overlap * (job.team - 1) * 24 > plan.height * job.group),
            constants.value + facts.constant_bytes > job.limit(_PHASE_CONSTANT_BYTES),
        ]
        with when(cases[0] | cases[1] | cases[2] | cases[3]):
            for earlier in loop(index + 1, stop.value):  # What the old phase reads need no longer overlap.
                for read in reads_of(job, job.facts(earlier)):
                    job.plan(read.source).overlap = 0
            stop.value, constants.value = index + 1, 0
        constants.value += facts.constant_bytes
        is_closed.value = choose(is_alone, 1, 0)
        plan.set(
            phase_stop=stop.value, is_split=is_split, is_kept=(facts.is_outside > 0) | (facts.last_reader >= stop.value)
        )
        for read in reads_of(job, facts):
            source = job.plan(read.source)
            sliding = ceiling(at_least(plan.overlap * read.stride + read.reach - read.stride, 0), read.spread)
            is_shared = (read.stride == 0) | (source.height < plan.height) & (source.height == 1)
            source.overlap = at_least(
                source.overlap, choose(is_shared, _NOTHING >> 32, at_most(sliding, _NOTHING >> 32))
            )


def each_phase(job: Job) -> Iterator[tuple[Int, Int]]:
    start = Variable(job.inputs)
    with repeat() as only_while:
        only_while(start.value < job.count)
        first = start.value
        yield first, (stop := job.plan(first).phase_stop)
        start.value = stop


def _size_rings(job: Job, find_bands: Function) -> None:
    """By going through the steps, which cannot miss a case as a formula might."""
    bands = stack(MAX_TENSORS * Band.BYTES)
    job.ring_bytes = 0
    for start, stop in each_phase(job):
        size, constants, rows = Variable(0), Variable(0), Variable(1)
        for index in loop(start, stop):
            facts, plan = job.facts(index), job.plan(index)
            size.value += _row_bytes(job, index) * plan.height * job.group
            constants.value += facts.constant_bytes
            with when(plan.is_kept > 0):
                rows.value = at_least(rows.value, ceiling(plan.height, facts.row_step) * job.group)
        wanted = at_most(ceiling(size.value, at_least(constants.value * 2, job.limit(_STEP_BYTES))), rows.value)
        steps = round_up(choose(job.facts(start).is_alone > 0, 1, wanted), job.team)
        for index in loop(start, stop):
            job.plan(index).set(phase_start=start, steps=steps, capacity=1, goes_back=0)
            Band.at(bands, index).set(first_held=0, held_stop=0)
        for step in loop(0, choose(stop - start > 1, steps, 0)):
            find_bands(job.address, bands, start, step)
            for index in loop(start, stop):
                band, plan = Band.at(bands, index), job.plan(index)
                with when(band.first < band.stop):
                    plan.goes_back |= choose(band.first < band.first_held, 1, 0)
                    band.set(first_held=band.first, held_stop=at_least(band.held_stop, band.stop))
                    plan.capacity = at_least(plan.capacity, band.held_stop - band.first)
        used = Variable(0)
        for index in loop(start, stop):
            plan = job.plan(index)
            for is_kept in either(plan.is_kept > 0):
                if is_kept:
                    plan.capacity = plan.height * job.group
                else:
                    plan.offset = used.value
                    used.value += _bytes_of(job, index)
        job.ring_bytes = at_least(job.ring_bytes, used.value)


def _bytes_of(job: Job, index: Int) -> Int:
    return round_up(job.plan(index).capacity * _row_bytes(job, index), LINE_BYTES)


def _place_kept_tensors(job: Job) -> None:
    """Each takes the first gap among those still needed, which are listed in order of address from tensor 0's link."""
    job.kept_bytes, job.plan(0).next_kept = 0, 0
    for index in loop(job.inputs, job.count):
        plan = job.plan(index)
        with when((plan.is_kept > 0) & (job.facts(index).is_outside == 0)):
            size, offset, before, is_placed = _bytes_of(job, index), Variable(0), Variable(0), Variable(0)
            with repeat() as only_while:
                only_while((job.plan(before.value).next_kept > 0) & (is_placed.value == 0))
                other = job.plan(before.value).next_kept
                for is_dead in either(job.facts(other).last_reader < plan.phase_start):
                    if is_dead:
                        job.plan(before.value).next_kept = job.plan(other).next_kept
                        continue
                    is_placed.value = choose(offset.value + size <= job.plan(other).offset, 1, 0)
                    with when(is_placed.value == 0):
                        offset.value, before.value = job.plan(other).offset + _bytes_of(job, other), other
            plan.set(offset=offset.value, next_kept=job.plan(before.value).next_kept)
            job.plan(before.value).next_kept = index
            job.kept_bytes = at_least(job.kept_bytes, offset.value + size)
