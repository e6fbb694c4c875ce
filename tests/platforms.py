"""What differs when the tests run on an NVIDIA GPU."""

import jax
import pytest

FUSED = "cuda" if jax.default_backend() == "gpu" else "native"
needs_cpu = pytest.mark.skipif(FUSED != "native", reason="this is done only on a CPU")


def by_cpu(f, *args):
    """A reference. On a GPU, JAX rounds some float64 to float32, and gets a `pad` wrong."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(f)(*jax.device_get(args)))
