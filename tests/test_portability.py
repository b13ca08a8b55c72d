"""The paths for systems without Linux's calls, run here with those calls taken away from every process."""

import numpy as np
import paddle

from tests.models import ROOT, dense_answer, script
from tests.oracle import export, floats

WITHOUT_LINUX = """
import os, sys, sysconfig
sysconfig.get_config_vars()  # It finds them by the platform's name.
sys.platform = "linux-like"  # Libraries test for the prefix, and we for the whole.
for name in ("fork", "killpg", "sched_getaffinity"):
    delattr(os, name)
"""
PROGRAM = """
    import os, sys, warnings, numpy, predictor
    assert not hasattr(os, "fork")
    warnings.simplefilter("ignore", predictor.FallbackWarning)
    for folder in sys.argv[1:]:
        model = predictor.create_predictor(predictor.Config(folder))
        feeds = [numpy.ones([abs(n) for n in spec.paddle_shape], spec.dtype) for spec in model.inputs]
        total = model.clone().run(feeds)[0].sum()
        print(model.backend, model.report.verification.status, f"{total:.1f}", model.try_shrink_memory(0) >= 0)
"""


def test_converting_verifying_and_falling_back(dense, legacy_dense, unconvertible, cache_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    # Its output is discrete, so verification edits the program to look further in.
    discrete = export(tmp_path / "discrete", lambda x: paddle.argmax(paddle.cumsum(x, 1), 1), floats(2, 4))
    printed = script(PROGRAM, dense, legacy_dense, discrete, unconvertible, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    *converted, fallback = printed.splitlines()
    total = dense_answer(np.ones(4)).sum()
    assert converted == [f"onnxruntime verified {value:.1f} True" for value in (total, total, 3)]
    assert fallback.startswith("paddle ")
    assert fallback.endswith(" 6.0 True")
