"""The environment variables that steer a program from outside. `paddle-ort exec` has an option for each."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from converters.errors import ModelError
from converters.options import FLOAT32
from converters.sources.files import PathLike, Source
from predictor.settings import PRECISION_VARIABLE, Settings, cpu_precisions_named

if TYPE_CHECKING:
    from predictor.settings.plan import Plan

THREADS_VARIABLE = "PADDLE_ORT_THREADS"
NO_FALLBACK_VARIABLE = "PADDLE_ORT_NO_FALLBACK"
PLAN_VARIABLE = "PADDLE_ORT_PLAN"
LOG_VARIABLE = "PADDLE_ORT_LOG"
RECORD_VARIABLE = "PADDLE_ORT_RECORD"
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("", "0", "false", "no", "off"), False)


def apply_environment(settings: Settings) -> None:
    """The variables override a program that was written for Paddle. For one written for us, they are defaults."""
    overrides = "PADDLE_ORT_EXEC" in os.environ and not settings.plan
    may_set_threads = overrides or not settings.threads
    may_set_precision = overrides or not settings.cpu_precisions
    may_set_device = overrides or not settings.gpu.enabled

    if may_set_precision and (precision := os.environ.get(PRECISION_VARIABLE)):
        settings.cpu_precisions = cpu_precisions_named(precision)
    settings.cpu_precisions = settings.cpu_precisions or FLOAT32

    own_threads = settings.threads
    assert settings.source is not None
    if may_set_precision and may_set_device and (plan := plan_for(settings.source, plan_paths())):
        settings.adopt(plan)
    if not may_set_threads:
        settings.threads = own_threads
    elif (threads := threads_wanted()) is not None:
        settings.threads = threads

    if is_on(NO_FALLBACK_VARIABLE):
        settings.fallback = False


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if (meaning := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f"{variable} must be 1 or 0, not {value!r}.")
    return meaning


def threads_wanted() -> int | None:
    if not (value := os.environ.get(THREADS_VARIABLE, "").strip()):
        return None
    if not value.isdecimal():
        raise ValueError(f"{THREADS_VARIABLE} must be a whole number, or 0 for one on each core, not {value!r}.")
    return int(value)


def plan_paths() -> list[str]:
    return [path for path in os.environ.get(PLAN_VARIABLE, "").split(os.pathsep) if path]


def plan_for(source: Source, paths: Iterable[PathLike]) -> Plan | None:
    plans = plans_by_digest(paths)
    return plans.get(source.digest()) if plans else None


def plans_by_digest(paths: Iterable[PathLike]) -> dict[str, Plan]:
    """Each path is a plan, or a folder of them."""
    plans: dict[str, Plan] = {}
    files: dict[str, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        from predictor.settings.plan import Plan  # A warm start without plans does not need it.

        found = sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]
        if not path.exists() or not found:
            raise ModelError(f"There is no tuning plan at {path}. Make one with `paddle-ort tune`.")
        for file in found:
            plan = Plan.load(file)
            if plans.setdefault(plan.model_digest, plan) != plan:
                raise ModelError(f"{files[plan.model_digest]} and {file} are plans for the same model. Give only one.")
            files[plan.model_digest] = file
    return plans
