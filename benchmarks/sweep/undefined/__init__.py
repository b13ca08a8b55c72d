"""Where Paddle's own answer is undefined, so that another value is no fault. Each module here has a table, `CASES`."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Collection
from typing import NamedTuple


class Undefined(NamedTuple):
    operators: str  # Names, between spaces. The model must have one of them.
    mutations: str  # A pattern, searched for in the mutation's name.
    reason: str
    problem: str = "^output"  # Searched for in the finding. By default any other value, and no error of Paddle's.
    only_on_a_gpu: bool = False


def why_undefined(operators: Collection[str], mutation: str, problem: str, on_a_gpu: bool = False) -> str:
    for module in pkgutil.iter_modules(__path__):
        for case in importlib.import_module(f"{__name__}.{module.name}").CASES:
            if case.only_on_a_gpu and not on_a_gpu:
                continue
            has_operator = set(case.operators.split()) & set(operators)
            if has_operator and re.search(case.mutations, mutation) and re.search(case.problem, problem):
                return case.reason
    return ""
