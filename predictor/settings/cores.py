"""How many cores this process may really use. ONNX Runtime counts the machine's."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path


def available_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, cgroup_quota())))


def default_threads() -> int:
    """One for each physical core: two threads of one core share its vector units."""
    cores = set()
    with contextlib.suppress(OSError, AttributeError):
        for cpu in os.sched_getaffinity(0):
            cores.add(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
    return min(available_cores(), len(cores) or available_cores())


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """In cores: the tightest limit on this process's cgroup or any above it, v1 or v2."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                relative = Path(group.lstrip("/"))
                # In v1 the mount need not list the controllers in the order that the membership does.
                mounts = [path for path in root.iterdir() if "cpu" in path.name.split(",")] if controllers else [root]
                quotas += [_quota_in(mount / folder) for mount in mounts for folder in (relative, *relative.parents)]
    return min(quotas)


def _quota_in(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit, as does -1.
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
