"""Turns LLVM's text into a shared library for x86-64 Linux, with no compiler or linker on the machine.

The code imports nothing and has one entry, so linking is only laying its sections end to end.
"""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_D_TAG, ENUM_P_TYPE_BASE, ENUM_RELOC_TYPE_x64

from converters.kernels.language import Module
from converters.runtime.instruction_sets import InstructionSet
from converters.worker.isolation import Child, unwrap

_ENTRY = "RegisterCustomOps"
_MAX_PROCESSES = 4
_PAGE = 4096
_RELATIVE = {ENUM_RELOC_TYPE_x64[name] for name in ("R_X86_64_PC32", "R_X86_64_PLT32")}
_READ, _WRITE, _EXECUTE = 4, 2, 1
# Where the loader's tables lie in the first page, after the file's header and the segments'.
_HASHES, _SYMBOLS, _NAMES = 512, 576, 640
_HEADER, _SEGMENT, _SYMBOL = (struct.Struct(layout) for layout in ("<4s3B9xHHIQQQI6H", "<II6Q", "<IBBHQQ"))


def shared_library(module: Module, entry: str, target: InstructionSet, compiled: dict[str, bytes]) -> bytes:
    """`compiled` has the object file of each definition from earlier calls for this target, and gains the new ones."""
    new = sorted(module.definitions.keys() - compiled.keys(), key=lambda name: (len(module.definitions[name]), name))
    shares = _shares(new)
    objects = side_by_side(lambda names: _compile(module.text(names), target), shares)
    compiled |= {name: code for names, code in zip(shares, objects) for name in names}
    return _link(list(dict.fromkeys(compiled.values())), entry)


def side_by_side(work: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """As `map`, in a few forks, since llvmlite works under one lock."""
    shares, results = _shares(items), [None] * len(items)
    children = [Child(lambda share: list(map(work, share)), (share,)) for share in shares]
    for index, outcome in enumerate([child.wait() for child in children]):
        results[index :: len(shares)] = unwrap(outcome)
    return results


def _shares(items: list[Any]) -> list[list[Any]]:
    count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES, len(items))
    return [items[index::count] for index in range(count)]


def _compile(text: str, target: InstructionSet) -> bytes:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    # Without the second, LLVM would take each multiply-add of integers apart.
    features = ",".join(filter(None, ["-prefer-256-bit", "+fast-dpwssd", target.llvm_features]))
    machine = llvm.Target.from_triple("x86_64-unknown-linux-gnu").create_target_machine(
        target.llvm_processor, features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # No more than these: the code is already as it should be, and other passes would call memset.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return machine.emit_object(module)


def _link(objects: Sequence[bytes], entry: str) -> bytes:
    files, image = [ELFFile(io.BytesIO(code)) for code in objects], bytearray(_PAGE)
    sections = {(elf, index): section for elf in files for index, section in enumerate(elf.iter_sections())}
    places: dict[tuple[ELFFile, int], int] = {}

    def add_sections(writable: bool) -> None:
        for key, section in sections.items():
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and bool(section["sh_flags"] & SH_FLAGS.SHF_WRITE) == writable:
                places[key] = len(image)
                image.extend(section.data() + bytes(-section["sh_size"] % 64))

    add_sections(writable=False)
    image.extend(bytes(-len(image) % _PAGE))
    data_start = len(image)
    add_sections(writable=True)
    symbols = {elf: list(elf.get_section_by_name(".symtab").iter_symbols()) for elf in files}
    addresses = {
        symbol: places[elf, symbol["st_shndx"]] + symbol["st_value"]
        for elf in files
        for symbol in symbols[elf]
        if (elf, symbol["st_shndx"]) in places
    }
    by_name = {symbol.name: address for symbol, address in addresses.items()}
    for (elf, _), section in sections.items():
        for offset, kind, index, addend in (
            struct.iter_unpack("<QIIq", section.data()) if section["sh_type"] == "SHT_RELA" else ()
        ):
            symbol, here = symbols[elf][index], places[elf, section["sh_info"]] + offset
            if kind not in _RELATIVE:
                raise ValueError(f"The kernels need a relocation of type {kind}.")
            if (address := addresses.get(symbol, by_name.get(symbol.name))) is None:
                raise ValueError(f"The kernels call {symbol.name}, which they must not.")
            struct.pack_into("<i", image, here, address + addend - here)
    return _with_loader_tables(image, data_start, by_name[entry])


def _with_loader_tables(image: bytearray, data_start: int, address: int) -> bytes:
    struct.pack_into("<5I", image, _HASHES, 1, 2, 1, 0, 0)  # One bucket, which holds the one symbol.
    _SYMBOL.pack_into(image, _SYMBOLS + _SYMBOL.size, 1, 0x12, 0, 1, address, 0)  # A global function.
    image[_NAMES + 1 : _NAMES + 1 + len(_ENTRY)] = _ENTRY.encode()
    tags = {
        "HASH": _HASHES,
        "SYMTAB": _SYMBOLS,
        "STRTAB": _NAMES,
        "STRSZ": len(_ENTRY) + 2,
        "SYMENT": _SYMBOL.size,
        "NULL": 0,
    }
    dynamic = b"".join(struct.pack("<QQ", ENUM_D_TAG[f"DT_{tag}"], value) for tag, value in tags.items())
    image.extend(dynamic)
    segments = [
        ("PT_LOAD", _READ | _EXECUTE, 0, data_start),
        ("PT_LOAD", _READ | _WRITE, data_start, len(image) - data_start),
        ("PT_DYNAMIC", _READ | _WRITE, len(image) - len(dynamic), len(dynamic)),
        ("PT_GNU_STACK", _READ | _WRITE, 0, 0),  # Or the loader would make every stack executable.
    ]
    for index, (kind, access, start, size) in enumerate(segments):
        at = _HEADER.size + index * _SEGMENT.size
        _SEGMENT.pack_into(image, at, ENUM_P_TYPE_BASE[kind], access, start, start, start, size, size, _PAGE)
    # 64 bits, little-endian, a shared object, for x86-64.
    sizes = _HEADER.size, _SEGMENT.size, len(segments), 64, 0, 0
    _HEADER.pack_into(image, 0, b"\x7fELF", 2, 1, 1, 3, 62, 1, 0, _HEADER.size, 0, 0, *sizes)
    return bytes(image)
