"""One arena for the working memory of all our sessions, and the way to give it back to the operating system."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

from converters import runtime

# The ONNX model y = Neg(x), written out because importing onnx would double a warm start.
_ONE_NODE_MODEL = (
    b'\x08\t:&\n\x0b\n\x01x\x12\x01y"\x03Neg\x12\x01gZ\t\n\x01x\x12\x04\n\x02\x08\x01b\t\n\x01y\x12\x04\n\x02\x08\x01'
    b"B\x04\n\x00\x10\x14"
)


class Arena:
    """Shared, so that the stages of a pipeline reuse each other's memory rather than each keeping its peak."""

    def __init__(self) -> None:
        self.floor: int | None = None  # Resident bytes before the first run since the last release.
        self._lock = threading.Lock()
        self._session: ort.InferenceSession | None = None

    def serve(self, options: ort.SessionOptions) -> None:
        with self._lock:
            if self._session is None:
                kind = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
                ort.create_and_register_allocator(kind, ort.OrtArenaCfg({}))
                self._session = runtime.open_session(_ONE_NODE_MODEL, b"", _on_shared_arena(runtime.quiet_options()))
                # An arena never frees its first region, so that must be this small one and not a model's large one.
                self._session.run(None, {"x": np.zeros(1, np.float32)})
        _on_shared_arena(options)

    def shrink(self, budget: int, evacuate: Callable[[], None] = lambda: None) -> int:
        """Frees only once the process has grown by more than the budget, since freed pages must be faulted in again."""
        floor = self.floor
        if budget and floor is None:
            return 0
        before = resident_bytes()
        if budget and floor is not None and before - floor <= budget:
            self.floor = min(floor, before)  # What others free must not hide our growth.
            return 0
        self.floor = None
        evacuate()
        if self._session is not None:
            release_arena(self._session, "cpu:0")
        runtime.trim_heap()
        return max(0, before - resident_bytes())

    def forget(self) -> None:
        """After a fork: another thread may have held the arena's lock, so the child starts a new one."""
        self.floor, self._lock, self._session = None, threading.Lock(), None


arena = Arena()


def release_arena(session: ort.InferenceSession, name: str) -> None:
    """ONNX Runtime shrinks only at the end of a run. One that is cancelled before it starts needs no inputs."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", name)
    options.terminate = True
    options.log_severity_level = 4
    binding = session.io_binding()
    binding.bind_output(session.get_outputs()[0].name)
    with contextlib.suppress(RuntimeError):  # Says that the run was cancelled.
        session.run_with_iobinding(binding, options)


def resident_bytes(pid: int | str = "self") -> int:
    if sys.platform != "linux":
        import psutil

        return psutil.Process(pid if isinstance(pid, int) else None).memory_info().rss
    descriptor = os.open(f"/proc/{pid}/statm", os.O_RDONLY)
    try:
        return int(os.read(descriptor, 128).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(descriptor)


def _on_shared_arena(options: ort.SessionOptions) -> ort.SessionOptions:
    options.add_session_config_entry("session.use_env_allocators", "1")
    return options
