"""The native back end: kernels compiled by LLVM, which XLA calls through its FFI.

residuals        have later kernels load what earlier ones have computed
shifts           move the zeros that masked lanes add, so that vectors stay whole
runs, coverage   group stores into runs, and find those that nothing else touches
schedule         divide the work into tasks for XLA's threads, with costs, bins and slabs
loop             an LLVM function for each loop, from loads, rows, columns and sums
runtime          what all kernels share: the FFI handler, the workers, the slow paths
recurrence       a handler that runs kernels for each step of a scan
registers        the same for a step of a few scalars
call             compile for this processor, and bind the result to JAX
dispatch         the one FFI target, which finds a call's kernel or loads it
heap             have the C library keep the memory of large results
"""

from simjac._engine.backends.cpu.call import compile_kernel, compile_recurrence
from simjac._engine.backends.cpu.dispatch import identity
from simjac._engine.backends.cpu.residuals import with_residuals
from simjac._engine.backends.cpu.selftest import unavailable_reason

__all__ = [
    "compile_kernel",
    "compile_recurrence",
    "identity",
    "unavailable_reason",
    "with_residuals",
]
