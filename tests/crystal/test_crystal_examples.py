import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, picture, *arguments):
        script = str(Path(__file__).parents[2] / "examples" / name)
        monkeypatch.setattr(sys, "argv", [script, "--output", str(tmp_path), *arguments])
        names = runpy.run_path(script)
        assert (tmp_path / picture).exists()
        return np.array(re.findall(r"-?\d+\.\d+", capsys.readouterr().out), float), names

    return run


def test_silicon(run):
    found, names = run("silicon.py", "silicon.png", "--copies", "2", "--mesh", "3")
    assert_allclose(found[:4], [5.43095, 151.4, 76.4, 56.4])
    # Grüneisen's formula, from differences of the frequencies.
    mesh = np.indices((3, 3, 3)).reshape(3, -1).T / 3
    low, high = (np.ravel(names["phonons"](s).frequencies(mesh))[3:] for s in (0.9999, 1.0001))
    half = 0.06465415 * (low + high) / 4 / (8.617333e-5 * 300)
    weighted = np.sum(np.log(low / high) / 6e-4 * 8.617333e-5 * (half / np.sinh(half)) ** 2) / 27
    bulk = (151.42 + 2 * 76.42) / 3 / 160.21766
    assert_allclose(found[4], 1e6 * weighted / (3 * bulk * 5.43095**3 / 4), atol=1e-3)


def test_fit_phonons(run):
    found, _ = run("fit_phonons.py", "fit.png", "--copies", "2")
    assert_allclose(found, [0.3, 2.6, 1.9], atol=1e-5)


def test_ice(run):
    found, _ = run("ice.py", "ice.png", "--copies", "1", "--mesh", "2")
    at_gamma, beside = found[1:].reshape(2, 9)
    assert 0.92 < found[0] < 1  # rigid TIP4P ice is a few per cent denser than real ice
    assert np.all(at_gamma[:3] < 400) and np.all(at_gamma[3:] > 500)
    assert np.all(beside >= at_gamma - 0.1) and beside[-1] > at_gamma[-1] + 100
