"""The instruction sets that our kernels are generated for, and which of them this machine gets."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # Floats in a vector.
    registers: int
    widest_tile: int  # In vectors.
    llvm_processor: str
    flags: str  # As Linux names them.
    llvm_features: str = ""
    has_spare_adders: bool = False  # They do not share ports with the multipliers.
    is_emulated: bool = False

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction multiplies integers and adds them up."""
        return "vnni" in self.flags

    @property
    def runs_here(self) -> bool:
        return processor_flags() >= set(self.flags.split())

    def emulated(self) -> InstructionSet:
        """The same kernels, with the same vectors and tiles, in the instructions that every one of these sets has."""
        return replace(self, llvm_processor="x86-64-v3", llvm_features="", is_emulated=True)


_AVX2 = "avx2 fma bmi1 bmi2 f16c movbe abm"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
# Best first.
INSTRUCTION_SETS = {
    "avx512-amd": InstructionSet(
        "avx512-amd", 16, 32, 5, "x86-64-v4", f"{_AVX512} avx512_vnni sse4a", "+avx512vnni", has_spare_adders=True
    ),
    "avx512-vnni": InstructionSet("avx512-vnni", 16, 32, 5, "x86-64-v4", f"{_AVX512} avx512_vnni", "+avx512vnni"),
    "avx512": InstructionSet("avx512", 16, 32, 5, "x86-64-v4", _AVX512),
    "avx2-vnni": InstructionSet("avx2-vnni", 8, 16, 3, "x86-64-v3", f"{_AVX2} avx_vnni", "+avxvnni"),
    "avx2": InstructionSet("avx2", 8, 16, 3, "x86-64-v3", _AVX2),
}
# For the code that launches a GPU's kernels, and that emulates them for their check.
CUDA_HOST = replace(INSTRUCTION_SETS["avx2"], name="cuda")
NO_KERNELS = "none"


def best_instruction_set(highest: str = "") -> InstructionSet | None:
    return next(iter(usable_instruction_sets(highest)), None)


def usable_instruction_sets(highest: str = "") -> list[InstructionSet]:
    """Best first. `highest` defaults to the environment's PADDLE_ORT_KERNELS."""
    names = [*INSTRUCTION_SETS, NO_KERNELS]
    highest = (highest or os.environ.get("PADDLE_ORT_KERNELS") or names[0]).strip().lower()
    if highest not in names:
        raise ValueError(f"The kernels must be one of {names}, not {highest!r}. See PADDLE_ORT_KERNELS.")
    allowed = list(INSTRUCTION_SETS.values())[names.index(highest) :]
    return [item for item in allowed if item.runs_here]


@functools.cache
def processor_flags() -> set[str]:
    """Empty but on x86-64 Linux, the one system whose libraries we can write."""
    if sys.platform == "linux" and platform.machine() == "x86_64":
        with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as info:
            return set(next((line for line in info if line.startswith("flags")), "").split())
    return set()
