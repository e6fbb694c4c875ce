"""The example of two boxes."""

import runpy
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

import simjac as sj
from validation import load

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "box_energy.py"))


def test_check_grads_passes_for_every_ordering_and_the_cube_is_refused(capsys):
    with jax.enable_x64(False):
        EXAMPLE["main"]()
    printed = capsys.readouterr().out
    assert [line.split()[-1] for line in printed.splitlines()[1:7]] == ["passes"] * 6
    assert "[nan nan nan]" in printed and "does not exist" in printed


def test_the_example_matches_the_collected_figures():
    record = next(record for record in load("derivatives") if record["id"] == "box-energy")
    points = EXAMPLE["CORNERS"] * EXAMPLE["SCALES"]
    assert_allclose(points, record["inputs"]["P"])
    for derive in (jax.value_and_grad, sj.value_and_grad):
        value, gradient = jax.jit(derive(EXAMPLE["energy"]))(points)
        assert_allclose(value, record["value"], rtol=1e-12)
        assert_allclose(gradient, np.array(record["derivative"]), atol=1e-12)
