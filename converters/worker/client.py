"""Starts, talks to and stops a worker process."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from converters.errors import ChildDiedError
from converters.runtime.memory_files import memory_descriptor
from converters.worker.channel import Channel
from converters.worker.isolation import describe_exit, unwrap

IDLE_SECONDS = 15.0
_SIGNAL_BASE = 128  # The worker exits with this plus the signal that killed its job.


class Worker:
    """A child process that runs one job at a time; a job may exchange further messages."""

    def __init__(self, interpreter: str | None = None) -> None:
        self.interpreter = interpreter
        self._log = _anonymous_file()
        self._log_offset = 0
        self._stage = "starting"
        scratch = tempfile.mkdtemp(prefix="paddle-ort-")
        path = [] if interpreter else _outside_user_folders(sys.path)
        script = Path(__file__).with_name("__main__.py")
        try:
            self.process = subprocess.Popen(
                [interpreter or sys.executable, "-P", str(script), str(os.getpid()), json.dumps(path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=scratch,
                env=_environment(scratch, inherit_path=not interpreter),
                start_new_session=True,  # Ctrl-C is for the parent to handle, and one signal stops the whole group.
            )
        except OSError as error:
            shutil.rmtree(scratch)
            raise ChildDiedError(f"The worker could not start: {error}") from None
        assert self.process.stdin and self.process.stdout
        self._channel = Channel(self.process.stdout, self.process.stdin)
        self.stop = weakref.finalize(self, _stop, self.process, self._log, scratch)
        _workers.add(self)

    @property
    def alive(self) -> bool:
        return self.stop.alive and self.process.poll() is None

    def exchange(
        self,
        message: tuple[Any, ...],
        time_limit: float | None = None,
        verbose: bool = False,
        listener: Callable[[str], None] | None = None,
    ) -> Any:
        """Sends (Job, args) to start a job, or anything to a job that waits; returns the answer."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        timer = threading.Timer(min(time_limit or 0, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        try:
            if time_limit:
                timer.start()
            outcome = self._converse(message, verbose, listener)
        except (EOFError, OSError):
            cause = f"ran past its time limit of {time_limit:g} s" if expired.is_set() else self._cause_of_death()
            self.stop()
            raise ChildDiedError(f"The worker {cause} while {self._stage}") from None
        except BaseException:  # Ctrl-C: the job would go on, and answer the next request.
            self.stop()
            raise
        finally:
            timer.cancel()
        return unwrap(outcome)

    def kill(self) -> None:
        """From any thread; a waiting `exchange` then raises."""
        _kill(self.process)

    def _converse(self, message: tuple[Any, ...], verbose: bool, listener: Callable[[str], None] | None) -> Any:
        self._channel.send(*message)
        while True:
            kind, content = self._channel.receive()
            if verbose:
                print(self._read_log(), end="", file=sys.stderr)
            if kind != "progress":
                self._log.truncate(0)
                self._log_offset = self._log.seek(0)
                return content
            self._stage = content
            if listener:
                listener(content)

    def _read_log(self) -> str:
        self._log.seek(self._log_offset)
        text = self._log.read()
        self._log_offset += len(text)
        return text.decode(errors="replace")

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.kill()
        status = self.process.wait()
        last_words = self._read_log().strip().rpartition("\n")[2]
        if "ModuleNotFoundError" in last_words:
            return (
                f"lacks a package ({last_words}). It needs paddlepaddle and paddle2onnx on Python 3.11 or 3.12; "
                "PADDLE_ORT_PYTHON can name another interpreter that has paddle-ort. It stopped"
            )
        cause = describe_exit(_SIGNAL_BASE - status if status > _SIGNAL_BASE else status)
        return f"{cause} ({last_words[:300]})" if last_words and 0 < status < _SIGNAL_BASE else cause

    def _disown(self) -> None:
        """In a forked copy of the parent: the worker is not ours to use, stop or keep alive."""
        if self.stop.detach():
            with Path(os.devnull).open("r+b") as null:
                for pipe in (self.process.stdin, self.process.stdout):
                    os.dup2(null.fileno(), pipe.fileno(), inheritable=False)  # type: ignore[union-attr]
            self.process.returncode = 0
            _inherited.append(self)  # Closing a pipe would wait for a lock that a vanished thread may hold.


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.worker: Worker | None = None
        self.idle_timer: threading.Timer | None = None


_shared = _Shared()
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_inherited: list[Worker] = []


@contextlib.contextmanager
def shared_worker(interpreter: str | None = None) -> Iterator[Worker]:
    """This process's conversion worker, to one thread at a time. It stops after IDLE_SECONDS without a job."""
    shared = _shared
    with shared.lock:
        if shared.idle_timer:
            shared.idle_timer.cancel()
        if shared.worker and (not shared.worker.alive or shared.worker.interpreter != interpreter):
            shared.worker.stop()
            shared.worker = None
        shared.worker = shared.worker or Worker(interpreter)
        try:
            yield shared.worker
        finally:
            shared.idle_timer = threading.Timer(IDLE_SECONDS, stop_shared_worker)
            shared.idle_timer.daemon = True
            shared.idle_timer.start()


def stop_shared_worker() -> None:
    """Does nothing while a job runs."""
    if _shared.lock.acquire(blocking=False):
        try:
            if _shared.worker:
                _shared.worker.stop()
            if _shared.idle_timer:
                _shared.idle_timer.cancel()
            _shared.worker = None
        finally:
            _shared.lock.release()


def _after_fork() -> None:
    global _shared
    for worker in list(_workers):
        worker._disown()
    _shared = _Shared()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _anonymous_file() -> IO[bytes]:
    if sys.platform == "linux":  # Paddle's messages can quote a model that must not reach the disk.
        import fcntl

        descriptor = memory_descriptor()
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return os.fdopen(descriptor, "r+b", 0)
    return tempfile.TemporaryFile("a+b", 0)


def _outside_user_folders(entries: list[str]) -> list[str]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    users = {os.path.realpath(os.curdir), os.path.realpath(Path(script).parent if script else os.curdir)}
    return [path for entry in entries if (path := os.path.realpath(entry)) not in users]


def _environment(scratch: str, inherit_path: bool) -> dict[str, str]:
    # Paddle's FLAGS_* would change the reference, and PADDLE_ORT_EXEC would hand the worker our paddle.inference.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FLAGS_", "PADDLE_ORT_EXEC"))}
    inherited = env.get("PYTHONPATH", "").split(os.pathsep) if inherit_path else []
    env["PYTHONPATH"] = os.pathsep.join(_outside_user_folders(inherited))
    env["PYTHONWARNINGS"] = "ignore"
    env["CUDA_VISIBLE_DEVICES"] = ""
    # Thread pools do not survive the fork that each job starts with.
    env |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return env | dict.fromkeys(("TMPDIR", "PADDLE_ORT_SCRATCH"), scratch)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if not hasattr(os, "killpg"):
            process.kill()
        elif process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)


def _stop(process: subprocess.Popen[bytes], log: IO[bytes], scratch: str) -> None:
    _kill(process)
    process.wait()
    for file in (process.stdin, process.stdout, log):
        with contextlib.suppress(OSError):
            file.close()  # type: ignore[union-attr]
    shutil.rmtree(scratch, ignore_errors=True)
