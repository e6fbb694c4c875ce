"""The CUDA back end: kernels compiled by LLVM to PTX, and launched on XLA's stream.

stores           decide where each lane's values go, so that no two threads write one place
thread           a device function being written: its buffers, tables and checked stores
loop             the device function of a loop, with one thread to a lane
sums, scatter    add up what lanes share, at constant and at traced indices
program, ptx     a kernel as a list of launches, and their code
driver, handler  NVIDIA's driver, and the FFI target that loads and launches
call, selftest   bind a kernel to JAX, and decide whether one may run
"""

from simjac._engine.backends.cuda.call import compile_kernel
from simjac._engine.backends.cuda.selftest import devices, require, unavailable_reason
from simjac._engine.backends.cuda.thread import Unfit

__all__ = ["Unfit", "compile_kernel", "devices", "require", "unavailable_reason"]
