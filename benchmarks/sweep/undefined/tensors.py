"""For the operators that index, rearrange, reduce and multiply."""

from benchmarks.sweep.undefined import Undefined

CASES: list[Undefined] = []
