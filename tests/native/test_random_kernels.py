"""Random kernels against NumPy and the XLA back end, and again between guard pages.

To fuzz for longer: `PYTHONPATH=.:tests python -m native.test_random_kernels MINUTES [FIRST_SEED]`.
"""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from fuzzing import fuzz
from native.fences import run_fenced
from native.harness import assert_same, run
from native.random_kernels import interpret, random_kernel

from simjac._engine.backends import xla
from simjac._engine.backends.cpu import call, dispatch, runs, schedule
from simjac._engine.backends.llvm import host


def target_for(seed):
    """Either width of vector, on any processor: LLVM splits those that it lacks."""
    limit, vector_bytes = [("avx2", 32), ("host", 64), ("host", 32), ("host", 64)][seed % 4]
    return host._target(limit)._replace(vector_bytes=vector_bytes)


def check(seed, against_xla):
    kernel, arrays = random_kernel(seed, functions=against_xla)
    with np.errstate(invalid="ignore"):
        expected = run(kernel, arrays, xla) if against_xla else interpret(kernel, arrays)
    at_precision, scalar = dispatch.at_precision, "double" if seed % 11 < 5 else "float"
    with (
        mock.patch.object(host, "target", return_value=target_for(seed)),
        mock.patch.object(call, "effort_for", return_value="usual" if seed % 3 else "quick"),
        mock.patch.object(runs, "_MOST_COLUMNS", runs._MOST_COLUMNS if seed % 5 else 0),
        mock.patch.object(schedule, "_TASK_COST", schedule._TASK_COST if seed % 7 > 2 else 100),
        mock.patch.object(dispatch, "at_precision", lambda text, _: at_precision(text, scalar)),
    ):
        results = run(kernel, arrays)
        for at_end in (False, True):
            for found, wanted in zip(run_fenced(kernel, arrays, at_end), results):
                assert_same(found, wanted, message=f"seed {seed}, fenced")
    for found, wanted, fill in zip(results, expected, kernel.fills):
        if np.signbit(fill):
            assert_same(found, wanted, message=f"seed {seed}")
        else:
            np.testing.assert_array_equal(found, wanted, f"seed {seed}", strict=True)


@pytest.mark.parametrize(("seed", "against_xla"), [(seed, seed >= 60) for seed in range(90)])
def test_random_kernel(seed, against_xla):
    check(seed, against_xla)


if __name__ == "__main__":
    fuzz(partial(check, against_xla=True))
