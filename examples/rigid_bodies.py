"""The sparse Hessian of 512 rigid bodies on fused kernels, with its plan and its time."""

import argparse
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import simjac as sj

jax.config.update("jax_enable_x64", True)

TETRAHEDRON = 0.2 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8, help="bodies along an edge of the cube")
    parser.add_argument("--plot", metavar="FILE", help="draw the sparsity pattern there")
    options = parser.parse_args()
    if not 2 <= options.side <= 24:
        parser.error("--side must be from 2 to 24")

    rng = np.random.default_rng(0)
    lattice = np.indices((options.side,) * 3).reshape(3, -1).T
    body = sj.rigid.RigidBody(
        center=jnp.asarray(1.2 * lattice + rng.uniform(-0.05, 0.05, lattice.shape)),
        orientation=sj.quaternion.normalize(rng.normal(size=(len(lattice), 4))),
    )
    i, j = KDTree(body.center).query_pairs(2.25, output_type="ndarray").T

    def energy(body):
        """Morse forces between the sites of neighbouring bodies."""
        sites = sj.rigid.transform(body, TETRAHEDRON)
        r = jnp.linalg.norm(sites[i, :, None] - sites[j, None, :], axis=-1)
        well = jnp.exp(-2 * (r - 1))
        return jnp.sum(well * (well - 2))

    print(f"{len(lattice)} rigid bodies of four sites, {len(i)} pairs")
    hessian = jax.jit(sj.hessian(energy, sparse=True))
    start = time.perf_counter()
    matrix = jax.block_until_ready(hessian(body))
    first = time.perf_counter() - start
    each = min(timeit.repeat(lambda: jax.block_until_ready(hessian(body)), number=1, repeat=9))

    print(sj.explain(energy, body, derivative="hessian"))
    print(f"Hessian: {matrix.shape[0]} x {matrix.shape[1]}, {matrix.nse:,} entries")
    print(f"time: {first:.1f} s to plan and compile, then {1e3 * each:.2f} ms a call")

    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), body)
    _, expected = jax.jit(lambda b, d: jax.jvp(jax.grad(energy), (b,), (d,)))(body, direction)
    flat = lambda tree: np.concatenate([np.ravel(x) for x in tree])
    error = np.abs(sj.sparse.to_scipy(matrix) @ flat(direction) - flat(expected)).max()
    print(f"largest difference from JAX's Hessian-vector product: {error:.1e}")
    if options.plot:
        sj.plot.sparsity(matrix, path=options.plot)


if __name__ == "__main__":
    main()
