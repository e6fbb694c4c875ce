"""This processor, and LLVM's compiler for it. Only this module imports llvmlite."""

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from simjac._engine import disk

# Guards LLVM, and everything that must happen once in a process.
LOCK = threading.RLock()
_serials = itertools.count()

# Kernels arrive vectorised and free of repeats, so being "optimised" would only cost them time.
# "quick" compiles 2 to 15 times sooner than "usual", and runs about 1.5 times as long.
Effort = Literal["quick", "usual", "optimised"]


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int


def binding() -> Any:
    import llvmlite.binding

    return llvmlite.binding


def target() -> Target:
    """The instruction set to compile for: the host's, or less if SIMJAC_CPU says so."""
    return _target(os.environ.get("SIMJAC_CPU", "").lower() or "host")


@cache
def _target(limit: str) -> Target:
    if limit not in ("host", "avx2"):
        raise ValueError(f"SIMJAC_CPU is {limit!r}; set it to 'host' or 'avx2', or unset it")
    llvm = binding()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # Some systems name the processor, but do not list its features.
        return Target(llvm.get_host_cpu_name(), "", 32)
    if not features.get("avx512dq"):
        # On NEON, two registers to a vector hide the latency of each other's arithmetic.
        return Target(llvm.get_host_cpu_name(), features.flatten(), 32)
    if limit == "avx2":
        return Target("x86-64-v3", "", 32)
    return Target(llvm.get_host_cpu_name(), features.flatten(), 64)


@cache
def _linker() -> Any:
    llvm = binding()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@cache
def _machine(host: Target, level: int) -> Any:
    processor = binding().Target.from_triple(binding().get_process_triple())
    return processor.create_target_machine(
        cpu=host.cpu, features=host.features, opt=level, reloc="pic", codemodel="small"
    )


def _compile(source: str, effort: Effort) -> bytes:
    llvm, machine = binding(), _machine(target(), 0 if effort == "quick" else 2)
    # A context of its own frees the module's constants and types along with it.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if effort == "optimised":
            tuning = llvm.create_pipeline_tuning_options(2)
            tuning.loop_unrolling = tuning.loop_interleaving = False
            passes = llvm.create_pass_builder(machine, tuning)
            passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)


def load(
    source: str, exports: Sequence[str], imports: Mapping[str, int], effort: Effort = "usual"
) -> Any:
    """Compiles LLVM source into this process. The result maps `exports` to their addresses, and
    the code is unloaded when it is closed or freed."""
    llvm = binding()
    with LOCK:
        linker, system = _linker(), (llvm.get_process_triple(), llvm.llvm_version_info)
        name = disk.is_enabled() and disk.name_of(disk.version(), system, target(), effort, source)
        if (compiled := disk.read(name) if name else None) is None:
            compiled = _compile(source, effort)
            if name:
                disk.write(name, compiled)
        library = llvm.JITLibraryBuilder().add_object_img(compiled)
        library.add_current_process()
        for symbol, address in imports.items():
            library.import_symbol(symbol, address)
        for symbol in exports:
            library.export_symbol(symbol)
        return library.link(linker, f"simjac{next(_serials)}")
