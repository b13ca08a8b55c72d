"""Writes a model's regions as a library that runs them on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from converters.graph.formulas import Size
from converters.kernels import planning, threads
from converters.kernels.atomics import load_shared
from converters.kernels.interface import Api, RegionCall, register
from converters.kernels.language import (
    WORD_BYTES,
    Function,
    Int,
    Module,
    Variable,
    at_least,
    load_word,
    loop,
    module,
    stack,
    store,
    when,
)
from converters.kernels.records import Job, LayerPlan
from converters.kernels.regions import Region
from converters.kernels.tables import KernelWriter, Tables
from converters.options import Precisions
from converters.runtime.control import CANCELLED, SHRINK, THREADS
from converters.runtime.instruction_sets import InstructionSet


@dataclass
class Written:
    module: Module
    entry: Function
    tables: list[Tables]  # For each region.


def write_library(regions: Sequence[Region], target: InstructionSet, forms: Sequence[Precisions]) -> Written:
    whole = Module()
    tables: list[Tables] = []

    def write_entry(options: Int, base: Int) -> Int:
        api, kernels = Api(base), KernelWriter(target, forms)
        tables.extend(map(kernels.describe, regions))
        find_bands = planning.write_bands()
        most_reads = max(len(layer.reads) for region in regions for layer in region.layers)
        worker = threads.write_worker(kernels.functions, most_reads, find_bands)
        run = whole.function(functools.partial(_write_run, api, planning.write_planner(find_bands), worker), 3)
        writers = (_RegionWriter(api, region, table, run) for region, table in zip(regions, tables))
        return register(api, options, [whole.function(writer.write, 1) for writer in writers])

    return Written(whole, whole.function(write_entry, 2), tables)


def _write_run(api: Api, plan: Function, worker: Function, context: Int, address: Int, _: Int) -> Int:
    job = Job(address)
    job.threads = at_least(load_shared(job.control + THREADS * WORD_BYTES), 1)
    job.shrink = load_word(job.control + SHRINK * WORD_BYTES)
    plan(address)
    place = api.get("GetTensorMemoryInfo", api.get("KernelContext_GetInput", context, 0))
    allocator = api.get("KernelContext_GetAllocator", context, place)
    status = Variable(api.call("AllocatorAlloc", allocator, threads.memory_bytes(job), memory := stack(WORD_BYTES)))
    with when(status.value == 0):
        job.memory = load_word(memory)
        threads.clear_counters(job)
        status.value = api.call("KernelContext_ParallelFor", context, worker.address, job.threads, 0, address)
        api.call("AllocatorFree", allocator, job.memory)
    api.call("ReleaseAllocator", allocator)
    is_cancelled = load_shared(job.control + CANCELLED * WORD_BYTES) > 0
    api.fail_if(is_cancelled & (status.value == 0), "the run was cancelled")
    return status.value


@dataclass
class _RegionWriter:
    api: Api
    region: Region
    tables: Tables
    run: Function

    def write(self, context: Int) -> Int:
        region, job = self.region, Job(stack(Job.BYTES))
        call = RegionCall(self.api, context, region, self.tables.constants.size, self.tables.control_words)
        job.set(layers=self.tables.layers(call.control, len(region.tensors)), reads=self.tables.reads)
        job.set(plans=stack(len(region.tensors) * LayerPlan.BYTES), batch=call.size_of(region.batch))
        job.set(inputs=len(region.tensors) - len(region.layers), count=len(region.tensors))
        job.set(control=call.control, constants=call.constants)
        self._fill_plans(job, call.size_of)
        for index, tensor in enumerate(region.tensors):
            if tensor.value is not None:
                job.plan(index).data = call.addresses[tensor.value]
        return self.run(context, job.address, 0)

    def _fill_plans(self, job: Job, size_of: Callable[[Size], Int]) -> None:
        """Many tensors have the same sizes, so each different one is worked out once, and a table says whose it is."""
        rows = [(*tensor.sizes, self.tables.scratch_bytes.get(tensor, 0)) for tensor in self.region.tensors]
        places = {size: index for index, size in enumerate(dict.fromkeys(size for row in rows for size in row))}
        values = stack(len(places) * WORD_BYTES)
        for size, index in places.items():
            store(values + index * WORD_BYTES, size_of(size))
        table = module().data(np.array([[places[size] for size in row] for row in rows], np.int64).tobytes())
        for index in loop(0, len(rows)):
            for position, name in enumerate(("batch", "height", "width", "scratch_bytes")):
                place = load_word(table + (index * 4 + position) * WORD_BYTES)
                setattr(job.plan(index), name, load_word(values + place * WORD_BYTES))
