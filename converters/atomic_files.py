"""Writes files so that a failure leaves those that were there as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".paddle-ort-"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Gives a stand-in for `path`. At the end it moves there, after any files that were written beside it."""
    import tempfile  # A warm start writes nothing.

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL_PREFIX) as folder:
        yield Path(folder, path.name)
        for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
            written.replace(path.with_name(written.name))
