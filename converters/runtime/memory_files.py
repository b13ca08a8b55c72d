"""Files that lie in memory, for what must not reach the disk."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MFD_CLOEXEC = 1


@contextlib.contextmanager
def memory_files(files: dict[str, Any]) -> Iterator[Path]:
    """A folder that shows each buffer under its name. On Linux only links touch the disk; the bytes stay in memory."""
    import tempfile  # A warm start needs no folder.

    with tempfile.TemporaryDirectory(prefix="paddle-ort-") as folder, contextlib.ExitStack() as stack:
        for name, data in files.items():
            path = Path(folder, name)
            if sys.platform == "linux":
                descriptor = memory_descriptor()
                stack.callback(os.close, descriptor)
                path.symlink_to(f"/proc/self/fd/{descriptor}")
            path.write_bytes(data)
        yield Path(folder)


def memory_descriptor() -> int:
    """Linux only. From libc, since some builds of Python, such as conda's, lack os.memfd_create."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"paddle-ort", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "Cannot make a file in memory")
    return descriptor
