"""Compiles a kernel for a GPU, and binds it to JAX."""

from collections.abc import Sequence

import jax
import numpy as np

from simjac._engine.backends.cuda import handler, ptx
from simjac._engine.backends.cuda.program import write_program
from simjac._engine.backends.llvm.signature import Signature
from simjac._engine.backends.runtime import Compiled
from simjac._engine.ir.kernel import Kernel


def compile_kernel(kernel: Kernel) -> Compiled:
    """A function from flat arrays for `kernel.inputs` to flat arrays for `kernel.outputs`."""
    source, launches, tables, scratch = write_program(kernel)
    parameters = max((len(launch.slots) for launch in launches), default=0)
    code = handler.pack(ptx.compile_source(source, parameters), launches)
    # As bytes, since accumulators have 64 bits even where JAX allows only 32.
    sizes = [(buffer.size, np.dtype(buffer.dtype).itemsize) for buffer in scratch]
    signature = Signature.of(kernel, [jax.ShapeDtypeStruct(size, np.uint8) for size in sizes])

    def call(inputs: Sequence[jax.Array]) -> list[jax.Array]:
        return signature.call(handler.TARGET, inputs, tables, code=code)

    return call
