import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

from validation import load

ROOT = Path(__file__).parents[2]
PHYSICS = load("physics")


def run(name, output, *arguments):
    command = [sys.executable, ROOT / "examples" / name, "--output", output, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, text=True, capture_output=True, timeout=1800)


def numbers(done):
    assert done.returncode == 0, done.stderr
    return np.array(re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", done.stdout), float)


def test_water_spectrum(tmp_path):
    truth = PHYSICS["tip4p"]["clusters"]["6"]
    found = numbers(run("water_spectrum.py", tmp_path))
    assert_allclose(found, [truth["energy"], *truth["frequencies_cm1"]], atol=1e-3)
    assert {p.name for p in tmp_path.iterdir()} == {"water-spectrum.png", "water-modes.xyz"}


def test_water_spectrum_of_something_else(tmp_path):
    (tmp_path / "hydroxyl.xyz").write_text("2\n\nO 0 0 0\nH 0 0 0.96\n")
    done = run("water_spectrum.py", tmp_path, tmp_path / "hydroxyl.xyz")
    assert done.returncode == 1 and "molecule" in done.stderr and "Traceback" not in done.stderr


def test_lj13_free_energy(tmp_path):
    truth = PHYSICS["lj13_free_energy"]["classical"]
    derivatives = np.transpose([truth["gradient"], truth["hessian_diagonal"]])[[0, 1, 4]]
    found = numbers(run("lj13_free_energy.py", tmp_path))
    assert_allclose(found, [truth["value"], *derivatives.ravel()], atol=2e-6)


def test_shape_optimization(tmp_path):
    before, after = numbers(run("shape_optimization.py", tmp_path))
    assert before > 0.1 and after < 1e-4 and (tmp_path / "shape.png").exists()


def test_solid_modes(tmp_path):
    """The twelve softest shear waves, along the face diagonals, of the perfect crystal."""
    side, cells = 1.56, 4
    sites = np.indices((9, 9, 9)).reshape(3, -1).T - 4
    bonds = side / 2 * sites[(sites.sum(axis=1) % 2 == 0) & sites.any(axis=1)]

    def pair(d):
        square = np.sum(d * d, axis=1)
        t = np.clip((2.5**2 - square) / (2.5**2 - 2.0**2), 0, 1)
        return 4 * (square**-6 - square**-3) * t * t * (3 - 2 * t)

    h = 1e-4 * np.array([1, -1, 0]) / np.sqrt(2)
    curvature = (pair(bonds + h) - 2 * pair(bonds) + pair(bonds - h)) / 1e-8
    shear = curvature @ (1 - np.cos(2 * np.pi * (bonds[:, 0] + bonds[:, 1]) / (side * cells)))
    done = run("solid_modes.py", tmp_path, "--cells", str(cells), "--modes", "12", "--perfect")
    assert_allclose(numbers(done), np.full(12, shear), rtol=1e-5)
    assert "256 atoms, 3 free motions" in done.stdout
