import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """The matrices are tiny and the programs long, so optimising costs more than it saves."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
