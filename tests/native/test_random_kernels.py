"""Random kernels against NumPy and the XLA back end.

To fuzz for longer: `PYTHONPATH=.:tests python -m native.test_random_kernels MINUTES [FIRST_SEED]`.
"""

import os

import numpy as np
import pytest
from fuzzing import fuzz
from native.harness import assert_same, run
from native.random_kernels import interpret, random_kernel

from simjac._engine.emit import xla


def cpu_for(seed):
    return "avx2" if seed % 4 == 0 else "host"


def check(seed, against_xla):
    kernel, arrays = random_kernel(seed, functions=against_xla)
    with np.errstate(invalid="ignore"):
        expected = run(kernel, arrays, xla) if against_xla else interpret(kernel, arrays)
    for found, wanted, fill in zip(run(kernel, arrays), expected, kernel.fills):
        if np.signbit(fill):
            assert_same(found, wanted, message=f"seed {seed}")
        else:
            np.testing.assert_array_equal(found, wanted, f"seed {seed}", strict=True)


@pytest.mark.parametrize(("seed", "against_xla"), [(seed, seed >= 60) for seed in range(90)])
def test_random_kernel(seed, against_xla, monkeypatch):
    monkeypatch.setenv("SIMJAC_CPU", cpu_for(seed))
    check(seed, against_xla)


def check_new_seed(seed):
    os.environ["SIMJAC_CPU"] = cpu_for(seed)
    check(seed, against_xla=True)


if __name__ == "__main__":
    fuzz(check_new_seed)
