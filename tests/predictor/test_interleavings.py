"""Generated orders of feeds, runs and reads, by several threads or tasks on one predictor's handles."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from predictor import RunError
from predictor.tensors import state
from tests.models import load

CALLERS = range(3)


@contextlib.contextmanager
def threads():
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in CALLERS]
        yield lambda caller, step: pools[caller].submit(step).result()


@contextlib.contextmanager
def tasks():
    async def serve(queue):
        while True:
            step, outcome = await queue.get()
            try:
                outcome.set_result(step())
            except RunError as error:
                outcome.set_exception(error)

    def call(caller, step):
        queues[caller].put_nowait((step, outcome := loop.create_future()))
        return loop.run_until_complete(outcome)

    with asyncio.Runner() as runner:
        loop, queues = runner.get_loop(), [asyncio.Queue() for _ in CALLERS]
        _alive = [loop.create_task(serve(queue)) for queue in queues]
        yield call


@pytest.fixture(scope="module")
def original(two_inputs):
    return load(two_inputs)


@pytest.fixture(params=[threads, tasks])
def trials(request, original, monkeypatch):
    """For each of many seeds: its generator, and how a caller feeds, runs and reads on a fresh predictor."""
    monkeypatch.setattr(state, "PATIENCE_SECONDS", 0)

    def trial(seed):
        model = original.clone()
        product = model.get_output_handle("fetch_name_0")

        def feed(caller, name, value):
            call(caller, lambda: model.get_input_handle(name).copy_from_cpu(np.full((1, 1), value, "f")))

        def read(caller):
            return call(caller, product.copy_to_cpu).item()

        return random.Random(seed), feed, lambda caller: call(caller, model.run), read

    with request.param() as call:
        yield map(trial, range(100))


def test_requests_that_do_not_overlap_behave_as_in_paddle(trials):
    for rng, feed, run, read in trials:
        held = {}
        for _ in range(8):
            feeder = rng.choice(CALLERS)
            for name in rng.sample(["x0", "x1"], rng.randrange(3) if held else 2):
                held[name] = rng.randrange(1, 1000)
                feed(feeder, name, held[name])
            run(rng.choice(CALLERS))
            assert read(rng.choice(CALLERS)) == held["x0"] * held["x1"]


def test_with_split_feeds_and_unread_results_it_is_paddles_answer_or_an_error(trials):
    outcomes = []
    for rng, feed, run, read in trials:
        held = {}
        with contextlib.suppress(RunError):
            for _ in range(6):
                for name in rng.sample(["x0", "x1"], rng.randrange(3) if held else 2):
                    held[name] = rng.randrange(1, 1000)
                    feed(rng.choice(CALLERS), name, held[name])
                run(rng.choice(CALLERS))
                if rng.random() < 0.8:
                    outcomes.append(read(rng.choice(CALLERS)) == held["x0"] * held["x1"])
    assert len(outcomes) > 250 and all(outcomes)


def test_requests_that_overlap_each_get_their_own(trials):
    answers = refusals = 0
    for rng, feed, run, read in trials:
        steps, held, unread = {caller: [] for caller in CALLERS}, {caller: {} for caller in CALLERS}, []
        for _ in range(40):
            caller = rng.choice(CALLERS)
            steps[caller] = steps[caller] or [*rng.sample(["x0", "x1"], 2), "run", "read"]
            step = steps[caller].pop(0)
            if step == "run":
                run(caller)
                unread.append(caller)
            elif step == "read":
                try:
                    assert read(caller) == held[caller]["x0"] * held[caller]["x1"]
                    answers += 1
                except RunError:  # It may be waiting for the result of a later run, which nobody has read.
                    assert unread[-1] != caller
                    refusals += 1
                unread.remove(caller)
            else:
                held[caller][step] = rng.randrange(1, 1000)
                feed(caller, step, held[caller][step])
    assert refusals < answers / 20
