import gc
import os

import jax
import pytest

from simjac._engine import tuning

# Otherwise the first worker takes most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)
# Most programs here are tiny and run once, so LLVM's optimisation of XLA's code is wasted on them.
# XLA's own simplifications still run. Scripts that tests start are optimised as usual.
jax.config.update("jax_disable_most_optimizations", True)
# Tracing makes millions of objects that live on, and the collector would keep visiting them.
gc.set_threshold(100_000, 20, 100)
# The small programs here are to test their plans, and not JAX's products in place of them.
tuning.LEAST_REPLACED_NS = tuning.LEAST_ELIMINATION_NS


@pytest.fixture(autouse=True)
def release_executables():
    """Each compiled program maps memory, and Linux allows a process only 65,530 mappings."""
    yield
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", "rb") as maps:
            if maps.read().count(b"\n") > 25_000:
                jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def forget_neighbor_lists(request):
    """jax-md keeps an array in a list's structure, which JAX compares when it evicts a cached call.

    That raises an error inside whatever is being traced at the time, in some later test.
    """
    yield
    if "neighbor_list" in request.path.read_text("utf-8"):
        jax.clear_caches()
