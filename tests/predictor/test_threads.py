"""One predictor and its handles, shared as web apps share them."""

import asyncio
import multiprocessing
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from predictor import AnalysisConfig, InputError, RunError, create_predictor
from tests.models import dense_answer, load, script, through_handles
from tests.oracle import assert_same, floats


def number(value):
    return np.full((1, 1), value, "f")


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def app(two_inputs):
    """(model, x, factor, product)"""
    model = load(two_inputs)
    return model, *map(model.get_input_handle, ["x0", "x1"]), model.get_output_handle("fetch_name_0")


def test_each_thread_gets_its_own_answer_and_sees_start_up_inputs(app):
    model, x, factor, product = app
    factor.copy_from_cpu(number(10))
    barrier = threading.Barrier(8)

    def request(value):
        x.copy_from_cpu(number(value))
        barrier.wait()
        model.run()
        barrier.wait()
        return product.copy_to_cpu().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(request, range(80))) == list(range(0, 800, 10))


def test_start_up_inputs_may_come_from_a_thread_that_has_ended(app):
    model, x, factor, product = app
    in_thread(lambda: factor.copy_from_cpu(number(10)))
    for value in (2, 3):
        assert in_thread(lambda: (x.copy_from_cpu(number(value)), model.run(), product.numpy())[2]) == value * 10  # noqa: B023


def test_an_input_that_is_left_out_never_comes_from_an_overlapping_request(app):
    model, x, factor, product = app
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: (x.copy_from_cpu(number(2)), factor.copy_from_cpu(number(3)))).result()
        for step in (model.run, product.numpy):
            with pytest.raises(InputError, match="never fed"):
                in_thread(lambda: (x.copy_from_cpu(number(1)), model.run()))
            other.submit(step).result()
        assert other.submit(product.numpy).result() == 6
    in_thread(lambda: through_handles(model, number(2), number(7)))  # Alone, so it stays, as in Paddle.
    assert in_thread(lambda: (x.copy_from_cpu(number(1)), model.run(), product.numpy())[2]) == 7


def test_tasks_get_their_own_answers(app):
    model, x, factor, product = app
    factor.copy_from_cpu(number(10))

    async def request(value):
        x.copy_from_cpu(number(value))
        await (asyncio.to_thread(model.run) if value % 2 else model.run_async())
        return product.copy_to_cpu().item()

    async def main():
        return await asyncio.gather(*map(request, range(200)))

    assert asyncio.run(main()) == list(range(0, 2000, 10))


def test_threads_started_by_one_task_get_their_own_answers(app):
    model = app[0]

    async def main():
        through_handles(model, number(1), number(1))
        work = (asyncio.to_thread(through_handles, model, number(value), number(2)) for value in range(200))
        return [product.item() for product, _ in await asyncio.gather(*work)]

    assert asyncio.run(main()) == list(range(0, 400, 2))


def test_tasks_that_feed_in_another_thread_are_refused_when_they_overlap(app):
    model, x, factor, _ = app
    factor.copy_from_cpu(number(10))

    async def main():
        await asyncio.gather(*(asyncio.to_thread(x.copy_from_cpu, number(value)) for value in range(5)))
        return await asyncio.gather(*(asyncio.to_thread(model.run) for _ in range(5)), return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [RunError] * 5


def test_threads_that_race_freely_are_never_refused(app):
    model, interval = app[0], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            got = pool.map(lambda value: through_handles(model, number(value), number(2)), range(5000))
            assert [(a.item(), b.item()) for a, b in got] == [(value * 2, value + 2) for value in range(5000)]
    finally:
        sys.setswitchinterval(interval)


def test_a_thread_that_never_fed_runs_the_pending_feed(app):
    model, x, factor, product = app
    factor.copy_from_cpu(number(10))

    async def requests():
        for value in range(4):
            x.copy_from_cpu(number(value))
            await asyncio.to_thread(model.run)
            assert product.numpy() == value * 10

    in_thread(lambda: asyncio.run(requests()))
    asyncio.run(requests())


def test_with_several_pending_it_raises(app):
    model, x, factor, product = app
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for pool in (one, other):
            pool.submit(lambda: (x.copy_from_cpu(number(1)), factor.copy_from_cpu(number(2)))).result()
        with pytest.raises(RunError, match="unclear whose inputs"):
            model.run()
        for pool in (one, other):
            pool.submit(model.run).result()
        with pytest.raises(RunError, match="Several callers have results"):
            in_thread(product.numpy)


def test_threads_that_end_leave_only_the_last_request_behind(app):
    model, x, _, product = app

    def request():
        through_handles(model, number(1), number(2))
        return weakref.ref(x.numpy()), weakref.ref(product.numpy())

    references = [reference for _ in range(20) for reference in in_thread(request)]
    assert not any(reference() is not None for reference in references[:-2])


def answer_in_child(model, queue):
    queue.put(through_handles(model, floats(1, 3, 40, 40))[0])
    model.try_shrink_memory(0)
    model.close()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_predictor_works_in_a_child_process(convnet, start):
    model, context = load(convnet), multiprocessing.get_context(start)
    expected, queue = model.run([floats(1, 3, 40, 40)]), context.Queue()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(lambda: [model.run([floats(1, 3, 200, 200)]) for _ in range(20)])
        child = context.Process(target=answer_in_child, args=(model, queue), daemon=True)
        child.start()
        assert_same([queue.get(timeout=60)], expected)
        child.join(30)
        busy.result()
    assert child.exitcode == 0
    assert_same(model.run([floats(1, 3, 40, 40)]), expected)


def test_a_child_never_frees_a_result_that_it_inherits(dense):
    """Another thread may have held the arena's lock at the fork."""
    code = """
        import os, sys, weakref, numpy, predictor
        model = predictor.create_predictor(predictor.Config(sys.argv[1]))
        (result,) = model.run([numpy.ones((2, 4), "f")])
        whole, view = weakref.ref(result), result[0]
        del result
        child = os.fork()
        del view
        if not child:
            os._exit(whole() is None)
        print(os.waitpid(child, 0)[1], whole())
    """
    assert script(code, dense) == "0 None"


def test_a_child_that_collects_a_dropped_predictor_does_not_hang(dense):
    code = """
        import gc, os, signal, sys, time
        os.register_at_fork(after_in_child=lambda: (signal.alarm(10), gc.collect()))  # Before any hook of ours.
        import predictor
        gc.disable()
        cycle = [predictor.create_predictor(predictor.Config(sys.argv[1]))]
        cycle.append(cycle)
        del cycle
        time.sleep(0.1)  # Until the session's threads wait.
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
    """
    assert script(code, dense) == "0"


@pytest.mark.filterwarnings("ignore::predictor.FallbackWarning")
def test_a_fallback_predictor_works_on_both_sides_of_a_fork(unconvertible):
    model, context = create_predictor(AnalysisConfig(unconvertible)), multiprocessing.get_context("fork")
    feeds, queue = [floats(3, 3), np.array([1])], context.Queue()
    child = context.Process(target=lambda: queue.put(model.run(feeds)), daemon=True)
    child.start()
    assert_same(queue.get(timeout=60), model.run(feeds))
    child.join(30)
    assert model.engine._worker.alive


def test_configs_and_predictors_pickle(dense):
    config = AnalysisConfig((dense / "inference.json").read_bytes(), (dense / "inference.pdiparams").read_bytes())
    config.switch_ir_optim(False)
    config = pickle.loads(pickle.dumps(config))
    model = pickle.loads(pickle.dumps(create_predictor(config)))
    assert not config.ir_optim()
    np.testing.assert_allclose(model.run([floats(2, 4)])[0], dense_answer(floats(2, 4)), atol=1e-5)
