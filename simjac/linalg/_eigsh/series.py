"""Eigenpairs of a displaced pencil as a series about the computed ones, for JAX to differentiate.

With displacements E of A and S of M, the problem is (A + E) Y = (M + S) Y (W + L), where
Y = V (1 + turn) + outside. The shift L and `turn` are k × k, and as in `eigh`. `outside` is
M-orthogonal to V, and comes from a projected solve. Nothing is n × n.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from simjac.linalg._decompose import Spectrum
from simjac.linalg._eigsh.matrices import split
from simjac.linalg._eigsh.primitives import Forms, cut_p, solve_p
from simjac.linalg._guard import guard
from simjac.linalg._matrices import adjoint, hermitian_part, matmul
from simjac.linalg._perturbation import clusters_and_gaps, first_order, inverse_root
from simjac.linalg._series import Order
from simjac.linalg._signs import anchors

Product = Callable[[Array], Array]
Terms = tuple[Array, Array, Array]  # L, turn, outside


def _first_order(spectrum: Spectrum, solve: Product, e: Product, s: Product | None) -> Terms:
    w, v, _ = spectrum
    block = lambda x: hermitian_part(matmul(adjoint(v), x))
    ev = e(v)
    if s is None:
        return *first_order(spectrum, block(ev), None), -solve(ev)
    sv = s(v)
    return *first_order(spectrum, block(ev), block(sv)), -solve(ev - sv * w.astype(v.dtype))


def _higher_order(
    spectrum: Spectrum, solve: Product, e: Product, s: Product | None, mass: Product, order: int
) -> Terms:
    """A column meets only its own cluster, so one that k cuts does no harm to the others."""
    w, v, _ = spectrum
    cluster, inverse_gap = clusters_and_gaps(spectrum)
    shift, moved = jnp.zeros_like(inverse_gap), jnp.zeros_like(v)
    for _ in range(order):  # each pass gains one order
        y = v + moved
        residual = e(y) - mass(matmul(moved, shift))
        if s is not None:
            residual -= s(y * w.astype(v.dtype) + matmul(y, shift))
        inside = matmul(adjoint(v), residual)
        shift, turn, outside = jnp.where(cluster, inside, 0), inside * inverse_gap, -solve(residual)
        moved = matmul(v, turn) + outside

    excess = matmul(adjoint(moved), mass(moved))
    if s is not None:
        excess += matmul(adjoint(v + moved), s(v + moved))
    excess = jnp.where(cluster, excess, 0)
    identity, root = jnp.eye(len(w), dtype=v.dtype), inverse_root(excess, order)
    shift = matmul(identity + excess, root, shift, root)
    return shift, matmul(identity + turn, root) - identity, matmul(outside, root)


def _keep_phases(v: Array, turn: Array, outside: Array) -> tuple[Array, Array]:
    """Adds the change of phase that keeps complex vectors in the convention."""
    anchor = anchors(v)
    overlap = matmul(adjoint(anchor), v + matmul(v, turn) + outside)
    phase = jnp.conj(overlap) / jnp.abs(overlap).astype(v.dtype)
    phase = phase / jax.lax.stop_gradient(phase)
    identity = jnp.eye(len(turn), dtype=v.dtype)
    return (identity + turn) * phase - identity, outside * phase


def series(forms: Forms, mode: str, order: Order, v: Array, *operands: Array) -> list[Array]:
    """(w, v), with the right derivatives up to `order` in the arrays of the forms."""
    groups, constants = split(forms, operands)
    frozen, (v, w, scale, cut, bits) = jax.lax.stop_gradient((groups, (v, *constants)))
    if not order.matrices:
        return [w, v]
    spectrum = Spectrum(w, v, scale)
    e, s, *_ = *(partial(form.change_times, arrays) for form, arrays in zip(forms, groups)), None

    def solve(b: Array) -> Array:
        needed = b if mode == "mask" else jnp.where(cut, 0, b)
        return solve_p.bind(*sum(frozen, []), w, v, cut, bits, needed, forms=forms, axes=())[0]

    if order.matrices == 1:
        shift, turn, outside = _first_order(spectrum, solve, e, s)
    else:
        mass = (lambda x: x) if s is None else partial(forms[1].times, frozen[1])
        shift, turn, outside = _higher_order(spectrum, solve, e, s, mass, order.matrices)
    if jnp.iscomplexobj(v):
        turn, outside = _keep_phases(v, turn, outside)
    shift, turn = guard(spectrum, shift, turn, mode=mode, vectors=True, order=order.matrices)
    changes = [shift, matmul(v, turn) + outside]
    if mode != "mask":
        changes = cut_p.bind(cut, *changes, mode=mode, direction="value")
    return [w + changes[0], v + changes[1]]
