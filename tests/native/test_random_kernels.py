import numpy as np
import pytest
from native.harness import assert_same, run
from native.random_kernels import interpret, random_kernel


def check(seed):
    kernel, arrays = random_kernel(seed)
    with np.errstate(invalid="ignore"):
        expected = interpret(kernel, arrays)
    for found, wanted, fill in zip(run(kernel, arrays), expected, kernel.fills):
        if np.signbit(fill):
            assert_same(found, wanted, message=f"seed {seed}")
        else:
            np.testing.assert_array_equal(found, wanted, f"seed {seed}", strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_against_numpy(seed, monkeypatch):
    monkeypatch.setenv("SIMJAC_CPU", "avx2" if seed % 4 == 0 else "host")
    check(seed)
