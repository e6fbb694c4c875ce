"""Decides whether CUDA kernels may run, and says why if they may not."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np

from simjac._engine.backends import xla
from simjac._engine.backends.cuda import driver, handler
from simjac._engine.backends.cuda.call import compile_kernel
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer

PLATFORM = "cuda"


def require(platform: str | None) -> None:
    """Raises unless a program for this platform may hold CUDA kernels."""
    if platform != PLATFORM:
        raise RuntimeError(
            f"backend='cuda' needs an NVIDIA GPU, but this program is for another device. "
            f"{_why_not_on_a_gpu()} Or use backend='auto'."
        )
    if (reason := unavailable_reason()) is not None:
        raise RuntimeError(f"backend='cuda' failed its self-test, so use backend='xla'. {reason}")


def devices() -> list[Any]:
    try:
        return jax.local_devices(backend=PLATFORM)
    except RuntimeError:
        return []


def _why_not_on_a_gpu() -> str:
    if devices():
        return "Move its arguments to the GPU with jax.device_put."
    try:
        driver.check()
    except driver.DriverError as error:
        return str(error)
    return "JAX sees no GPU. Install 'jax[cuda12]' or 'jax[cuda13]', and check JAX_PLATFORMS."


@cache
def unavailable_reason() -> str | None:
    """With no device, a program is being lowered for another machine, and nothing can be tested."""
    try:
        # A new thread is outside whatever JAX is tracing in this one.
        with ThreadPoolExecutor(1) as thread:
            for device in {device.device_kind: device for device in devices()}.values():
                handler.register()
                thread.submit(_self_test, device).result()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _test_kernel() -> tuple[Kernel, list[np.ndarray]]:
    """Each way of storing, with masks, on a number of lanes that no warp divides."""
    lanes, dtype, build = 333, np.dtype(np.float32), Builder()
    positions = np.arange(lanes, dtype=INDEX) * 7 % lanes
    source, places = Buffer(lanes, dtype), Buffer(lanes, INDEX)
    arrays = {source: np.linspace(-1, 1, lanes, dtype=dtype), places: positions % 9 - 1}
    x = build.load(source, build.table(positions))
    is_kept = build.apply("gt", x, build.const(0, dtype))
    values = [build.apply("exp", x), build.apply("select", is_kept, x, build.const(-0.0, dtype))]
    indices = {
        Buffer(2 * lanes + 2, dtype): build.table(2 * positions),
        Buffer(7, dtype): build.table(positions % 4 * 2),
        Buffer(2, dtype): build.const(0, INDEX),
        Buffer(12, dtype): build.load(places, build.iota(lanes)),
    }
    stores = [Store(*place, *pair) for place in indices.items() for pair in enumerate(values)]
    kernel = Kernel(list(indices), [-0.0] * len(indices), [Loop(lanes, stores)])
    return kernel, [arrays[buffer] for buffer in kernel.inputs]


def _self_test(device: Any) -> None:
    kernel, arrays = _test_kernel()
    ours, theirs = compile_kernel(kernel), xla.compile_kernel(kernel)
    with jax.transfer_guard("allow"):
        inputs = jax.device_put(arrays, device)
        both = jax.jit(lambda inputs: (ours(inputs), theirs(inputs))).lower(inputs).compile()
        results, expected = jax.device_get(both(inputs))
    for found, wanted in zip(results, expected):
        if not np.allclose(found, wanted, rtol=1e-4, atol=0):
            raise RuntimeError(f"On the {device.device_kind}, a kernel and XLA disagree.")
    # XLA's atomic additions on a GPU are not relied on to keep the sign of a zero.
    if not (np.signbit(results[0][-2:]).all() and np.signbit(results[3][-3:]).all()):
        raise RuntimeError(f"On the {device.device_kind}, a kernel lost the sign of a zero.")
