"""Compiles LLVM source to PTX, which the driver compiles for whichever card runs it."""

import importlib.util
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from simjac._engine import disk
from simjac._engine.backends.cuda.thread import Unfit
from simjac._engine.backends.llvm import host

OLDEST_CARD = (7, 0)
# PTX 7.0 needs only a CUDA 11 driver, but has room for fewer parameters than 8.1.
_USUAL_PARAMETERS, MOST_PARAMETERS = 512, 4095
_TRIPLE = "nvptx64-nvidia-cuda"
# What `functions` asks of the C library.
_LIBRARY_CALL = re.compile(r"^declare \w+ @(\w+)\(", re.MULTILINE)


def toolkits() -> Iterator[Path]:
    """The folders where NVIDIA's compiler may be: first its wheels, which `jax[cuda]` installs."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        yield from sorted(Path(root).glob("cu*"))
    flag = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    named = [os.environ.get(name) for name in ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH")]
    yield from map(Path, filter(None, [*flag, *named, "/usr/local/cuda", "/opt/cuda"]))


def _libdevice() -> bytes:
    for folder in toolkits():
        if (path := folder / "nvvm" / "libdevice" / "libdevice.10.bc").is_file():
            return path.read_bytes()
    raise Unfit(
        "backend='cuda' needs NVIDIA's libdevice.10.bc for this function, and found none. Install "
        "'jax[cuda12]' or 'jax[cuda13]', which bring it, or set CUDA_ROOT to a CUDA toolkit."
    )


@cache
def _machine(version: int) -> Any:
    llvm = host.binding()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    card = "sm_{}{}".format(*OLDEST_CARD)
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(card, f"+ptx{version}", opt=2)


def _compile(source: str, version: int, library: bytes) -> str:
    llvm, machine = host.binding(), _machine(version)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        if library:
            for name in _LIBRARY_CALL.findall(source):
                module.get_function(name).name = f"__nv_{name}"
            functions = llvm.parse_bitcode(library, context)
            functions.triple, functions.data_layout = module.triple, module.data_layout
            for function in functions.functions:
                if not function.is_declaration and function.linkage == llvm.Linkage.external:
                    function.linkage = "linkonce_odr"  # so that only those in use are linked
            module.link_in(functions)
            for function in module.functions:
                if function.linkage == llvm.Linkage.linkonce_odr:
                    function.linkage = "internal"
        module.verify()
        # The driver optimises. Only the running sums need moving from memory to registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_assembly(module)


def compile_source(source: str, parameters: int) -> str:
    """`parameters` is the most that any of its functions has."""
    if parameters > MOST_PARAMETERS:
        raise Unfit(
            f"One loop uses {parameters:,} arrays, and a CUDA kernel can take {MOST_PARAMETERS:,}. "
            "Stack the arguments into fewer arrays, or use backend='xla'."
        )
    version = 70 if parameters <= _USUAL_PARAMETERS else 81
    library = _libdevice() if _LIBRARY_CALL.search(source) else b""
    with host.LOCK:
        llvm = host.binding().llvm_version_info
        name = disk.is_enabled() and disk.name_of(disk.version(), llvm, _TRIPLE, library, source)
        if name and (found := disk.read(name)) is not None:
            return found.decode()
        text = _compile(source, version, library)
        if name:
            disk.write(name, text.encode())
        return text
