"""Old programs through the predictor: verified against the right reference, or refused without a traceback."""

from pathlib import Path

import numpy as np
import pytest

from converters.paddle_model.legacy.translation import pb
from predictor import AnalysisConfig, LoDArray, create_predictor
from tests.models import load, python
from tests.oracle import assert_same

RECORDED = np.load(Path(__file__).with_name("recorded.npz"))


def saved(folder, name, edit=lambda op: None):
    description = pb.ProgramDesc.FromString(RECORDED[f"{name}/program"].tobytes())
    for op in description.blocks[0].ops:
        edit(op)
    (folder / "__model__").write_bytes(description.SerializeToString())
    return folder


def group(name, key):
    return [RECORDED[item] for item in RECORDED if item.startswith(f"{name}/{key}/")]


@pytest.mark.parametrize("name", ["recogniser", "multiclass_nms2"])
def test_verifies_and_gives_the_lod(tmp_path, name):
    model = load(saved(tmp_path, name))
    assert model.report.verification.status == "verified"
    for sample in "01":
        outputs = model.run(group(name, f"in{sample}"))
        assert_same(list(map(np.asarray, outputs)), group(name, f"out{sample}"))
        assert [output.lod for output in outputs] == [lod.tolist() for lod in group(name, f"lod{sample}")]


def test_a_dropped_operator_runs_by_fallback_beside_one_that_paddle_cannot_translate(tmp_path):
    def feed_the_lod(op):
        """A LoD that is fed is unknown to the conversion."""
        if op.type == "sequence_unpad":
            op.type = "assign"
            del op.inputs[[slot.parameter for slot in op.inputs].index("Length")]

    with pytest.warns(UserWarning, match="sequence_reverse has no conversion"):
        model = create_predictor(AnalysisConfig(saved(tmp_path, "sequence_reverse", feed_the_lod)))
    rows = np.arange(12, dtype="float32").reshape(3, 4, 1).repeat(4, 2)
    (output,) = model.run([LoDArray(rows, [[0, 2, 3]]), np.int64([0])])
    assert model.backend == "paddle"
    assert (output.tolist(), output.lod) == (rows[[1, 0, 2]].tolist(), [[0, 2, 3]])


def test_check_names_an_operator_that_nothing_knows(tmp_path):
    def rename(op):
        op.type = op.type.replace("soft_relu", "from_a_plug_in")

    done = python("-m", "predictor", "check", saved(tmp_path, "soft_relu", rename))
    assert done.returncode != 0
    assert "from_a_plug_in" in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
