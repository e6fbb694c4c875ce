"""A seeded sweep over spectra and losses: a finite derivative through `eigh` is never wrong."""

import functools

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from linalg.spectra import (
    adjoint,
    every_mode,
    hermitian,
    normal,
    precise,
    precise_eigh,
    true_derivatives,
    weight_of,
)

from simjac.linalg import eigh

# Each loss is a function of the eigenvalues w, and of the weights c of the eigenvectors.
LOSSES = {
    "isolated": lambda w, c, exp: c[-1] * w[-1],
    "projector": lambda w, c, exp: sum(c[:-1]),
    "sum": lambda w, c, exp: sum(exp(x) for x in w),
    "projector and sum": lambda w, c, exp: sum(c[:-1]) + sum((x - 1) ** 2 for x in w),
    "function": lambda w, c, exp: sum(exp(x) * y for x, y in zip(w, c)),
    "flat function": lambda w, c, exp: sum(exp(x / 100) * y for x, y in zip(w, c)),
    "one value": lambda w, c, exp: w[0],
    "one vector": lambda w, c, exp: c[0],
}
ALWAYS_IN_REVERSE = ["isolated", "projector", "sum", "projector and sum"]
ILL_CONDITIONED = ["one value", "one vector"]
GAPS = {
    64: [0, 1e-16, 1e-15, 1e-14, 1e-13, 1e-11, 1e-9, 1e-7, 1e-5, 1e-3, 0.3],
    32: [0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.3],
}


def problems(n, dtype, generalised):
    """All but the last eigenvalue are a gap apart. Diagonal matrices get the sparsest weights."""
    rng, wide = np.random.default_rng(n), np.result_type(dtype, float)
    for gap in GAPS[np.finfo(dtype).bits]:
        for dense in (False, True):
            frame = np.linalg.qr(normal(rng, (n, n), wide))[0] if dense else np.eye(n)
            if generalised:
                frame = frame * np.linspace(0.7, 1.5, n)[:, None]
            a = hermitian((frame * np.r_[1 + gap * np.arange(n - 1), 3]) @ adjoint(frame))
            pencil = [a, hermitian(frame @ adjoint(frame))][: 1 + generalised]
            steps = [hermitian(normal(rng, (n, n), dtype)) for _ in pencil]
            weights = normal(rng, (n, n), dtype) if dense else np.eye(n, k=1, dtype=dtype)
            yield gap, [x.astype(dtype) for x in pencil], steps, weights


def truth(pencil, steps, weights, t):
    w, v = precise_eigh(*(precise(x) + t * precise(step) for x, step in zip(pencil, steps)))
    c = [weight_of(weights, v, j) for j in range(len(w))]
    return [loss(list(w), c, mpmath.exp) for loss in LOSSES.values()]


@pytest.mark.parametrize(
    ("n", "dtype", "generalised"),
    [(3, "float32", False), (3, "complex128", False), (4, "float64", True)],
)
def test_no_finite_answer_is_wrong(n, dtype, generalised):
    def losses(t, pencil, steps, weights):
        w, v = eigh(*(x + t * step for x, step in zip(pencil, steps)))
        c = [(x @ weights @ x.conj()).real for x in v.T]
        return [loss(w, c, jnp.exp) for loss in LOSSES.values()]

    # Two programs, as compiling is slow. The first is apart so that it never touches the cluster.
    isolated = every_mode(lambda t, _, *problem: losses(t, *problem)[0])
    chosen = every_mode(lambda t, choice, *problem: jnp.stack(losses(t, *problem))[choice])
    info = np.finfo(dtype)
    exact, limit = (1e-8, 2e-6) if info.bits == 64 else (1e-4, 1e-2)
    for gap, *problem in problems(n, dtype, generalised):
        first, second, _ = true_derivatives(functools.partial(truth, *problem))
        for choice, name in enumerate(LOSSES):
            derive = isolated if name == "isolated" else chosen
            found = derive(choice, *problem, zero=info.dtype.type(0))
            expected = np.array([first[choice]] * 2 + [second[choice]] * 4)
            error = np.abs(found - expected) / np.maximum(np.abs(expected), 1)
            context = f"{name} at a gap of {gap}: {found} for {expected}"
            if name in ILL_CONDITIONED and gap <= 10 * info.eps:
                assert np.isnan(found[[0, 2, 3]]).all(), context
                continue
            conditioning = 100 * info.eps / gap if name in ILL_CONDITIONED else 0
            assert not np.any(error > limit + conditioning), context
            if name in ALWAYS_IN_REVERSE:
                assert error[0] < exact, context
            if name == "isolated" or gap > 0.1:
                assert np.all(error < exact), context
