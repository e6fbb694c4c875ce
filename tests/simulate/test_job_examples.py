"""The examples that do a whole job, at their smallest sizes."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from simjac.simulate import _host


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, picture, *arguments):
        script = str(Path(__file__).parents[2] / "examples" / name)
        monkeypatch.setattr(sys, "argv", [script, "--output", str(tmp_path), *arguments])
        names = runpy.run_path(script)
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")
        return np.array(re.findall(r"-?\d+\.\d+", capsys.readouterr().out), float), names

    return run


def test_beam_layout(run, monkeypatch):
    (before, after), names = run("beam_layout.py", "beam.png", "--height", "8", "--steps", "5")
    design, sag = names["design"], lambda design: names["sag"](design, names["rest"])[0]
    assert after < before / 2 and np.isclose(design.mean(), 0.45)

    calls, forces = [], _host._forces
    monkeypatch.setattr(_host, "_forces", lambda *a: calls.append(None) or forces(*a))
    change = 1e-5 * np.random.default_rng(0).normal(size=design.shape)
    slope = (sag(design + change) - sag(design - change)) / 2
    assert_allclose(np.vdot(names["gradient"], change), slope, rtol=1e-6)
    assert len(calls) < 1000  # L-BFGS is poor at bending, and must leave that to Newton's steps


def argon(x, box):
    """The energy, the gradient and the Hessian, from differences of the pair potential."""

    def pair(r):
        t = np.clip((7.8**2 - r * r) / (7.8**2 - 6.24**2), 0, 1)
        return 4 * 0.0103 * ((3.405 / r) ** 12 - (3.405 / r) ** 6) * t * t * (3 - 2 * t)

    d = (np.asarray(x)[:, None] - np.asarray(x) + box / 2) % box - box / 2
    r, h, n = np.linalg.norm(d, axis=-1) + box * np.eye(len(x)), 1e-4, len(x)
    tension = (pair(r + h) - pair(r - h)) / (2 * h * r)
    along = ((pair(r + h) - 2 * pair(r) + pair(r - h)) / h**2 - tension) / r**2
    blocks = -np.einsum("ij,ija,ijb->iajb", along, d, d)
    blocks -= np.einsum("ij,ab->iajb", tension, np.eye(3))
    blocks[np.arange(n), :, np.arange(n)] = -blocks.sum(axis=2)
    return pair(r).sum() / 2, np.einsum("ij,ija->ia", tension, d), blocks.reshape(3 * n, 3 * n)


def test_vacancy_hop(run):
    found, names = run("vacancy_hop.py", "vacancy.png", "--cells", "3")
    kT, hbar = 80 * 8.617333e-5, 0.06465415

    def parts(name, log_mass=0.0):
        energy, gradient, hessian = argon(names[name], 15.9)
        assert np.abs(gradient).max() < 1e-8
        root = np.sqrt(39.948 * np.exp(log_mass * (np.arange(len(hessian)) < 3)))
        w = np.linalg.eigvalsh(hessian / root / root[:, None])
        assert np.sum(w < -1e-8) == (name == "top")
        quanta = hbar * np.sqrt(w[w > 1e-8])
        return np.array([energy, kT * np.log(2 * np.sinh(quanta / kT / 2)).sum()])

    formation = parts("well") - parts("lattice") * [107 / 108, 318 / 321]
    barrier = lambda log_mass: parts("top", log_mass) - parts("well", log_mass)
    rate = 9.822695e7 * kT / (2 * np.pi * hbar) * np.exp(-barrier(0).sum() / kT)
    isotope = (barrier(-1e-3) - barrier(1e-3)).sum() / (2e-3 * kT)
    expected = 1e3 * formation[0], 1e3 * barrier(0)[0], 1e3 * formation.sum(), rate, isotope
    assert_allclose(found, expected, atol=1e-3)
