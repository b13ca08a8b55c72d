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


def why_undefined(operators: Collection[str], mutation: str) -> str:
    for module in pkgutil.iter_modules(__path__):
        for case in importlib.import_module(f"{__name__}.{module.name}").CASES:
            if set(case.operators.split()) & set(operators) and re.search(case.mutations, mutation):
                return case.reason
    return ""
