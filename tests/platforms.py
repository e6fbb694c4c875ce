"""What differs when the tests run on an NVIDIA GPU."""

import jax
import pytest

FUSED = "cuda" if jax.default_backend() == "gpu" else "native"
needs_cpu = pytest.mark.skipif(FUSED != "native", reason="this is done only on a CPU")
