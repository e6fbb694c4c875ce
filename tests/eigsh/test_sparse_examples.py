"""The examples of sparse matrices, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from eigsh.problems import chain

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    return run


def numbers(text, label):
    return np.array(re.search(f"{label}: (.*)", text)[1].split(), float)


def test_custom_vjp(run):
    names, text = run("sparse_custom_vjp.py")
    assert "With the dense cotangent" in text
    # x = (-2, 1/2, 5), and the cotangent of b is (0, 1/4, 1).
    np.testing.assert_allclose(names["gradient"].data, [0, 0, -0.125, 2, -5], atol=1e-12)


def test_negative_sampling(run):
    _, text = run("negative_sampling.py")
    assert numbers(text, "had chosen") == 0 and numbers(text, "ranked rightly") > 0.95


def test_the_membrane_s_second_frequency_rises(run, tmp_path):
    names, text = run("membrane.py", "--elements", 10, "--output", tmp_path)
    before, after = numbers(text, "before"), numbers(text, "after")
    assert before[1] == before[2] and after[1] > 1.15 * before[1]
    k, m = (x.toarray() for x in names["square_membrane"](10))
    density = np.load(tmp_path / "membrane-density.npy")
    truth = scipy.linalg.eigvalsh(k, m * np.sqrt(np.outer(density, density)))[:6] ** 0.5
    np.testing.assert_allclose(after, truth, rtol=1e-5)
    np.testing.assert_allclose(density.mean(), 1)
    assert (tmp_path / "membrane.png").read_bytes().startswith(b"\x89PNG")


def test_the_membrane_reads_files(run, tmp_path):
    k, m = tmp_path / "k.mtx", tmp_path / "m.npz"
    scipy.io.mmwrite(k, chain(30), symmetry="symmetric")
    k.write_bytes(b"\xef\xbb\xbf" + k.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    scipy.sparse.save_npz(m, scipy.sparse.eye_array(30, format="csr") / 4)
    arguments = "--stiffness", k, "--mass", m, "--steps", 2, "--output", tmp_path
    _, text = run("membrane.py", *arguments)
    truth = 4 * np.sin(np.arange(1, 7) * np.pi / 62)
    np.testing.assert_allclose(numbers(text, "before"), truth, rtol=1e-5)

    scipy.io.mmwrite(k, scipy.sparse.triu(chain(30)), symmetry="general")
    with pytest.raises(SystemExit, match="only its upper triangle"):
        run("membrane.py", *arguments)
    k.write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 2,5\n")
    with pytest.raises(SystemExit, match="k.mtx.*line 3"):
        run("membrane.py", *arguments)
