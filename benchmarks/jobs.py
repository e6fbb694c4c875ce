"""Whole jobs, with their set-up, against SciPy: python -m benchmarks.jobs

Each side of each job runs in a process of its own, so that its first run plans and compiles.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse.linalg
from scipy.spatial import cKDTree

import simjac as sj
from benchmarks import workloads

MODES = 20


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(job())
    return time.perf_counter() - start, result


def cold_and_warm(job: Callable[[], Any]) -> dict[str, Any]:
    (cold, _), (warm, answer) = timed(job), timed(job)
    return dict(cold=cold, warm=warm, answer=np.ravel(answer).tolist())


def crystal(cells: int) -> tuple[Callable, np.ndarray]:
    """A periodic Lennard-Jones crystal with a vacancy, switched off between 2 and 2.5 σ."""
    basis, box = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2, 1.56 * cells
    corners = np.indices((cells,) * 3).reshape(3, -1).T
    x = 1.56 * (corners[:, None] + basis + 0.25).reshape(-1, 3)[1:]
    pairs = cKDTree(x, boxsize=box).query_pairs(2.6, output_type="ndarray")
    i, j = pairs[np.lexsort(pairs.T[::-1])].astype(np.int32).T

    def energy(x):
        d = x[i] - x[j]
        square = jnp.sum((d - box * jnp.round(d / box)) ** 2, axis=1)
        t = jnp.clip((2.5**2 - square) / (2.5**2 - 2.0**2), 0, 1)
        return jnp.sum(4 * (square**-6 - square**-3) * t * t * (3 - 2 * t))

    return energy, x


def vacancy(cells: int) -> dict[str, Any]:
    energy, start = crystal(cells)

    def job():
        x = sj.simulate.minimize(energy, start)
        return sj.simulate.normal_modes(energy, x, 1.0, k=MODES).eigenvalues

    return cold_and_warm(job)


def vacancy_in_scipy(cells: int) -> dict[str, Any]:
    energy, start = crystal(cells)
    flat = lambda x: energy(x.reshape(-1, 3))
    both = jax.jit(jax.value_and_grad(flat))
    linearised = jax.jit(lambda x: jax.linearize(jax.grad(flat), x)[1])
    product = jax.jit(lambda hessian, v: hessian(v))

    def job():
        forces, options = lambda x: jax.device_get(both(x)), dict(gtol=1e-6, ftol=0)
        found = scipy.optimize.minimize(
            forces, start.ravel(), method="L-BFGS-B", jac=True, options=options
        )
        x, curvature = found.x, linearised(found.x)
        times = lambda v: np.array(product(curvature, v))
        hessian = scipy.sparse.linalg.LinearOperator((x.size,) * 2, times, dtype=float)
        v0 = np.random.default_rng(0).normal(size=x.size)
        w = np.sort(scipy.sparse.linalg.eigsh(hessian, MODES + 3, which="SA", v0=v0)[0])
        return w[w > 1e-6][:MODES]

    return cold_and_warm(job)


def block(side: int) -> dict[str, Any]:
    """One face is clamped, and a load across the other bends the block by a tenth of its side."""
    stored, jiggled, _ = workloads.neo_hookean(side)
    rest = np.round(jiggled)
    clamped, loaded = rest[:, :1] == 0, np.flatnonzero(rest[:, 0] == side - 1)
    energy = lambda x, load: stored(x) + load * jnp.sum(x[loaded, 2])
    load = 0.2

    def sag(load):
        x = sj.simulate.minimize(energy, rest, load, fixed=clamped)
        return jnp.mean(rest[loaded, 2] - x[loaded, 2]), x

    found = {}

    def job():
        (value, found["x"]), slope = jax.value_and_grad(sag, has_aux=True)(load)
        return value, slope

    figures = cold_and_warm(job)
    x, free = found["x"], np.flatnonzero(np.repeat(~clamped, 3))
    forces = np.ravel(jax.jit(jax.grad(energy))(x, load))
    np.testing.assert_allclose(forces[free], 0, atol=1e-10)
    np.testing.assert_array_equal(x[clamped[:, 0]], rest[clamped[:, 0]])

    # The peer is one solve with the same Hessian, which also checks the gradient.
    hessian = sj.sparse.to_scipy(sj.hessian(stored, sparse=True)(x))[free][:, free].tocsc()
    push = np.zeros_like(rest)
    push[loaded, 2] = 1
    push = push.ravel()[free]
    seconds, response = timed(lambda: scipy.sparse.linalg.spsolve(hessian, push))
    np.testing.assert_allclose(figures["answer"][1], push @ response / len(loaded), rtol=1e-8)
    return figures | dict(peer=seconds)


def dimer(_: int) -> dict[str, Any]:
    def square(p):
        start = np.array([[0, 0, 0], [1.1, 0.1, 0]])
        x = sj.simulate.minimize(sj.energies.lennard_jones, start, *p)
        return jnp.sum((x[0] - x[1]) ** 2)

    figures = cold_and_warm(lambda: jax.hessian(square)(jnp.ones(2)))
    np.testing.assert_allclose(figures["answer"], [0, 0, 0, 2 * 2 ** (1 / 3)], atol=1e-10)
    return figures


JOBS = {job.__name__: job for job in (vacancy, vacancy_in_scipy, block, dimer)}


def in_new_process(name: str, size: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.jobs", "--only", name, str(size)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(cells: int = 10, side: int = 20) -> list[dict[str, Any]]:
    """Prints and returns the rows of the table. Every answer is verified."""
    ours, theirs = (in_new_process(name, cells) for name in ("vacancy", "vacancy_in_scipy"))
    w, others = np.array(ours["answer"]), np.array(theirs["answer"])
    # ARPACK alone may miss a copy of a repeated eigenvalue, and return a higher one in its place.
    assert np.all(w <= others * (1 + 1e-5))
    assert np.abs(w[:, None] / others - 1).min(axis=1).max() < 1e-5
    bent, pair = in_new_process("block", side), in_new_process("dimer", 2)

    modes = f"A vacancy in {4 * cells**3 - 1:,} atoms, and its {MODES} lowest modes"
    solid = f"neo_hookean({side}) clamped and bent, with a gradient"
    table = [
        (f"{modes}, cold", ours["cold"], "SciPy on plain JAX", theirs["cold"], "1"),
        ("The same, warm", ours["warm"], "SciPy on plain JAX", theirs["warm"], "0.5"),
        (f"{solid}, cold", bent["cold"], "One `spsolve`", bent["peer"], "3"),
        ("The same, warm", bent["warm"], "One `spsolve`", bent["peer"], ""),
        ("`jax.hessian` through a two-atom `minimize`, cold", pair["cold"], "", None, "10 s"),
    ]
    print("| Job | Seconds | Peer | Its seconds | Ratio | At most |\n|---|--:|---|--:|--:|--:|")
    for name, seconds, peer, other, target in table:
        against = f"{other:.2f} | {seconds / other:.2f}" if other else " | "
        print(f"| {name} | {seconds:.2f} | {peer} | {against} | {target} |")
    if missed := int(np.sum(others > w * (1 + 1e-5))):
        print(f"\nSciPy missed a mode, so {missed} of its {MODES} eigenvalues are too high.")
    return [dict(zip(("job", "seconds", "peer", "peer_seconds", "target"), row)) for row in table]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=10, help="along each side of the crystal")
    parser.add_argument("--side", type=int, default=20, help="nodes along each side of the block")
    parser.add_argument("--only", nargs=2, metavar=("JOB", "SIZE"), help="print one job as JSON")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if arguments.only:
        print(json.dumps(JOBS[arguments.only[0]](int(arguments.only[1]))))
    else:
        main(arguments.cells, arguments.side)
