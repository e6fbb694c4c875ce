"""The derivatives of a minimum, of every order, by the implicit function theorem.

Let u be a step from the minimum found, g(u, p) the gradient, Z the free motions, and c(u) the
misalignment with the start. Then u(p) is the root of

    r(u, p) = g(u, p) + Z c(u).

The energy has no slope along a free motion, so the two terms vanish separately: g = 0 makes the
point a minimum, and c = 0 picks one out of the family that the free motions sweep. Hence
(H + Z C) du = -∂r/∂p dp, with C = ∂c/∂u, which can be solved although H is singular.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from jax.interpreters import ad

from simjac._common.operands import replaced
from simjac._common.primitives import define
from simjac._common.refusal import Fault, enforce, nan_where
from simjac.simulate._chart import Configuration, move, pinned, zero_step
from simjac.simulate._energy import in_full_precision
from simjac.simulate._faults import Failure
from simjac.simulate._potential import Potential, rescaled
from simjac.simulate._solves import pseudo_solve
from simjac.simulate._symmetry import Symmetry, misalignment

_NEARBY = 0.03  # in units of the scale


class Basin(NamedTuple):
    """What the search found. Steps here are in units of `scale`, and energies of order one."""

    x: Configuration
    symmetry: Symmetry
    scale: Any  # (n, width)
    compliance: Any  # (n, width): turns a gradient into these units
    blur: Any  # the rounding of a step
    suspect: Any  # from 1, a particle at which the Hessian disagrees with the forces; else 0


class Minimum(NamedTuple):
    """Only the potential and the start carry derivatives."""

    potential: Potential
    start: Configuration
    basin: Basin
    fixed: Any

    @property
    def x(self) -> Configuration:
        return pinned(self.basin.x, self.start, self.fixed)

    def loose(self, step: jax.Array) -> jax.Array:
        return step if self.fixed is None else jnp.where(self.fixed, 0, step)

    @property
    def motions(self) -> jax.Array:
        return self.basin.symmetry.motions(self.basin.x)

    def hessian(self) -> BCOO:
        matrix = self.potential.hessian(self.basin.x)
        factors = self.basin.compliance, self.basin.scale
        return rescaled(matrix.data, matrix.indices, *map(self.loose, factors))

    def gauge(self, step: jax.Array) -> jax.Array:
        symmetry = self.basin.symmetry.following(self.x, self.fixed)
        return misalignment(move(self.x, self.loose(step * self.basin.scale)), self.start, symmetry)

    def residual(self, step: jax.Array) -> jax.Array:
        gradient = self.potential.value_and_gradient(self.x, step * self.basin.scale)[1]
        return self.loose(gradient * self.basin.compliance + self.motions @ self.gauge(step))


def _solvers(at: Minimum, hessian: BCOO) -> tuple[Any, Any]:
    """The inverse of H + Z C and its transpose, from a generalised inverse of H."""
    z, c = at.motions, jnp.moveaxis(jax.jacrev(at.gauge)(zero_step(at.start)), 0, -1)
    along = lambda columns, b: jnp.einsum("nwm,nw->m", columns, b)
    u, sizes, v = jnp.linalg.svd(jnp.einsum("nwa,nwb->ab", c, z))
    inverse = (v.T * jnp.where(sizes > 1e-3, 1 / sizes, 0)) @ u.T

    def solve(_: Any, b: jax.Array) -> jax.Array:
        y = pseudo_solve(hessian, z, b - z @ along(z, b))
        return y + z @ (inverse @ (along(z, b) - along(c, y)))

    def transposed(_: Any, b: jax.Array) -> jax.Array:
        amounts = along(z, b) @ inverse
        y = pseudo_solve(hessian, z, b - c @ amounts)
        return y + z @ (amounts - along(z, y))

    return solve, transposed


def _unbalanced(at: Minimum, hessian: BCOO, moving: list[int]) -> list[Any]:
    """For each moving value, which entries push along a zero mode, as a field does that is off.

    The minimum jumps when such an entry changes, so it has no derivative. A parameter has no
    natural size, so its push is compared with those in random directions at points nearby.
    """
    x, _, scale, compliance, blur, _ = at.basin
    drawn = np.random.default_rng(0).normal(size=(4, *scale.shape)).astype(scale.dtype)
    flat = at.loose(jnp.asarray(drawn[0]))
    for _ in range(2):  # the second pass removes the error of the first
        flat = flat - pseudo_solve(
            hessian, at.motions, (hessian @ flat.ravel()).reshape(flat.shape)
        )

    def pushes(probe: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        direction, y = probe[0], move(x, probe[1] * probe[0] * scale)
        potential, _ = at.potential.refreshed(y)

        def push(chosen: list[jax.Array]) -> jax.Array:
            changed = replace(potential, values=replaced(potential.values, moving, chosen))
            return jnp.vdot(direction * compliance, changed.value_and_gradient(y)[1])

        return jax.grad(push)([potential.values[i] for i in moving])

    distances = np.array([0, _NEARBY, _NEARBY, _NEARBY], scale.dtype)
    found = jax.lax.map(pushes, (jnp.concatenate([flat[None], drawn[1:]]), distances))
    limit = 1e-7 + 100 * (blur + jnp.finfo(scale.dtype).eps)
    return [jnp.abs(p[0]) > limit * jnp.nanmax(jnp.abs(p), axis=0) for p in found]


@in_full_precision
def _differential(
    tree: Any, moving: list[int], step: jax.Array, leaves: Any, tangents: Any
) -> jax.Array:
    at = tree.unflatten(leaves)
    frozen = jax.lax.stop_gradient(at)
    hessian, suspect = frozen.hessian(), frozen.basin.suspect

    # The potential's values are the first leaves, so that both lists number them alike.
    parameters = [i for i in moving if i < len(at.potential.values)]
    if parameters:
        unbalanced = _unbalanced(frozen, hessian, parameters)
        factors = [jnp.where(u, jnp.nan, 1).astype(t.dtype) for u, t in zip(unbalanced, tangents)]
        tangents = [t * f for t, f in zip(tangents, factors)] + tangents[len(factors) :]

    def by_inputs(chosen: list[jax.Array]) -> jax.Array:
        return tree.unflatten(replaced(leaves, moving, chosen)).residual(step)

    def by_step(change: jax.Array) -> jax.Array:
        return jax.jvp(at.residual, (step,), (change,))[1]

    force = jax.jvp(by_inputs, ([leaves[i] for i in moving],), (tangents,))[1]
    fault = Fault(suspect > 0, Failure.DISAGREES.message, (suspect - 1,))
    force = nan_where(enforce("the derivative of minimize", [fault]), force)
    return jax.lax.custom_linear_solve(by_step, -force, *_solvers(frozen, hessian))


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


# A primitive, not a custom_jvp: jax 0.10.2 loses a custom_jvp at second order inside scan. Its
# first operand is the root, zero, and each entry of `batched` says which operands one vmap maps.
_root_p = define("minimum", _first, _first, jvp=_jvp, batch=_batch, multiple_results=False)


@jax.jit
def follow(minimum: Minimum) -> Configuration:
    """The point found, with the derivatives of a point that stays a minimum."""
    leaves, tree = jax.tree.flatten(minimum)
    step = _root_p.bind(zero_step(minimum.start), *leaves, tree=tree, batched=())
    return pinned(move(minimum.basin.x, step * minimum.basin.scale), minimum.start, minimum.fixed)
