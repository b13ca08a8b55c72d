"""Builds `cuda.cc` as one library, under the name of each CUDA library that ONNX Runtime's provider loads."""

import collections
import re
import subprocess
from pathlib import Path

import onnxruntime as ort

PROVIDER = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
VARIABLE = "PADDLE_ORT_TEST_STAND_IN"  # The library's path, in a process that runs on it.
_OTHERS = ("libcuda.so.1", "libcudnn.so.9", "libcurand.so.10")  # It imports no versioned symbol from these.


def build(folder):
    """The environment for a process that runs on it."""
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", PROVIDER], text=True)
    by_library = collections.defaultdict(list)  # A symbol's version is the name of its library.
    for name, library in re.findall(r" (_*cu\w+)(?:@+(\S+))?$", imports, re.MULTILINE):
        by_library[library].append(name)
    names = [name for names in by_library.values() for name in names]
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    versions = {library: "; ".join(names) for library, names in by_library.items() if library}
    (folder / "versions").write_text("".join(f"{library} {{ {names}; }};\n" for library, names in versions.items()))
    source = Path(__file__).with_name("cuda.cc")
    options = ["-O1", "-shared", "-fPIC", "-Wl,--version-script=versions", "-o", "stand_in.so"]
    subprocess.run(["g++", *options, source, "-x", "c", "rest.c"], cwd=folder, check=True)
    for library in {*versions, *_OTHERS}:
        (folder / library).symlink_to("stand_in.so")
    return {VARIABLE: str(folder / "stand_in.so"), "LD_LIBRARY_PATH": str(folder)}
