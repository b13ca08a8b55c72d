"""Old operators, against what old Paddles answer. docs/old-models.md says how to record the answers."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from converters.lod import LOD_SUFFIX, lod_of
from converters.paddle_model.legacy import translation
from converters.paddle_model.legacy.respellings.registry import RESPELLINGS
from tests.oracle import assert_same, paddle_outputs, plain_graph, session_for

HERE = Path(__file__).parent
OLD_PYTHON = os.environ.get("PADDLE_ORT_OLD_PYTHON")


def load(path):
    cases = {}
    with np.load(path) as arrays:
        for key, array in arrays.items():
            name, group, *item = key.split("/")
            cases.setdefault(name, {}).setdefault(group, {})["".join(item)] = array
    return cases


RECORDED = load(HERE / "recorded.npz")


def description(case):
    return translation.parse_description(case["program"][""].tobytes(), "the case")


def check(case, folder, may_lack_lod=False):
    (folder / "model.pdmodel").write_bytes(case["program"][""].tobytes())
    session = session_for(plain_graph(folder))
    names = [item.name for item in session.get_outputs()]
    for number in (key[2:] for key in case if key.startswith("in")):
        feeds, want = case[f"in{number}"], list(case[f"out{number}"].values())
        got = dict(zip(names, session.run(None, feeds)))
        assert_same(list(got.values())[: len(want)], want)
        reference = paddle_outputs(folder, feeds)
        assert_same(reference, want)
        for name, native, lod in zip(names, reference, case[f"lod{number}"].values()):
            ours = [got[name + LOD_SUFFIX].tolist()] if name + LOD_SUFFIX in got else []
            assert ours == lod_of(native)
            assert ours == lod.tolist() or (lod.size == 0 and may_lack_lod)


@pytest.mark.parametrize("name", RECORDED)
def test_conversion_and_reference_give_the_recorded_answer(name, tmp_path):
    check(RECORDED[name], tmp_path)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    path = tmp_path_factory.mktemp("old") / "live.npz"
    subprocess.run([OLD_PYTHON, "-E", HERE / "record.py", path], check=True)
    return load(path)


@pytest.mark.skipif(not OLD_PYTHON, reason="PADDLE_ORT_OLD_PYTHON does not name an interpreter with an old Paddle")
@pytest.mark.parametrize("name", RECORDED)
def test_conversion_and_reference_match_an_old_paddle(name, live, tmp_path):
    # Paddle 2 gives no LoD for matrix_nms, nor for an empty result.
    check(live.get(name) or pytest.skip("that Paddle lacks the operator"), tmp_path, may_lack_lod=True)


def test_every_respelling_has_a_case():
    used = {op.type for case in RECORDED.values() for block in description(case).blocks for op in block.ops}
    assert set(RESPELLINGS) - used == {"fill_zeros_like2", "sync_batch_norm"}


def test_the_manual_lists_every_respelling():
    page = (HERE.parents[2] / "docs/old-models.md").read_text()
    table = page.partition("## Paddle 1.x operators")[2].partition("###")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(RESPELLINGS)
