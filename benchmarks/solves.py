"""Sparse solves, log-determinants and a large free energy: python -m benchmarks.solves

Set OPENBLAS_NUM_THREADS=1 to compare the factorisations on one thread. CHOLMOD is under the GPL,
and so only a peer: it is timed if cvxopt, which holds it, is installed.
"""

import argparse
import itertools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import simjac as sj
from benchmarks import workloads
from benchmarks.jobs import crystal, timed
from benchmarks.measure import best_time, peak_bytes
from simjac.sparse._structure import structure_of

Row = tuple[str, float, str, float | None, str]  # job, seconds, peer, its seconds, target


def cholmod(matrix: Any, b: np.ndarray) -> Callable[[], np.ndarray]:
    """A new factor and a solve. cvxopt's build lacks METIS, so it is offered our order too."""
    import cvxopt
    import cvxopt.cholmod

    lower = scipy.sparse.tril(matrix, format="coo")
    a = cvxopt.spmatrix(lower.data, lower.row.astype(int), lower.col.astype(int))
    cvxopt.cholmod.options["nmethods"] = 2
    factor = cvxopt.cholmod.symbolic(a, p=cvxopt.matrix(structure_of(matrix).tree.order))

    def solve() -> np.ndarray:
        x = cvxopt.matrix(b)
        cvxopt.cholmod.numeric(a, factor)
        cvxopt.cholmod.solve(factor, x)
        return np.ravel(x)

    return solve


def algebra(side: int, repeats: int) -> list[Row]:
    """On the Hessian of a block, plus a mass term that holds its rigid motions."""
    energy, x, _ = workloads.neo_hookean(side)
    hessian = sj.hessian(lambda x: energy(x) + jnp.sum(x**2) / 2, sparse=True)(x)
    matrix, b = sj.sparse.to_scipy(hessian), np.random.default_rng(0).normal(size=x.size)
    diagonal = np.equal(*np.asarray(hessian.indices).T)
    shifts = itertools.count(1)

    def jitted(function: Callable[[BCOO], Any]) -> Callable[[Any], Any]:
        run = jax.jit(lambda data, indices: function(BCOO((data, indices), shape=matrix.shape)))
        return lambda data: run(data, hessian.indices)

    def on_new_values(run: Callable[[Any], Any]) -> float:
        """No factor that is kept can serve these."""
        fresh = lambda: jax.block_until_ready(hessian.data + 1e-3 * next(shifts) * diagonal)
        return min(timed(lambda data=fresh(): run(data))[0] for _ in range(repeats))  # noqa: B008

    solve, logdet = jitted(lambda a: sj.sparse.solve(a, b)), jitted(sj.sparse.logdet)
    slope = jax.jit(jax.grad(logdet))
    first, found = timed(lambda: solve(hessian.data))
    by_column = matrix.tocsc()
    superlu, expected = timed(lambda: scipy.sparse.linalg.spsolve(by_column, b))
    assert_allclose(found, expected, atol=1e-10 * np.abs(expected).max())
    gradient, h = slope(hessian.data), 1e-4
    ahead, behind = (logdet(hessian.data + step * diagonal) for step in (h, -h))
    assert_allclose(gradient @ diagonal, (ahead - behind) / (2 * h), rtol=1e-6)
    assert_allclose(gradient @ hessian.data, x.size, rtol=1e-10)  # the trace of A⁻¹A

    seconds, name = on_new_values(solve), f"`solve` on neo_hookean({side})"
    rows: list[Row] = [
        (f"{name}, first call", first, "`spsolve`", superlu, ""),
        ("The same, new values on a known pattern", seconds, "`spsolve`", superlu, "0.1"),
    ]
    if find_spec("cvxopt"):
        peer = cholmod(matrix, b)
        assert_allclose(peer(), expected, atol=1e-10 * np.abs(expected).max())
        least = min(timed(peer)[0] for _ in range(repeats))
        rows.append(("The same", seconds, "CHOLMOD", least, ""))
    else:
        print("CHOLMOD was not run: pip install cvxopt\n")
    value, both = on_new_values(logdet), on_new_values(slope)
    convert, copy = best_time(lambda: sj.sparse.to_scipy(hessian)), best_time(matrix.copy)
    return [
        *rows,
        ("The gradient of `logdet` there", both, "Its value", value, "5"),
        ("`to_scipy` there, on a known pattern", convert, "SciPy's `copy`", copy, ""),
    ]


def free_energy(cells: int, quantum: bool) -> tuple[list[Row], float]:
    """The rows, and the peak memory in GB. The gradient is by the depth of the potential."""
    energy, start = crystal(cells)
    deepened = lambda x, depth: depth * energy(x)
    x, kT, hbar = sj.simulate.minimize(deepened, start, 1.0), 0.3, 0.03

    def total(depth, hbar, quantum):
        options = dict(hbar=hbar, quantum=quantum, params=(depth,))
        return sj.simulate.harmonic_free_energy(deepened, x, 1.0, kT, **options)

    rows: list[Row] = []
    for kind in ["classical", "quantum"][: 1 + quantum]:
        both = jax.value_and_grad(total, (0, 1))
        cold, (_, (by_depth, by_hbar)) = timed(lambda: both(1.0, hbar, kind == "quantum"))  # noqa: B023
        warm, _ = timed(lambda: both(1.1, hbar, kind == "quantum"))  # noqa: B023
        # Each ħω grows as the root of the depth, and a classical mode has ħ dF/dħ = kT.
        assert_allclose(by_depth - jax.jit(energy)(x), hbar * by_hbar / 2, rtol=1e-7)
        assert kind == "quantum" or np.isclose(hbar * by_hbar, kT * (x.size - 3))
        name = f"The {kind} free energy of a vacancy in {len(x):,} atoms, with its gradient"
        rows += [(f"{name}, cold", cold, "", None, ""), ("The same, warm", warm, "", None, "")]
    return rows, peak_bytes() / 1e9


def main(
    side: int = 20, cells: int = 10, repeats: int = 3, quantum: bool = False
) -> dict[str, Any]:
    """Prints and returns the table. Every answer is verified."""
    jax.config.update("jax_enable_x64", True)
    thermal, peak = free_energy(cells, quantum) if cells else ([], 0.0)  # first, for its peak
    sj.sparse.clear_caches()
    table = [*(algebra(side, repeats) if side else []), *thermal]
    print("| Job | Seconds | Peer | Its seconds | Ratio | At most |\n|---|--:|---|--:|--:|--:|")
    for name, seconds, peer, other, target in table:
        against = f"{other:.3g} | {seconds / other:.3g}" if other else " | "
        print(f"| {name} | {seconds:.3g} | {peer} | {against} | {target} |")
    if cells:
        print(f"\nThe free energy needed {peak:.2f} GB, with `minimize`; the target is at most 4.")
    keys = "job", "seconds", "peer", "peer_seconds", "target"
    return dict(rows=[dict(zip(keys, row)) for row in table], peak_gb=peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=20, help="nodes along the block, or 0 to skip")
    parser.add_argument("--cells", type=int, default=10, help="along the crystal, or 0 to skip")
    parser.add_argument("--quantum", action="store_true", help="add the quantum free energy")
    main(**vars(parser.parse_args()))
