"""The models to sweep: the rows of the tests' differential tables, and the cases of a corpus."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from converters.options import Feeds
from tests import oracle

_TABLES = Path(oracle.__file__).parent / "converters" / "lowerings"


@dataclass(frozen=True)
class Subject:
    name: str
    feeds: Feeds  # An input that suits it.
    save: Callable[[Path], Path]  # Given an empty folder, returns the model's.
    part: Callable[[int], Subject] | None = None  # The model of one output alone, where that can be had.


def from_tables() -> Iterator[Subject]:
    """Named FAMILY.ROW. Each comes again as FAMILY.ROW.free, with every axis free."""
    for path in sorted(_TABLES.glob("test_*.py")):
        family = path.stem.removeprefix("test_")
        module = importlib.import_module(f"tests.converters.lowerings.{path.stem}")
        draws = [_drawing(name, draw, module.X[:3]) for name, draw in getattr(module, "DRAWS", {}).items()]
        for parameter in (*getattr(module, "CASES", ()), *draws):
            (row,) = parameter.values
            if row.declines or any(mark.name == "skipif" and mark.args[0] for mark in parameter.marks):
                continue
            yield from_row(f"{family}.{row.name}", row)
            if row.dynamic != "all" and any(array.ndim > 1 for array in row.inputs):
                yield from_row(f"{family}.{row.name}.free", replace(row, dynamic="all"))


def _drawing(name: str, draw: Callable[..., Any], x: np.ndarray) -> Any:
    return oracle.case(name, lambda x: (draw(x), x * 2), x, legacy=name == "batch_like")


def from_row(name: str, row: oracle.Case) -> Subject:
    def save(function: Callable[..., Any], folder: Path) -> Path:
        return oracle.export(folder, function, *row.inputs, dynamic=row.dynamic, legacy=row.legacy, traced=row.traced)

    def part(index: int) -> Subject:
        def one_output(*inputs: Any) -> Any:
            # Paddle will not save a model that ignores an input.
            return paddle.utils.flatten(row.function(*inputs))[index], list(map(paddle.shape, inputs))

        return Subject(f"{name}[{index}]", feeds, functools.partial(save, one_output))

    feeds = {f"x{index}": array for index, array in enumerate(row.inputs)}
    return Subject(name, feeds, functools.partial(save, row.function), None if row.traced else part)


def from_corpus(corpus: Path) -> Iterator[Subject]:
    """Named corpus.CASE. A case is a model's folder with samples.npz, whose keys in0/NAME are an input."""
    for case in sorted(path.parent for path in corpus.glob("*/samples.npz")):
        with np.load(case / "samples.npz") as samples:
            feeds = {key.removeprefix("in0/"): samples[key] for key in samples if key.startswith("in0/")}
        yield Subject(f"corpus.{case.name}", feeds, lambda _, case=case: case)
