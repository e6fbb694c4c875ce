"""Derivatives of programs that decompose matrices, as ratios to a peer's in the same run."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj
from benchmarks.measure import best_times


def neo_hookean(f):
    log_j = jnp.log(jnp.linalg.det(f))
    return 0.5 * (jnp.sum(f * f) - 3) - log_j + 0.75 * log_j**2


def ogden(spectral_sum):
    def density(f):
        terms = lambda square: 0.48 * square**0.65 + 0.00024 * square**2.5 + 0.005 / square
        log_j = jnp.log(jnp.linalg.det(f))
        return spectral_sum(terms, f.T @ f) - 0.6152 * log_j + 0.75 * log_j**2

    return density


def written_out_sum(f, a):
    return jnp.sum(f(jnp.linalg.eigvalsh(a)))


def corotated(f):
    u, _, vt = jnp.linalg.svd(f)
    return jnp.sum((f - u @ vt) ** 2)


def corotated_by_polar(f):
    return jnp.sum((f - sj.linalg.polar(f)[0]) ** 2)


def bricks(density, shape):
    """The energy of eight-node bricks with eight quadrature points, and a displacement."""
    rng = np.random.default_rng(0)
    ids = np.arange(np.prod(np.add(shape, 1))).reshape(np.add(shape, 1))
    rest = np.indices(ids.shape).reshape(3, -1).T + 0.04 * rng.normal(size=(ids.size, 3))
    corners = np.array(list(itertools.product((0, 1), repeat=3)))
    cells = np.stack([ids[tuple(map(slice, c, c + shape))].ravel() for c in corners], 1)
    sign = 2.0 * corners - 1
    factor = 1 + sign[:, None] * sign / np.sqrt(3)
    local = sign * factor.prod(-1, keepdims=True) / factor / 8
    mapping = np.einsum("eai,qaj->eqij", rest[cells], local)
    slopes = np.einsum("qaj,eqji->eqai", local, np.linalg.inv(mapping))

    def energy(u):
        f = jnp.eye(3) + jnp.einsum("eai,eqaj->eqij", u[cells], slopes)
        return jnp.vdot(np.linalg.det(mapping), jax.vmap(jax.vmap(density))(f))

    return energy, jnp.asarray(0.02 * rng.normal(size=rest.shape))


def verify(name, found, expected, tolerance):
    error = jnp.max(jnp.abs(found - expected)) / jnp.max(jnp.abs(expected))
    if not error < tolerance:
        raise AssertionError(f"{name}: the answers differ by {error:.1e}.")


def show(name, peer, calls, target, repeats):
    ours, theirs = best_times(calls, repeats)
    cells = name, f"{ours * 1e3:.1f}", peer, f"{theirs * 1e3:.1f}", f"{ours / theirs:.2f}", target
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return dict(name=name, seconds=ours, peer_seconds=theirs, ratio=ours / theirs, target=target)


def solids(shape, repeats):
    """Each Hessian is verified by central differences of JAX's gradient."""
    energy, u = bricks(neo_hookean, shape)
    peer, step = jax.jit(sj.hessian(energy, sparse=True)), u[::-1]
    for name, density, reference, points in [
        ("Ogden by `jnp.linalg.eigvalsh`", ogden(written_out_sum), None, [u, 0 * u]),
        (
            "Ogden by `spectral_sum`",
            ogden(sj.linalg.spectral_sum),
            ogden(written_out_sum),
            [u, 0 * u],
        ),
        ("Corotated by `jnp.linalg.svd`", corotated, None, [u]),
        ("Corotated by `polar`", corotated_by_polar, corotated, [u]),
    ]:
        ours = jax.jit(sj.hessian(bricks(density, shape)[0], sparse=True))
        gradient = jax.jit(jax.grad(bricks(reference or density, shape)[0]))
        for x, where in zip(points, ["", ", at rest"]):
            expected = (gradient(x + 1e-4 * step) - gradient(x - 1e-4 * step)) / 2e-4
            verify(name, ours(x) @ step.ravel(), expected.ravel(), 1e-6)
            calls = [lambda x=x, f=f: f(x) for f in (ours, peer)]
            yield show(
                f"Hessian, {name}{where}",
                "neo-Hookean",
                calls,
                8 if "Ogden" in name else "",
                repeats,
            )


def tight_binding(atoms, repeats):
    """Forces on a disordered cluster with one orbital an atom, at a finite temperature."""
    rng = np.random.default_rng(0)
    sites = np.indices((round(atoms ** (1 / 3) + 0.5),) * 3).reshape(3, -1).T[:atoms]
    x = jnp.asarray(sites + 0.1 * rng.normal(size=sites.shape))
    grand = lambda w: -0.1 * jnp.logaddexp(0, -w / 0.1)

    def hamiltonian(x):
        return -jnp.exp(2 - 2 * jnp.sqrt(jnp.sum((x[:, None] - x) ** 2, -1) + 9 * jnp.eye(atoms)))

    def band_energy(eigh):
        def energy(x):
            w, v = eigh(h := hamiltonian(x))
            return jnp.sum(h * ((v * jax.nn.sigmoid(-w / 0.1)) @ v.T))

        return energy

    by_jax = lambda x: written_out_sum(grand, hamiltonian(x))
    by_function = lambda x: jnp.sum(
        (h := hamiltonian(x)) * sj.linalg.matrix_function(lambda w: jax.nn.sigmoid(-w / 0.1), h)
    )
    for name, ours, theirs in [
        ("`jnp.linalg.eigvalsh`", by_jax, by_jax),
        (
            "`sj.linalg.eigvalsh`",
            lambda x: jnp.sum(grand(sj.linalg.eigvalsh(hamiltonian(x)))),
            by_jax,
        ),
        ("`spectral_sum`", lambda x: sj.linalg.spectral_sum(grand, hamiltonian(x)), by_jax),
        ("`jnp.linalg.eigh`", band_energy(jnp.linalg.eigh), band_energy(jnp.linalg.eigh)),
        ("`sj.linalg.eigh`", band_energy(sj.linalg.eigh), band_energy(jnp.linalg.eigh)),
        ("`matrix_function`", by_function, band_energy(jnp.linalg.eigh)),
    ]:
        pair = jax.jit(sj.grad(ours)), jax.jit(jax.grad(theirs))
        verify(name, *(f(x) for f in pair), 1e-8)
        calls = [lambda f=f: f(x) for f in pair]
        yield show(f"Forces on {atoms} atoms, by {name}", "`jax.grad`", calls, 1.2, repeats)


def small_matrices(batch, repeats):
    rng = np.random.default_rng(0)
    a, weights = jnp.asarray(rng.normal(size=(batch, 3, 3))), rng.normal(size=(3, 3))
    loss = lambda eigh: lambda a: jnp.sum(weights * eigh(a)[1] ** 2)
    theirs = jax.jit(jax.grad(loss(jnp.linalg.eigh)))
    for name, derive, target in [("sj.grad", sj.grad, 0.25), ("jax.grad", jax.grad, 1)]:
        ours = jax.jit(derive(loss(sj.linalg.eigh)))
        verify(name, ours(a), theirs(a), 1e-8)
        calls = [lambda f=f: f(a) for f in (ours, theirs)]
        name = f"`{name}` through {batch:,} of 3 x 3 `sj.linalg.eigh`"
        yield show(name, "`jax.grad`", calls, target, repeats)


def main(shape=(20, 10, 10), atoms=500, batch=100_000, repeats=9):
    """Prints and returns each ratio. Every answer is verified before it is timed."""
    jax.config.update("jax_enable_x64", True)
    print("| Job | ms | Peer | ms | Ratio | Target |\n|---|--:|---|--:|--:|--:|")
    return [
        *solids(shape, repeats),
        *tight_binding(atoms, repeats),
        *small_matrices(batch, repeats),
    ]


if __name__ == "__main__":
    main()
