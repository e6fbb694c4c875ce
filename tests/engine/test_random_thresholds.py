"""No threshold changes an answer. Moved at random, they send small programs down rare paths.

To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_thresholds 20
"""

from unittest import mock

import numpy as np
import pytest
from engine.checks import assert_close
from engine.test_random_programs import ZERO, Program
from fuzzing import fuzz

import simjac as sj
from simjac._engine import tuning
from simjac._engine.passes.join import units

# Below these a choice is not even weighed.
GATES = "LEAST_ELIMINATION_NS LEAST_CLUSTERED_NS LEAST_RECURRENCE_NS LEAST_TABLE_BYTES".split()
GATES += "LEAST_RECURRENT_STEPS LEAST_FORGOTTEN_ENTRIES MIN_SWEPT_BODY MIN_MIRRORED_ENTRIES".split()
GATES += ["LEAST_THINNED", "LEAST_THIN_EDGE", "LEAST_REPLACED_NS", "MANY_LANES", "RESIDUAL_CYCLES"]


def moved(rng, value):
    if type(value) not in (int, float) or not 0 < value < np.inf or rng.random() < 0.5:
        return value
    scaled = value * 30 ** rng.uniform(-1, 1 if type(value) is float else 0.2)
    return max(round(scaled), min(value, 2)) if type(value) is int else scaled


def thresholds(seed):
    rng = np.random.default_rng(seed)
    found = {name: moved(rng, value) for name, value in vars(tuning).items() if name.isupper()}
    found["BUDGETS"] = {
        kind: budget._make(moved(rng, value) for value in budget)
        for kind, budget in tuning.BUDGETS.items()
    }
    return found | {name: 1 for name in GATES if rng.random() < 0.8}


def check(seed):
    program = Program(seed, steps=4 + seed % 4, long=seed % 3 == 1)
    scales = dict(NARROW=np.dtype(float if seed % 4 > 1 else "f"), LARGE=2.0, _TINY=1.0)
    with mock.patch.multiple(tuning, **thresholds(seed)), mock.patch.multiple(units, **scales):
        options = dict(backend="xla" if seed % 7 == 0 else "auto")
        program.check_jacobian(**options)
        program.check_energy(**options)
        derivative, f, expected = [
            (sj.jacobian, program.f, program.jacobian),
            (sj.hessian, program.energy, program.hessian),
        ][seed % 2]
        assert_close(derivative(f, **options)(program.x, ZERO), expected, floor=1)


@pytest.mark.parametrize("seed", range(100, 104))
def test_random_thresholds(seed):
    check(seed)


if __name__ == "__main__":
    fuzz(check)
