"""What a predictor does to the process around it."""

import math
import sys

import numpy as np
import pytest

from predictor.settings.cores import available_cores, cgroup_quota
from tests.models import load, script
from tests.oracle import export, floats, weight

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LOAD = (
    "import os, sys, time, numpy as np, predictor\n"
    "load = lambda: predictor.create_predictor(predictor.Config(sys.argv[1]))\n"
)


def run(code, model, **options):
    load(model)
    return script(LOAD + code, model, **options)


def test_shrinking_returns_the_growth_and_says_how_much(hungry):
    code = """
from predictor.engines.memory import resident_bytes
model, image = load(), np.ones((1, 3, 800, 800), "f")
before = resident_bytes()
model.run([image])
peak = resident_bytes()
print(peak - before, model.try_shrink_memory(), peak - resident_bytes(), model.try_shrink_memory())"""
    growth, claimed, freed, again = map(int, run(code, hungry).split())
    assert growth > 200e6
    assert freed > 0.9 * growth
    assert claimed == pytest.approx(freed, rel=0.02)
    assert again == 0


def test_overlapping_runs_share_one_session_and_their_memory_shrinks(hungry):
    code = """
import gc, onnxruntime as ort
from concurrent.futures import ThreadPoolExecutor
from predictor.engines.memory import resident_bytes
config = predictor.Config(sys.argv[1])
config.set_cpu_math_library_num_threads(1)
model, image = predictor.create_predictor(config), np.ones((1, 3, 600, 600), "f")
before = resident_bytes()
alone = [model.run([image * n])[0].copy() for n in range(8)]
sessions = lambda: sum(isinstance(item, ort.InferenceSession) for item in gc.get_objects())
usual = sessions()
with ThreadPoolExecutor(4) as pool:
    print(np.array_equal(list(pool.map(lambda n: model.run([image * n])[0].copy(), range(8))), alone))
growth = resident_bytes() - before
print(model.try_shrink_memory() > 0.9 * growth, sessions() == usual)"""
    if available_cores() < 2:
        pytest.skip("needs two cores")
    assert run(code, hungry).split() == ["True"] * 3


def test_below_the_budget_nothing_is_freed(hungry):
    code = """
model = load()
model.run([np.ones((1, 3, 200, 200), "f")])
print(model.try_shrink_memory(), model.try_shrink_memory(budget_mb=1) > 5e6)"""
    assert run(code, hungry) == "0 True"


def test_threads_follow_affinity(dense):
    code = """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
config = predictor.Config(sys.argv[1])
config.set_cpu_math_library_num_threads(10)
print([m.engine.session.get_session_options().intra_op_num_threads for m in (load(), predictor.Predictor(config))])"""
    assert run(code, dense) == "[1, 1]"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}, 1.5),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, 0.5),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("3:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path, tmp_path / "membership") == quota


def test_an_idle_session_holds_no_core(convnet):
    code = """
model = load()
model.run([np.ones((1, 3, 200, 200), "f")])
start = time.process_time()
time.sleep(0.3)
print(time.process_time() - start)"""
    assert float(run(code, convnet, env={"OPENBLAS_NUM_THREADS": "1"})) < 0.02


def test_denormal_weights_leave_the_processors_flags_alone(tmp_path):
    model = export(tmp_path, lambda x: x @ weight(np.full((4, 4), 1e-40, "f")) + 1, floats(1, 4))
    assert run("load().run([np.ones((1, 4), 'f')]); print(np.float32(1e-39) / np.float32(2) > 0)", model) == "True"


@pytest.mark.parametrize(("before", "after"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_turned_on(before, after, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = """
        import os, sys
        class Watch:
            def find_spec(self, name, *_):
                if name == "onnxruntime":  # Stops before ONNX Runtime can load.
                    print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                    os._exit(0)
        sys.meta_path.insert(0, Watch())
        import predictor
    """
    assert script(code, env={"ORT_DISABLE_TELEMETRY": before} if before else {}) == after
