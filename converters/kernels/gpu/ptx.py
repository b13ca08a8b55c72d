"""Turns a kernel into PTX, which NVIDIA's driver compiles for whichever GPU it has."""

from __future__ import annotations

import llvmlite.binding as llvm

from converters.kernels.gpu.blocks import Kernel
from converters.kernels.gpu.emulation import Body
from converters.kernels.language import Int, Module, perform
from converters.runtime.control import GPU_ENTRY

_OLDEST_GPU = "sm_60"
_GIVEN = 3  # Arguments that the entry adds: the block, the thread and the shared memory.


def as_llvm(kernel: Kernel, body: Body, argument_count: int) -> str:
    def barrier() -> None:
        perform('call void asm sideeffect "bar.sync 0;", "~{memory}"() convergent')

    def write(*arguments: Int) -> None:
        body(arguments, barrier)

    own = Module()
    name = own.function(write, _GIVEN + argument_count).name
    arguments = ", ".join(f"i64 %a{index}" for index in range(argument_count))
    inlined = own.text([name]).replace("define hidden", "define internal")
    inlined = inlined.replace("noinline", "convergent alwaysinline")
    return f"""{inlined}
@shared = internal addrspace(3) global [{kernel.shared_bytes + 1} x i8] undef, align 16
define ptx_kernel void @{GPU_ENTRY}({arguments}) convergent "nvvm.maxntid"="{kernel.THREADS}" {{
%block32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%thread32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%block = zext i32 %block32 to i64
%thread = zext i32 %thread32 to i64
call i64 @{name}(i64 %block, i64 %thread, i64 ptrtoint (ptr addrspace(3) @shared to i64), {arguments})
ret void
}}"""


def compiled(text: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(_OLDEST_GPU, "+ptx63", opt=2)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)
