"""The derivatives of a minimum, of every order, by the implicit function theorem.

Let u be a step from the minimum found, g(u, p) the gradient, Z the free motions, and c(u) the
misalignment with the start. Then u(p) is the root of

    r(u, p) = g(u, p) + Z c(u).

The energy has no slope along a free motion, so the two terms vanish separately: g = 0 makes the
point a minimum, and c = 0 picks one out of the family that the free motions sweep. Hence
(H + Z C) du = -∂r/∂p dp, with C = ∂c/∂u, which can be solved although H is singular.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simjac._operands import replaced
from simjac.simulate._chart import Configuration, move, units, zero_step
from simjac.simulate._potential import Potential
from simjac.simulate._solves import pseudo_solve
from simjac.simulate._symmetry import Symmetry, misalignment


class Minimum(NamedTuple):
    """Only the potential and the start carry derivatives."""

    potential: Potential
    start: Configuration
    x: Configuration
    symmetry: Symmetry
    length: jax.Array

    @property
    def scale(self) -> jax.Array:
        return units(self.x, self.length)

    @property
    def motions(self) -> jax.Array:
        return self.symmetry.motions(self.x)

    def gauge(self, step: jax.Array) -> jax.Array:
        return misalignment(move(self.x, step), self.start, self.symmetry, self.length)

    def residual(self, step: jax.Array, stiffness: jax.Array) -> jax.Array:
        gradient = self.potential.value_and_gradient(self.x, step)[1]
        return gradient + stiffness * (self.motions @ self.gauge(step)) / self.scale**2


def _stiffness(at: Minimum, hessian: BCOO) -> jax.Array:
    """The largest curvature, as an energy."""
    scale = at.scale[hessian.indices % len(at.scale)]
    stored = jnp.all(hessian.indices < hessian.shape[0], axis=1)
    largest = jnp.max(jnp.abs(hessian.data) * scale.prod(axis=1), initial=0, where=stored)
    return jnp.where(largest > 0, largest, 1)


def _solvers(at: Minimum, hessian: BCOO, stiffness: jax.Array) -> tuple[Any, Any]:
    """The inverse of H + Z C and its transpose, from a generalised inverse of H."""
    z, dual = at.motions, at.motions / at.scale[:, None] ** 2
    c = jnp.moveaxis(jax.jacrev(at.gauge)(zero_step(at.x)), 0, -1)
    along = lambda columns, b: jnp.einsum("nwm,nw->m", columns, b)
    u, sizes, v = jnp.linalg.svd(jnp.einsum("nwa,nwb->ab", c, z))
    inverse = (v.T * jnp.where(sizes > 1e-3, 1 / sizes, 0)) @ u.T

    def solve(_: Any, b: jax.Array) -> jax.Array:
        y = pseudo_solve(hessian, at.scale, z, b - dual @ along(z, b))
        return y + z @ (inverse @ (along(z, b) / stiffness - along(c, y)))

    def transposed(_: Any, b: jax.Array) -> jax.Array:
        amounts = along(z, b) @ inverse
        y = pseudo_solve(hessian, at.scale, z, b - c @ amounts)
        return y + z @ (amounts / stiffness - along(dual, y))

    return solve, transposed


def _unbalanced(at: Minimum, hessian: BCOO, stiffness: jax.Array, moving: list[int]) -> list[Any]:
    """For each moving value, which entries push along a zero mode, as a field does that is off.

    The minimum jumps when such an entry changes, so it has no derivative.
    """
    zero = zero_step(at.x)
    flat = np.random.default_rng(0).normal(size=zero.shape).astype(zero.dtype) * at.scale
    for _ in range(2):  # the second pass removes the error of the first
        force = (hessian @ flat.ravel()).reshape(zero.shape)
        flat = flat - pseudo_solve(hessian, at.scale, at.motions, force)

    def push(chosen: list[jax.Array]) -> jax.Array:
        values = replaced(at.potential.values, moving, chosen)
        return jnp.vdot(flat, Potential(at.potential.program, values).value_and_gradient(at.x)[1])

    chosen = [at.potential.values[i] for i in moving]
    limit = max(1e-7, 300 * float(jnp.finfo(zero.dtype).eps)) * stiffness
    return [
        jnp.abs(slope * jnp.where(value == 0, 1, value)) > limit
        for value, slope in zip(chosen, jax.grad(push)(chosen))
    ]


def _differential(
    tree: Any, moving: list[int], step: jax.Array, leaves: Any, tangents: Any
) -> jax.Array:
    at = tree.unflatten(leaves)
    frozen = jax.lax.stop_gradient(at)
    hessian = frozen.potential.hessian(frozen.x)
    stiffness = _stiffness(frozen, hessian)

    # The potential's values are the first leaves, so that both lists number them alike.
    parameters = [i for i in moving if i < len(at.potential.values)]
    if parameters:
        unbalanced = _unbalanced(frozen, hessian, stiffness, parameters)
        factors = [jnp.where(u, jnp.nan, 1).astype(t.dtype) for u, t in zip(unbalanced, tangents)]
        tangents = [t * f for t, f in zip(tangents, factors)] + tangents[len(factors) :]

    def by_inputs(chosen: list[jax.Array]) -> jax.Array:
        return tree.unflatten(replaced(leaves, moving, chosen)).residual(step, stiffness)

    def by_step(change: jax.Array) -> jax.Array:
        return jax.jvp(lambda u: at.residual(u, stiffness), (step,), (change,))[1]

    force = jax.jvp(by_inputs, ([leaves[i] for i in moving],), (tangents,))[1]
    return jax.lax.custom_linear_solve(by_step, -force, *_solvers(frozen, hessian, stiffness))


# A primitive, not a custom_jvp: jax 0.10.2 loses a custom_jvp at second order inside scan. Its
# first operand is the root, zero, and each entry of `batched` says which operands one vmap maps.
_root_p = Primitive("minimum")


def _jvp(primals: Any, tangents: Any, *, tree: Any, batched: Any) -> tuple[Any, Any]:
    step = _root_p.bind(*primals, tree=tree, batched=batched)
    moving = [i for i, t in enumerate(tangents[1:]) if type(t) is not ad.Zero]

    def rule(step: jax.Array, leaves: Any, tangents: Any) -> jax.Array:
        return _differential(tree, moving, step, leaves, tangents)

    for axes in batched:
        rule = jax.vmap(rule, (0, list(axes), [axes[i] for i in moving]))
    return step, rule(step, list(primals[1:]), [tangents[1 + i] for i in moving])


def _batch(operands: Any, dims: Any, *, tree: Any, batched: Any) -> tuple[Any, int]:
    size = next(a.shape[d] for a, d in zip(operands, dims) if d is not None)
    zero, *leaves = (a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(operands, dims))
    if dims[0] is None:
        zero = jnp.broadcast_to(zero, (size, *zero.shape))
    axes = tuple(None if d is None else 0 for d in dims[1:])
    return _root_p.bind(zero, *leaves, tree=tree, batched=(*batched, axes)), 0


def _first(zero: Any, *leaves: Any, **params: Any) -> Any:
    return zero


_root_p.def_impl(_first)
_root_p.def_abstract_eval(_first)
mlir.register_lowering(_root_p, mlir.lower_fun(_first, multiple_results=False))
ad.primitive_jvps[_root_p] = _jvp
batching.primitive_batchers[_root_p] = _batch


def follow(minimum: Minimum) -> Configuration:
    """`minimum.x`, with the derivatives of a point that stays a minimum."""
    leaves, tree = jax.tree.flatten(minimum)
    return move(minimum.x, _root_p.bind(zero_step(minimum.x), *leaves, tree=tree, batched=()))
