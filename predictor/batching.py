"""Whether rows from different callers may share a run."""

from __future__ import annotations

import numpy as np

from converters.converted import is_marked_rows_apart
from converters.errors import ChildDiedError
from converters.options import Feeds
from converters.runtime.tolerance import compare
from converters.sources.files import OnnxSource
from converters.worker.jobs import Job, run_job
from predictor.errors import RunError
from predictor.predictor import ONNXRuntimePredictor


def is_proved(model: ONNXRuntimePredictor) -> bool:
    source = model.settings.source
    if not isinstance(source, OnnxSource) or (model.settings.plan and model.settings.plan.graph):
        return is_marked_rows_apart(model.get_model_metadata().custom_metadata_map)
    try:  # Not from its metadata, which may have outlived an edit of the graph.
        return run_job(Job.PROVE_ROWS_APART, model.settings.conversion_options(), source.model)
    except (ChildDiedError, OSError):  # A slim deployment.
        return False


def probes_agree(model: ONNXRuntimePredictor, sample: Feeds) -> bool:
    """A request's results must be the same alone as between two others that are quite unlike it."""
    rng = np.random.default_rng(0)
    other = {
        name: (x * rng.uniform(-8, 8, x.shape) if x.dtype.kind == "f" else x * 0).astype(x.dtype)
        for name, x in sample.items()
    }
    parts, rows = [other, sample, other], len(next(iter(sample.values())))
    try:
        alone = [np.concatenate(outputs) for outputs in zip(*map(model.run, parts))]
        together = model.run({name: np.concatenate([part[name] for part in parts]) for name in sample})
    except (RunError, ValueError):
        return False
    middle = slice(rows, 2 * rows)
    return all(
        len(got) == len(want) == 3 * rows and not compare(got[middle], want[middle]).problem
        for got, want in zip(together, alone)
    )
