"""Local minima of an energy, differentiable in its parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from simjac._operands import over_batch
from simjac.quaternion._arguments import as_floats, nan_where
from simjac.rigid._body import is_body
from simjac.simulate._arguments import Layout, array_layout, body_layout, count
from simjac.simulate._chart import Configuration, singularities, spacing
from simjac.simulate._descent import Search, descend, evaluate
from simjac.simulate._faults import Fault, enforce
from simjac.simulate._implicit import Minimum, follow
from simjac.simulate._potential import Potential, trace
from simjac.simulate._symmetry import align, find_symmetry


class ConvergenceError(RuntimeError):
    """`minimize` did not reach a minimum."""


def _layout(energy: Callable[..., Any], start: Any, params: tuple[Any, ...]) -> Layout:
    if is_body(start):
        return body_layout("minimize", start)
    leaves, tree = jax.tree.flatten(start, is_leaf=is_body)
    if any(map(is_body, leaves)):
        raise TypeError(
            "minimize found a RigidBody inside another pytree. Pass one RigidBody as the start; "
            "an atom among molecules can be a body with a single site."
        )
    plain_list = isinstance(start, list) and not any(hasattr(a, "dtype") for a in leaves)
    if not (jax.tree_util.treedef_is_leaf(tree) or plain_list):
        flat, unravel = ravel_pytree(jax.tree.unflatten(tree, as_floats(*leaves)))
        return Layout(array_layout("minimize", flat, 0).x, lambda x: unravel(x[:, 0]))
    (x,) = as_floats(start)
    # Leading axes are a batch only if the energy treats them so.
    batch = jax.eval_shape(lambda x: energy(x, *params), x).shape if x.ndim > 2 else ()
    is_batch = batch == x.shape[: len(batch)] and len(batch) <= x.ndim - 2
    return array_layout("minimize", x, len(batch) if is_batch else 0)


def _failures(search: Search) -> list[Fault]:
    details = search.steps, search.point.value, jnp.max(jnp.abs(search.point.gradient))
    summary = "did not converge: after {} steps the energy is {:.6g} and the largest force {:.3g}"
    return [
        Fault(
            search.stuck,
            summary + ", and no step helps. The energy may have no minimum (it falls without end, "
            "or the particles fly apart), or a kink or a jump, as at an unsmoothed cutoff.",
            details,
            ConvergenceError,
        ),
        Fault(
            ~search.converged,
            summary + ". Raise max_steps or start nearer, and check that the energy is smooth and "
            "has a minimum.",
            details,
            ConvergenceError,
        ),
    ]


@jax.jit
def _search(potential: Potential, budget: jax.Array, start: Configuration) -> tuple[Any, Any]:
    gaps, first = spacing(start), evaluate(potential, start)

    def settle(state: Any) -> Any:
        search, _, passes = state
        budget_left = jnp.where(passes == 0, budget, jnp.maximum(budget - search.steps, 10))
        search = descend(potential, search.point, gaps.typical, budget_left)
        x, length = search.point.x, spacing(search.point.x).typical
        symmetry = find_symmetry(potential, x, length)
        # Aligning makes the result a smooth function of the inputs, whatever path led to it. A
        # symmetry may hold only locally, as in a box with walls, so a second pass checks.
        point = jax.lax.cond(
            search.converged & (passes == 0),
            lambda: evaluate(potential, align(x, start, symmetry, length)),
            lambda: search.point,
        )
        return search._replace(point=point), (symmetry, length), passes + 1

    shapes = jax.eval_shape(find_symmetry, potential, start, gaps.typical)
    unknown = jax.tree.map(jnp.zeros_like, shapes), gaps.typical
    state = Search(first, jnp.zeros_like(budget), jnp.asarray(True), jnp.asarray(False)), unknown, 0
    search, found, _ = jax.lax.while_loop(lambda s: s[0].converged & (s[2] < 2), settle, state)
    return (search.point.x, *found), singularities(start, gaps, first) + _failures(search)


@jax.jit
def _minimize(potential: Potential, budget: jax.Array, start: Configuration) -> tuple[Any, Any]:
    found, faults = _search(*jax.lax.stop_gradient((potential, budget, start)))
    return follow(Minimum(potential, start, *found)), faults


def minimize(
    energy: Callable[..., jax.Array], start: Any, *params: Any, max_steps: int = 20_000
) -> Any:
    """The local minimum of `energy(x, *params)` that lies downhill from `start`.

    It runs L-BFGS, then Newton steps on the sparse Hessian until the forces are rounding noise,
    and steps off any saddle. Quaternions move on the unit sphere. Where the whole system can
    shift or turn freely, the result is the copy nearest `start`.

    The result is differentiable to any order in `params`, in whatever `energy` closes over, and
    in `start`. The derivative is NaN for a parameter that pushes along a zero mode.

    Args:
        energy: returns a scalar. It gets x in the form of `start`.
        start: an array, a pytree of arrays, or a `RigidBody`, simjac's or jax-md's.
        params: any pytrees.
        max_steps: the most steps to take.

    Raises:
        ConvergenceError: no minimum was reached.
        ValueError: the energy is not finite at `start`, as when atoms overlap. Under `jit` and
            `vmap`, either error is a warning instead, and the result is NaN.
    """
    budget = jnp.asarray(min(count("minimize", "max_steps", max_steps, 1), 2**30), jnp.int32)
    layout = _layout(energy, start, params)
    potential = trace("minimize", energy, layout.restore, layout.member, params)
    x, faults = over_batch(partial(_minimize, potential, budget), len(layout.batch))(layout.x)
    return layout.restore(jax.tree.map(partial(nan_where, enforce("minimize", faults)), x))
