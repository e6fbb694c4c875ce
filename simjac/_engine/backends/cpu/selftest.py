"""Decides, once, whether native kernels work in this process."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import numpy as np

from simjac._engine.backends.cpu.call import compile_kernel
from simjac._engine.backends.llvm import abi, host
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer


@cache
def unavailable_reason() -> str | None:
    """None if native kernels work here, and otherwise why they do not."""
    try:
        abi.check_system()
        host.target()
        # A new thread is outside whatever JAX is tracing in this one.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_self_test).result()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _self_test() -> None:
    """A gather, a function and a scatter, on a number of lanes that no vector divides."""
    lanes, dtype, build = 37, np.dtype(np.float32), Builder()
    x, positions = np.linspace(-1, 1, lanes, dtype=dtype), np.arange(lanes, dtype=INDEX) * 7 % lanes
    source, result = Buffer(lanes, dtype), Buffer(5, dtype)
    value = build.apply("exp", build.load(source, build.table(positions)))
    store = Store(result, build.table(positions % 6), 0, value)
    call = compile_kernel(Kernel([result], [0.0], [Loop(lanes, [store])]))
    with jax.transfer_guard("allow"):
        inputs = jax.device_put([x], jax.local_devices(backend="cpu")[0])
        found = np.asarray(jax.jit(call).lower(inputs).compile()(inputs)[0])
    expected = np.bincount(positions % 6, np.exp(x[positions]))[:5]
    if not np.allclose(found, expected, rtol=1e-5):
        raise RuntimeError(f"a test kernel gave {found} in place of {expected}")
