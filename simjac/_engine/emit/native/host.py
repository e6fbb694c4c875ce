"""This processor, and LLVM's compiler for it. Only this module imports llvmlite."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

# Guards LLVM, and everything that must happen once in a process.
LOCK = threading.RLock()
# XLA cannot forget a target, so its code must never be unloaded.
_libraries: list[Any] = []


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int


def _llvm() -> Any:
    import llvmlite.binding

    return llvmlite.binding


def target() -> Target:
    """The instruction set to compile for: the host's, or less if SIMJAC_CPU says so."""
    return _target(os.environ.get("SIMJAC_CPU", "").lower() or "host")


@cache
def _target(limit: str) -> Target:
    if limit not in ("host", "avx2"):
        raise ValueError(f"SIMJAC_CPU is {limit!r}; set it to 'host' or 'avx2', or unset it")
    llvm = _llvm()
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
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@cache
def _machine(host: Target) -> Any:
    processor = _llvm().Target.from_triple(_llvm().get_process_triple())
    return processor.create_target_machine(
        cpu=host.cpu, features=host.features, opt=2, reloc="pic", codemodel="small"
    )


def load(
    source: str, exports: Sequence[str], imports: Mapping[str, int], optimise: bool = False
) -> dict[str, int]:
    """Compiles LLVM source into this process, and returns the addresses of `exports`.

    Kernels arrive vectorised and free of repeats, so `optimise` would only cost them time.
    """
    llvm = _llvm()
    with LOCK:
        linker, machine = _linker(), _machine(target())
        # A context of its own frees the module's constants and types along with it.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            if optimise:
                tuning = llvm.create_pipeline_tuning_options(2)
                tuning.loop_unrolling = tuning.loop_interleaving = False
                passes = llvm.create_pass_builder(machine, tuning)
                passes.getModulePassManager().run(module, passes)
            library = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
        library.add_current_process()
        for name, address in imports.items():
            library.import_symbol(name, address)
        for name in exports:
            library.export_symbol(name)
        _libraries.append(library.link(linker, f"simjac{len(_libraries)}"))
        return {name: _libraries[-1][name] for name in exports}
