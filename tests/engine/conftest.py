import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These programs are tiny and run once, so LLVM's optimisation of XLA's code is wasted.

    XLA's own simplifications, which the masks must survive, still run.
    """
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def release_executables():
    """Each compiled program maps memory, and a process may hold only so many mappings."""
    yield
    jax.clear_caches()
