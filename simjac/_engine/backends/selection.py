"""Which back end a `backend=` option means on each platform."""

import warnings

import jax

from simjac._engine.backends import cpu, cuda


def _or_xla(name: str, failure: str | None) -> str:
    if failure is None:
        return name
    warnings.warn(f"simjac is using its slower XLA back end: {failure}", stacklevel=3)
    return "xla"


def on_cpu(option: str) -> str:
    return option if option in ("xla", "cuda") else _or_xla("native", cpu.unavailable_reason())


def on_gpu(option: str) -> str:
    """XLA can split its own kernels among several cards, but would run ours whole on each."""
    if option != "auto":
        return option
    is_alone = jax.device_count() == len(cuda.devices()) == 1
    return _or_xla("cuda", cuda.unavailable_reason()) if is_alone else "xla"


def by_default(option: str) -> str:
    """On JAX's default platform."""
    if jax.default_backend() == "cpu":
        return on_cpu(option)
    return "xla" if option == "native" else on_gpu(option)
