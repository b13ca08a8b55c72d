"""Specialising for an instruction set that the building processor lacks."""

import numpy as np
import pytest

from converters import conversion
from converters.kernels import linking
from converters.options import FLOAT32, INT16, ConversionOptions, Precisions, Target
from converters.runtime import instruction_sets
from converters.runtime.instruction_sets import INSTRUCTION_SETS
from converters.sources.finding import find_model
from converters.stages import specialising
from converters.verification.ort_runner import OrtRunner
from tests.oracle import floats

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS["avx2"].runs_here, reason="needs our kernels")


@pytest.fixture
def portable(perceptron):
    return conversion.convert(find_model(perceptron), ConversionOptions())


def pretend(monkeypatch, name):
    monkeypatch.setattr(instruction_sets, "processor_flags", lambda: set(INSTRUCTION_SETS[name].flags.split()))


@pytest.mark.parametrize("precisions", [FLOAT32, INT16], ids=lambda item: item.usual)
def test_it_is_checked_in_emulation_and_kept_as_the_real_thing(portable, monkeypatch, precisions):
    pretend(monkeypatch, "avx2")
    link, linked = linking.shared_library, []

    def watch(module, entry, target, compiled):
        linked.append((target.llvm_processor, link(module, entry, target, compiled)))
        return linked[-1][1]

    monkeypatch.setattr(linking, "shared_library", watch)
    model = specialising.specialise(portable, ConversionOptions(), Target("cpu", "avx512-amd", precisions))
    assert {processor for processor, _ in linked[:-1]} == {"x86-64-v3"}
    assert linked[-1] == ("x86-64-v4", model.kernels.library)
    assert bool(model.kernels.lowest) == bool(model.report.int16_error) == (precisions == INT16)


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_emulated_integers_are_the_processors_own(portable, monkeypatch, precision):
    best = instruction_sets.best_instruction_set()
    target, results = Target("cpu", best.name, Precisions(precision)), []
    for instruction_set in (best, best.emulated()):
        monkeypatch.setitem(INSTRUCTION_SETS, best.name, instruction_set)
        model = specialising.specialise(portable, ConversionOptions(verify=False), target)
        assert model.kernels.lowest
        results += OrtRunner(model, []).run({"x0": floats(40, 128)})
    np.testing.assert_array_equal(*results)
