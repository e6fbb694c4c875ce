"""Each kind of bad input gets an error that names the cause, under jit too."""

import itertools
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
import scipy.sparse.linalg
from eigsh.problems import KINDS, chain, chain_values, ring
from numpy.testing import assert_allclose

from simjac.linalg import eigsh
from simjac.sparse import Operator

N = 200
K, EYE = chain(N).toarray(), np.eye(N)


def changed(a, i, j, value):
    a = a.astype(type(value))
    a[i, j] = value
    return a


FAULTS = {
    "one triangle": (np.triu(K), EYE, {}, "one triangle|only its upper triangle"),
    "unsymmetric": (changed(K, 3, 4, -1.001), EYE, {}, "A is not symmetric"),
    "complex diagonal": (changed(K, 3, 3, 2 + 1j), EYE, {}, r"not symmetric \(Hermitian\)"),
    "unsymmetric M": (K, changed(EYE, 0, 9, 0.1), {}, "M is not symmetric"),
    "negative M": (K, -EYE, {}, "M is not positive definite"),
    "indefinite M": (K, K - EYE / 9, {}, "M is not positive definite"),
    "indefinite M with a shift": (K, K - EYE / 9, dict(sigma=0.1), "negative eigenvalue"),
    "singular M": (K, changed(EYE, 5, 5, 0.0), {}, "singular.*pass a sigma"),
    "too few masses": (K, np.diag(1.0 * (np.arange(N) < 2)), dict(sigma=0), "only 2 eigenvalues"),
    "NaN": (changed(K, 0, 0, np.nan), EYE, {}, "A has NaN"),
    "infinite M": (K, changed(EYE, 0, 0, np.inf), {}, "M has NaN or infinite"),
    "singular shift": (ring(N).toarray(), EYE, dict(sigma=0), "singular"),
    "exactly singular shift": (np.diag(np.arange(N)), EYE, dict(sigma=3), "singular"),
    "NaN shift": (K, EYE, dict(sigma=np.nan), "sigma must be finite"),
    "zero start": (K, EYE, dict(v0=np.zeros(N)), "v0 must"),
    "no convergence": (K, EYE, dict(maxiter=1), "did not converge"),
}


@pytest.mark.parametrize("kind", ["bcoo", "operator"])
@pytest.mark.parametrize("a, m, options, message", FAULTS.values(), ids=FAULTS)
def test_faults_in_the_values(kind, a, m, options, message):
    lowest = lambda a, m: eigsh(a, 3, m, **options)[0]
    matrices = KINDS[kind](a), KINDS[kind](m)
    with pytest.raises((ValueError, RuntimeError), match=message):
        lowest(*matrices)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(lowest)(*matrices))


def test_a_structurally_singular_matrix_does_not_crash_superlu():
    script = """
import numpy as np, pytest, scipy.sparse as sp, simjac as sj
for seed in range(40):
    c = sp.csr_array(1.0 * (np.random.default_rng(seed).random((20, 30)) < 0.2))
    a = sp.block_array([[None, c], [c.T, None]]).toarray()
    for m in (None, np.diag(np.arange(50.0) % 2)):
        with pytest.raises(ValueError, match="singular"):
            sj.linalg.eigsh(a, 2, m, sigma=0.0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def product_with_a_hook(hook):
    """K as an Operator, which calls `hook` with the number of each product."""
    calls = itertools.count()

    def on_host(x):
        hook(next(calls))
        return K @ np.asarray(x)

    matvec = lambda scale, x: scale * jax.pure_callback(on_host, x, x)
    return jax.jit(lambda scale: eigsh(Operator(matvec, scale, K.shape), 2, which="LA")[0])


def test_a_product_that_raises_under_jit_leaves_no_thread_inside_arpack():
    def fail(call):
        if call == 30:
            raise OSError("no more products")

    with pytest.raises(Exception, match="no more products"):
        product_with_a_hook(fail)(1.0).block_until_ready()
    for thread in threading.enumerate():
        if thread.name == "eigsh":
            thread.join(60)
            assert not thread.is_alive()
    assert_allclose(eigsh(K, 2, which="LA")[0], chain_values(N)[-2:])


def test_a_product_that_is_only_slow_still_gives_the_result(monkeypatch):
    monkeypatch.setattr("simjac.linalg._eigsh.host._PATIENCE", 0.02)
    highest = product_with_a_hook(lambda call: time.sleep(0.5 * (call == 30)))
    assert_allclose(highest(1.0), chain_values(N)[-2:])


def test_an_unsymmetric_entry_is_named_and_rounding_is_forgiven():
    with pytest.raises(ValueError, match=r"A\[3, 4\] = -1.5, but A\[4, 3\] = -1"):
        eigsh(changed(K, 3, 4, -1.5), 3)
    assert np.isfinite(eigsh(changed(K, 3, 4, -1 + 1e-13), 3)[0]).all()


@pytest.mark.parametrize(
    "a, options, message",
    [
        (K, dict(k=0), "k=0 is out of range"),
        (K, dict(k=N + 1), "out of range"),
        (chain(10**6), dict(k=10**4), "pass the limit"),
        (K, dict(k=2.5), "static integer"),
        (K, dict(which="lowest"), "which must be"),
        (K, dict(tol=-1), "tol must be"),
        (K, dict(maxiter=0), "maxiter must be"),
        (K, dict(sigma=1j), "one real number"),
        (K, dict(v0=np.ones(3)), "v0 must have the shape"),
        (K, dict(v0=1j * np.ones(N)), "v0 must be real"),
        (K, dict(degenerate="ignore"), "degenerate must be"),
        (K, dict(M=np.eye(3)), "M has the shape"),
        (K[:5], {}, "must be square"),
        (scipy.sparse.linalg.aslinearoperator(K), {}, "sj.sparse.Operator"),
    ],
)
def test_faults_in_the_arguments(a, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eigsh(a, **options)
