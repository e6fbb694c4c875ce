"""eigsh with its gradients, and sparse look-up, against bare SciPy: python -m benchmarks.eigsh"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO, BCSR

import simjac as sj
from benchmarks.measure import best_times, peak_bytes


def report(name, seconds, scipy_seconds, target):
    peak = peak_bytes() / 1e9
    ratio = float(seconds / scipy_seconds)
    print(
        f"{name:<44} {seconds:7.3f} s, SciPy {scipy_seconds:6.3f} s: {ratio:4.2f} times "
        f"(at most {target}), peak memory so far {peak:.2f} GB",
        flush=True,
    )
    return dict(
        name=name,
        seconds=float(seconds),
        scipy_seconds=float(scipy_seconds),
        ratio=ratio,
        target=target,
        peak_gb=peak,
    )


def eigenproblem(side, repeats):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    stiffness = scipy.sparse.kronsum(line, line, format="csc")
    matrix = sj.sparse.from_scipy(stiffness)
    on_diagonal = np.equal(*np.asarray(matrix.indices).T)
    weights = np.random.default_rng(0).uniform(size=(side**2, 1))

    def differentiated(loss, **options):
        def of_data(data):
            w, v = sj.linalg.eigsh(BCOO((data, matrix.indices), shape=matrix.shape), 6, **options)
            return loss(w, v), w

        return jax.jit(jax.value_and_grad(of_data, has_aux=True))

    of_values, of_vectors = (lambda w, v: jnp.sum(w)), (lambda w, v: jnp.sum(weights * v**2))
    cases = [
        ("eigenvalue loss, sigma=0", differentiated(of_values, sigma=0.0), 1.5),
        ("eigenvalue loss, which='SA'", differentiated(of_values, which="SA"), 1.5),
        ("eigenvector loss, sigma=0", differentiated(of_vectors, sigma=0.0), 4),
    ]
    modes = 4 * np.sin(np.arange(1, 5) * np.pi / (2 * side + 2)) ** 2
    exact = np.sort(np.add.outer(modes, modes).ravel())[:6]
    potential = np.zeros(matrix.nse)
    potential[on_diagonal] = exact[0] * weights[:, 0]
    for _, function, _ in cases:
        (_, w), gradient = function(matrix.data)
        np.testing.assert_allclose(w, exact, rtol=1e-10)
        ahead, behind = (function(matrix.data + h * potential)[0][0] for h in (0.01, -0.01))
        np.testing.assert_allclose(gradient @ potential, (ahead - behind) / 0.02, rtol=1e-4)

    bare = lambda: scipy.sparse.linalg.eigsh(stiffness, 6, sigma=0)
    peer, *ours = best_times([bare, *(lambda f=f: f(matrix.data) for _, f, _ in cases)], repeats)
    return [report(name, time, peer, target) for (name, _, target), time in zip(cases, ours)]


def queries(size, entries, count, repeats):
    rng = np.random.default_rng(0)
    places = rng.integers(0, size, (2, entries), dtype=np.int32)
    peer = scipy.sparse.coo_array((np.ones(entries), tuple(places)), shape=(size, size)).tocsr()
    hits = places[:, : count // 2]
    rows, cols = np.hstack([hits, rng.integers(0, size, hits.shape, dtype=np.int32)])
    forms = {"from_scipy": sj.sparse.from_scipy(peer), "BCSR": BCSR.from_scipy_sparse(peer)}
    contains, asked = jax.jit(sj.sparse.contains), (jnp.asarray(rows), jnp.asarray(cols))
    calls = [lambda a=a: contains(a, *asked) for a in forms.values()]
    for call in calls:
        np.testing.assert_array_equal(call(), peer[rows, cols] != 0)
    bare, *ours = best_times([lambda: peer[rows, cols], *calls], 3 * repeats)
    names = [f"contains, {size:,} rows, {form}" for form in forms]
    return [report(name, time, bare, 2) for name, time in zip(names, ours)]


def main(side=317, entries=10**7, repeats=3):
    """Prints and returns each ratio to SciPy. Every answer is verified before it is timed."""
    jax.config.update("jax_enable_x64", True)
    print(f"Six modes of a Laplacian of {side**2:,} unknowns, with a gradient")
    results = eigenproblem(side, repeats)
    print(f"{entries // 10:,} queries on {entries:,} entries")
    for row_length in (100, 10):
        results += queries(entries // row_length, entries, entries // 10, repeats)
    return results


if __name__ == "__main__":
    main()
