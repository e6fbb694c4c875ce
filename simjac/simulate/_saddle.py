"""First-order saddle points of an energy, differentiable in its parameters."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from simjac import quaternion
from simjac.rigid import RigidBody
from simjac.rigid._body import is_body
from simjac.simulate._arguments import Layout
from simjac.simulate._chart import Configuration, positions, step_shape
from simjac.simulate._climb import Climb
from simjac.simulate._energy import entry_point
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking
from simjac.simulate._implicit import Basin
from simjac.simulate._search import (
    Search,
    find,
    first_point,
    is_one_array,
    layout_for,
    settle,
)


def _in_order(direction: Any, start: Any) -> Any:
    """Its leaves as the start has them, if they have names."""
    given, wanted = (dict(jax.tree.leaves_with_path(tree)) for tree in (direction, start))
    if not any(isinstance(key, jax.tree_util.DictKey) for path in given for key in path):
        return direction
    if given.keys() != wanted.keys():
        raise ValueError(
            f"saddle needs a direction like the start, {jax.tree.structure(start)}, "
            f"but found {jax.tree.structure(direction)}."
        )
    return [given[path] for path in wanted]


def _as_step(direction: Any, layout: Layout) -> jax.Array:
    x, dtype = layout.x, positions(layout.x).dtype
    shape, is_for_bodies = (*layout.batch, *step_shape(x)), isinstance(x, RigidBody)
    if is_for_bodies and is_body(direction):
        shift, change = (jnp.asarray(a, dtype) for a in jax.tree.leaves(direction))
        turn = 2 * quaternion.multiply(change, quaternion.conjugate(x.orientation))[..., 1:]
        direction = jnp.concatenate(jnp.broadcast_arrays(shift, turn), axis=-1)
    start = jax.eval_shape(layout.restore, x)
    if not is_one_array(direction):
        direction = ravel_pytree(_in_order(direction, start))[0]
    step = jnp.asarray(direction, dtype)
    if is_for_bodies and step.shape[-1:] == (3,) and 2 * step.size == math.prod(shape):
        step = jnp.concatenate([step, jnp.zeros_like(step)], axis=-1)
    given = shape if is_for_bodies else jax.tree.leaves(start)[0].shape
    for own in (shape, shape[-2:]):
        if step.size == math.prod(own) and (step.ndim <= 1 or given[-1:] == step.shape[-1:]):
            return jnp.broadcast_to(step.reshape(own), shape)
    raise ValueError(
        f"saddle needs a direction shaped like the start, with six numbers for a body, or a column "
        f"of a Modes' vectors: {math.prod(shape[-2:])} numbers. It found the shape {step.shape}."
    )


def _search(start: Configuration, budget: np.ndarray, direction: Any) -> Asking[Basin]:
    first = yield from first_point(start)
    if direction is None:
        direction = np.zeros_like(first.gradient)
    elif not (np.isfinite(direction).all() and direction.any()):
        raise Refusal(Failure.DIRECTION)
    return (yield from settle(Climb(first, int(budget), direction)))


_SEARCH = Search("saddle", _search)


@entry_point
def saddle(
    energy: Callable[..., jax.Array],
    start: Any,
    *params: Any,
    direction: Any = None,
    fixed: Any = None,
    max_steps: int = 500,
    progress: bool = False,
) -> Any:
    """The first-order saddle of `energy(x, *params)` near `start`: a transition state.

    It climbs along one mode of the sparse Hessian and descends along all others, until the forces
    are rounding noise, and checks that just one curvature is negative. Free rigid motions do not
    count, and the result is the copy nearest `start`. It is differentiable as `minimize` is, and
    takes the same arguments, and:

    Args:
        direction: a guess at the unstable mode, of any length; by default the softest mode. It is
            shaped like `start`, or is a column of `Modes.vectors`. For each body, give a shift and
            a rotation vector, or a shift alone. From a minimum, it also says which way to set out.

    Raises:
        ConvergenceError: no such saddle was reached, or `start` is a stationary point of another
            order and there is no `direction`. Under `jit` and `vmap` that is a warning and NaN.
    """
    layout = layout_for("saddle", energy, start, params)
    step = None if direction is None else _as_step(direction, layout)
    return find(_SEARCH, energy, layout, params, fixed, max_steps, progress, step)
