"""Where the cache lies, and who may read and write it. Whoever can write there chooses the code that we run."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

_ROOT_USER = 0
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_OTHERS_READ = stat.S_IRGRP | stat.S_IROTH
_OTHERS_ENTER = stat.S_IXGRP | stat.S_IXOTH


def cache_root() -> Path:
    if chosen := os.environ.get("PADDLE_ORT_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("paddle-ort", appauthor=False)


def private_folder(name: str) -> Path:
    """A folder of the cache, to write in. Raises OSError unless it can be made so that no other user can."""
    folder = cache_root() / name
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "getuid"):
        status = folder.stat()
        if status.st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        if status.st_mode & _OTHERS_WRITE:
            folder.chmod(0o700)
    return folder


def trusted_folder(name: str) -> Path:
    """A folder of the cache, to read from. It need not exist. Raises OSError if it cannot be trusted."""
    folder = cache_root() / name
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        require_trust(folder, folder.stat())
    return folder


def require_trust(path: Path, status: os.stat_result) -> None:
    if not hasattr(os, "getuid"):
        return
    if status.st_uid not in (_ROOT_USER, os.getuid()):
        raise PermissionError(f"{path} belongs to user {status.st_uid}, who is neither root nor this user")
    if status.st_mode & _OTHERS_WRITE:
        raise PermissionError(f"other users can write {path}")


def share(path: Path) -> None:
    """Lets every user read a file or folder in the cache, and reach it."""
    for item in (path, *path.rglob("*"), *path.parents):
        if item.is_relative_to(cache_root()):
            mode = item.stat().st_mode
            wanted = mode | _OTHERS_READ | (_OTHERS_ENTER if stat.S_ISDIR(mode) else 0)
            if wanted != mode:
                item.chmod(wanted)
