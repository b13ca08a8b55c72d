"""A fixed set of clones."""

from __future__ import annotations

from collections.abc import Iterator

from predictor.config.analysis_config import AnalysisConfig
from predictor.predictor import ONNXRuntimePredictor


class PredictorPool:
    """One predictor and `size - 1` clones, usually one for each worker thread."""

    def __init__(self, config: AnalysisConfig, size: int = 1) -> None:
        if size < 1:
            raise ValueError(f"A pool needs at least 1 predictor, not {size}.")
        first = ONNXRuntimePredictor(config)
        self._predictors = [first, *(first.clone() for _ in range(size - 1))]

    def retrieve(self, index: int) -> ONNXRuntimePredictor:
        if not 0 <= index < len(self):
            raise IndexError(f"The pool has predictors 0 to {len(self) - 1}; there is no {index}.")
        return self._predictors[index]

    def __len__(self) -> int:
        return len(self._predictors)

    def __iter__(self) -> Iterator[ONNXRuntimePredictor]:
        return iter(self._predictors)
