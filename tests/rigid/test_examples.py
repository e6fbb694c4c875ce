import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from platforms import FUSED

ROOT = Path(__file__).parents[2]


def run(name, *arguments):
    command = [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output(command, env=environment, text=True, timeout=900)


def test_water_hexamer_is_the_published_minimum():
    printed = run("water_hexamer.py")
    tip4p = json.loads((ROOT / "validation/data/physics.json").read_text())["tip4p"]
    energy = float(re.search(r"energy: (\S+)", printed)[1])
    assert abs(energy - tip4p["clusters"]["6"]["energy"]) < 1e-5
    forces = np.array(re.findall(r"\S+e[-+]\d+", printed), float)
    assert forces.size == 36 and np.abs(forces).max() < 1e-6
    eigenvalues = np.array(printed.split("zero:")[1].strip("[]\n").split(), float)
    assert np.all(eigenvalues[:6] == 0) and np.sum(eigenvalues > 0.1) == 30


def test_rigid_bodies_agree_with_jax(tmp_path):
    printed = run("rigid_bodies.py", "--side", 3, "--plot", tmp_path / "pattern.png")
    assert "189 x 189" in printed and FUSED in printed and "transform" in printed
    assert float(printed.split()[-1]) < 1e-10
    assert (tmp_path / "pattern.png").exists()


def test_an_ensemble_runs_on_two_processes():
    found = re.findall(r"process (\d): (\d+) of (\d+) .* JAX (\S+e[-+]\d\d)", run("ensemble.py"))
    assert sorted(rank for rank, *_ in found) == ["0", "1"]
    assert all(2 * int(own) == int(total) and float(e) < 1e-9 for _, own, total, e in found)
