"""Which Paddle is installed. Where releases answer differently, a lowering follows the installed one."""

from __future__ import annotations

import paddle


def paddle_before(major: int, minor: int) -> bool:
    """A build from source calls itself 0.0.0, and counts as the newest."""
    installed = tuple(int(part) for part in paddle.__version__.split(".")[:2])
    return (0, 0) < installed < (major, minor)
