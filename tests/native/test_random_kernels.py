"""Random kernels against NumPy and the XLA back end.

To fuzz for longer: `PYTHONPATH=.:tests python -m native.test_random_kernels MINUTES [FIRST_SEED]`.
"""

import itertools
import os
import sys
import time

import jax
import numpy as np
import pytest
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


def fuzz(minutes, first=1000):
    """Prints each seed that fails, and returns their number."""
    deadline, failures = time.monotonic() + 60 * minutes, 0
    for seed in itertools.count(int(first)):
        if time.monotonic() > deadline:
            print(f"{failures} of {seed - int(first)} kernels failed")
            return failures
        os.environ["SIMJAC_CPU"] = cpu_for(seed)
        try:
            check(seed, against_xla=True)
        except AssertionError as error:
            failures += 1
            print(error, flush=True)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    sys.exit(fuzz(*map(float, sys.argv[1:])) > 0)
