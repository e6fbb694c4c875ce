"""All derivatives of a minimum, a saddle or a root, by the implicit function theorem.

Let u be a step from the point found, g(u, p) the gradient, Z the free motions, and c(u) the
misalignment with the start. Then u(p) is the root of

    r(u, p) = g(u, p) + Z c(u).

The energy has no slope along a free motion, so the two terms vanish separately: g = 0 makes the
point stationary, and c = 0 picks one out of the family that the free motions sweep. Hence
(H + Z C) du = -∂r/∂p dp, with C = ∂c/∂u, which can be solved although H is singular. For `root`,
g is the user's residual, H its Jacobian, and there is no Z. Fixed coordinates are parameters.

All that needs no derivative is left to the host, since XLA would compile it for each order.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from simjac._common.operands import replaced
from simjac._common.primitives import define
from simjac.simulate._adjoint import Linearised, probes, solve
from simjac.simulate._chart import Configuration, move, pinned, zero_step
from simjac.simulate._energy import in_full_precision
from simjac.simulate._potential import Potential, jit_by_program
from simjac.simulate._symmetry import Symmetry, misalignment


class Basin(NamedTuple):
    """What the search found. Steps here are in units of `scale`, and energies of order one."""

    x: Configuration
    scale: Any  # (n, width)
    compliance: Any  # (n, width): turns a gradient into these units
    blur: Any  # the rounding of a step
    suspect: Any  # from 1, a particle at which the Hessian cannot be trusted; else 0
    symmetry: Symmetry | None = None
    motions: Any = None  # (n, width, m): the free ones, at x
    unstable: Any = None  # at a saddle, a step of negative curvature


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Equilibrium:
    """Only the potential and the start carry derivatives."""

    caller: str = field(metadata={"static": True})
    potential: Potential
    start: Configuration
    basin: Basin
    fixed: Any

    @property
    def x(self) -> Configuration:
        return pinned(self.basin.x, self.start, self.fixed)

    def gauge(self, step: jax.Array) -> jax.Array:
        assert self.basin.symmetry is not None
        symmetry = self.basin.symmetry.following(self.x, self.fixed)
        return misalignment(
            move(self.x, self._loose(step * self.basin.scale)), self.start, symmetry
        )

    def _loose(self, step: jax.Array) -> jax.Array:
        return step if self.fixed is None else jnp.where(self.fixed, 0, step)

    def gradient(self, step: jax.Array) -> jax.Array:
        return self._loose(self.potential.value_and_gradient(self.x, step)[1])

    def residual(self, step: jax.Array) -> jax.Array:
        gradient = self.gradient(step * self.basin.scale) * self.basin.compliance
        if self.basin.symmetry is None:
            return gradient
        return gradient + self.basin.motions @ self.gauge(step)

    def linearised(self) -> Linearised:
        basin, matrix, gauge = self.basin, self.potential.hessian(self.basin.x), None
        if basin.symmetry is not None:
            gauge = jnp.moveaxis(jax.jacrev(self.gauge)(zero_step(basin.x)), 0, -1)
        steps = basin.scale, basin.compliance, self.fixed, basin.motions, gauge, basin.unstable
        return Linearised(matrix.data, matrix.indices, *steps, basin.suspect)


def _unbalanced(at: Equilibrium, linear: Linearised, moving: list[int]) -> list[Any]:
    """For each moving leaf, which entries push along a zero mode, as a field does that is off.

    The point jumps when such an entry changes, so it has no derivative. A parameter has no
    natural size, so its push is compared with those in random directions at points nearby.
    """
    leaves, tree = jax.tree.flatten(at)

    def pushes(probe: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        rebuilt = lambda chosen: jax.tree.unflatten(tree, replaced(leaves, moving, chosen))
        gradient = lambda chosen: rebuilt(chosen).gradient(probe[1])
        return jax.vjp(gradient, [leaves[i] for i in moving])[1](probe[0])[0]

    found = jax.lax.map(pushes, probes(linear))
    limit = 1e-7 + 100 * (at.basin.blur + jnp.finfo(at.basin.scale.dtype).eps)
    return [jnp.abs(p[0]) > limit * jnp.nanmax(jnp.abs(p), axis=0) for p in found]


@in_full_precision
def _differential(
    build: Any, moving: list[int], step: jax.Array, leaves: Any, tangents: Any
) -> jax.Array:
    at = build(leaves)
    frozen = jax.lax.stop_gradient(at)
    linear = frozen.linearised()

    # The potential's leaves come first, and then those of the start.
    pushing = len(at.potential.values) if at.fixed is None else len(leaves)
    if at.caller != "root" and (parameters := [i for i in moving if i < pushing]):
        unbalanced = _unbalanced(frozen, linear, parameters)
        factors = [jnp.where(u, jnp.nan, 1).astype(t.dtype) for u, t in zip(unbalanced, tangents)]
        tangents = [t * f for t, f in zip(tangents, factors)] + tangents[len(factors) :]

    def by_inputs(chosen: list[jax.Array]) -> jax.Array:
        return build(replaced(leaves, moving, chosen)).residual(step)

    def by_step(change: jax.Array) -> jax.Array:
        return jax.jvp(at.residual, (step,), (change,))[1]

    def inverse(transposed: bool, _: Any, b: jax.Array) -> jax.Array:
        return solve(at.caller, linear, b, transposed=transposed)

    force = jax.jvp(by_inputs, ([leaves[i] for i in moving],), (tangents,))[1]
    return jax.lax.custom_linear_solve(
        by_step, -force, partial(inverse, False), partial(inverse, True)
    )


def _jvp(primals: Any, tangents: Any, *, build: Any, batched: Any) -> tuple[Any, Any]:
    step = _root_p.bind(*primals, build=build, batched=batched)
    moving = [i for i, t in enumerate(tangents[1:]) if type(t) is not ad.Zero]

    def rule(step: jax.Array, leaves: Any, tangents: Any) -> jax.Array:
        return _differential(build, moving, step, leaves, tangents)

    for axes in batched:
        rule = jax.vmap(rule, (0, list(axes), [axes[i] for i in moving]))
    return step, rule(step, list(primals[1:]), [tangents[1 + i] for i in moving])


def _batch(operands: Any, dims: Any, *, build: Any, batched: Any) -> tuple[Any, int]:
    size = next(a.shape[d] for a, d in zip(operands, dims) if d is not None)
    zero, *leaves = (a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(operands, dims))
    if dims[0] is None:
        zero = jnp.broadcast_to(zero, (size, *zero.shape))
    axes = tuple(None if d is None else 0 for d in dims[1:])
    return _root_p.bind(zero, *leaves, build=build, batched=(*batched, axes)), 0


def _first(zero: Any, *leaves: Any, **params: Any) -> Any:
    return zero


# A primitive, not a custom_jvp: jax 0.10.2 loses a custom_jvp at second order inside scan. Its
# first operand is the root, zero, and each entry of `batched` says which operands one vmap maps.
# `build` makes the `Equilibrium` from the rest. JAX's caches would keep a tree, but no callable.
_root_p = define("equilibrium", _first, _first, jvp=_jvp, batch=_batch, multiple_results=False)


@jit_by_program
def _followed(at: Equilibrium) -> Configuration:
    leaves, tree = jax.tree.flatten(at)
    step = _root_p.bind(
        zero_step(at.start), *leaves, build=partial(jax.tree.unflatten, tree), batched=()
    )
    return pinned(move(at.basin.x, step * at.basin.scale), at.start, at.fixed)


def follow(at: Equilibrium) -> Configuration:
    """The point found, with the derivatives of a point that stays in equilibrium."""
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(at)):
        return jax.device_put(at.basin.x)
    return _followed(at)
