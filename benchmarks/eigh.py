"""Derivatives through `sj.linalg.eigh`, as ratios to those through `jnp.linalg.eigh`."""

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj
from benchmarks.measure import best_times

TOLERANCES = {"float64": 1e-8, "float32": 1e-2}


def problem(shape, dtype):
    """Symmetric matrices, and an eigenvector loss for a given `eigh`."""
    rng = np.random.default_rng(0)
    a, weights = rng.normal(size=shape), jnp.asarray(rng.normal(size=shape[-2:]), dtype)
    loss = lambda eigh: lambda a: jnp.sum(weights * eigh(a)[1] ** 2)
    return jnp.asarray(a + a.swapaxes(-1, -2), dtype), loss


def compare(name, ours, theirs, a, target, repeats):
    ours, theirs = jax.jit(ours), jax.jit(theirs)
    found, expected = (jax.tree.leaves(f(a))[-1] for f in (ours, theirs))
    error = jnp.max(jnp.abs(found - expected)) / jnp.max(jnp.abs(expected))
    if not error < TOLERANCES[a.dtype.name]:
        raise AssertionError(f"{name}: the gradients differ by {error:.1e}.")

    best = best_times([lambda: ours(a), lambda: theirs(a)], repeats)
    ratio = best[0] / best[1]
    print(
        f"{name:<48} {best[0] * 1e3:6.1f} ms, JAX {best[1] * 1e3:6.1f} ms: {ratio:4.2f} of its time"
        + (f" (at most {target})" if target else ""),
        flush=True,
    )
    return dict(name=name, seconds=best[0], jax_seconds=best[1], ratio=ratio, target=target)


def main(n=500, batch=100_000, repeats=15):
    """Prints and returns each ratio. Every answer is verified before it is timed."""
    jax.config.update("jax_enable_x64", True)
    large, small = (n, n), (batch, 3, 3)
    cases = [
        (f"jax.value_and_grad, n = {n}", jax.value_and_grad, jax.value_and_grad, large, 1.3),
        (f"sj.value_and_grad, n = {n}", sj.value_and_grad, jax.value_and_grad, large, 1.3),
        (f"sj.grad, {batch:,} matrices of 3 x 3", sj.grad, jax.grad, small, 0.25),
        (f"jax.grad, {batch:,} matrices of 3 x 3", jax.grad, jax.grad, small, None),
    ]
    results = []
    for dtype in TOLERANCES:
        for name, derive, peer, shape, target in cases:
            a, loss = problem(shape, dtype)
            ours, theirs = derive(loss(sj.linalg.eigh)), peer(loss(jnp.linalg.eigh))
            results.append(compare(f"{name}, {dtype}", ours, theirs, a, target, repeats))
    return results


if __name__ == "__main__":
    main()
