"""Comparisons that the engine's tests share."""

import os
import subprocess
import sys

import jax
import numpy as np

import simjac as sj


def summed(matrix):
    """A BCOO as a dense array, checking what is promised of its indices on the way."""
    rows, columns = np.asarray(matrix.indices, np.int64).T
    inside = rows < matrix.shape[0]
    assert (rows >= 0).all() and (columns >= 0).all()
    assert (inside == (columns < matrix.shape[1])).all()
    if matrix.indices_sorted:
        assert inside.all() and (np.diff(rows * matrix.shape[1] + columns) > 0).all()
    dense = np.zeros(matrix.shape, matrix.dtype)
    np.add.at(dense, (rows[inside], columns[inside]), np.asarray(matrix.data)[inside])
    return dense


def assert_close(found, expected, tolerance=1e-10, floor=0):
    """Relative to the largest entry, or to `floor` where a derivative may cancel to nothing."""
    assert np.isfinite(expected).all() and np.shape(found) == np.shape(expected)
    scale = np.abs(expected).max(initial=floor)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale)


def check_hessian(energy, x, *args, **options):
    """By a product with a random vector. Returns the matrix, dense."""
    found = summed(sj.hessian(energy, sparse=True, **options)(x, *args))
    v = np.random.default_rng(0).normal(size=x.shape)
    product = lambda x, *args: jax.jvp(lambda x: jax.grad(energy)(x, *args), (x,), (v,))[1]
    assert_close(found @ v.ravel(), jax.jit(product)(x, *args).ravel(), floor=1)
    return found


def check_exact_pattern(f, x):
    found, expected = sj.jacobian(f, sparse=True)(x), jax.jit(jax.jacfwd(f))(x).reshape(-1, x.size)
    assert_close(summed(found), expected)
    assert found.nse == np.count_nonzero(expected)


def run_on_devices(module, count):
    """JAX fixes the number of devices when it starts, so this takes a process."""
    settings = dict(PYTHONPATH=os.pathsep.join(sys.path), JAX_NUM_CPU_DEVICES=str(count))
    settings |= dict(JAX_ENABLE_X64="1", JAX_DISABLE_MOST_OPTIMIZATIONS="1", JAX_PLATFORMS="cpu")
    subprocess.run([sys.executable, "-m", module], env=os.environ | settings, check=True)
