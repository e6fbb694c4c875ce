"""Local minima of an energy, differentiable in its parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from simjac._common.operands import over_batch
from simjac._common.refusal import enforce, nan_where
from simjac.quaternion._arguments import as_floats
from simjac.rigid._body import is_body
from simjac.simulate._arguments import Layout, array_layout, body_layout, count, fixed_steps
from simjac.simulate._chart import Configuration, all_finite, move, positions, step_shape, units
from simjac.simulate._consistency import disagreement
from simjac.simulate._descent import Descent
from simjac.simulate._energy import Energy, in_full_precision
from simjac.simulate._host import Asking, Routine, converse, sample
from simjac.simulate._implicit import Basin, Minimum, follow
from simjac.simulate._lengths import Lengths, singularity
from simjac.simulate._potential import Potential
from simjac.simulate._symmetry import (
    Symmetry,
    align,
    find_symmetry,
    length_for_alignment,
    no_symmetry,
    symmetry_shapes,
)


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
    return array_layout("minimize", start, len(batch) if is_batch else 0)


def _symmetry(descent: Descent, lengths: Lengths) -> Asking[Symmetry]:
    length = length_for_alignment(descent.start.x, lengths)
    # Among columns in different units, moving only the weakest would pass for a free motion.
    is_table = descent.curvature.is_list and lengths.scale.shape[1] > 1
    search = find_symmetry(descent.here, descent.curvature, lengths, length)
    found = None if is_table else (yield from search)
    return no_symmetry(descent.here.x, length) if found is None else found


def _move_to_nearest_copy(descent: Descent, lengths: Lengths, symmetry: Symmetry) -> Asking[bool]:
    """That makes the result a smooth function of the inputs, whatever path led to it."""
    here, rng = descent.here, np.random.default_rng(0)
    x = align(here.x, descent.start.x, symmetry)
    there, close = (yield from sample(x, here.x)), here.eps**0.5 * lengths.scale
    for _ in range(8):  # rounding may have put it on a point where the formula is singular
        if not there.is_finite:
            there = yield from sample(move(x, close * rng.normal(size=close.shape)), here.x)
    # A symmetry may hold only locally, as in a box with walls.
    forces = np.abs(here.gradient) + descent.curvature.shared * (8 * close + 16 * lengths.blur)
    if np.all(np.abs(there.gradient) <= 4 * forces):
        descent.here = there
    return descent.here is there


def _search(start: Configuration, budget: np.ndarray) -> Asking[Basin]:
    first = yield from sample(start, start)
    if not (first.is_finite and all_finite(start)):
        raise singularity(start)
    descent = Descent(first, int(budget))
    lengths = yield from descent.run()
    symmetry = yield from _symmetry(descent, lengths)
    if symmetry.n_free and (yield from _move_to_nearest_copy(descent, lengths, symmetry)):
        descent.budget += 20
        lengths = yield from descent.run()
        symmetry = yield from _symmetry(descent, lengths)
    here, curvature = descent.here, descent.curvature
    suspect = yield from disagreement(here, curvature, lengths)
    if not (yield from sample(here.x, here.x)).is_finite:  # a neighbour list must hold here too
        raise singularity(here.x)

    scale = lengths.scale
    if symmetry.n_free:
        scale = np.broadcast_to(units(start, symmetry.pivot.length), scale.shape)
    stiffness = np.max(curvature.shared * scale**2) or 1
    blur = np.max(lengths.blur / lengths.scale)
    return Basin(
        here.x, symmetry, scale, scale / stiffness, blur, 0 if suspect is None else suspect + 1
    )


def _shapes(x: Configuration) -> Basin:
    array = partial(jax.ShapeDtypeStruct, dtype=positions(x).dtype)
    steps, index = array(step_shape(x)), array((), dtype=np.int32)
    return Basin(
        jax.tree.map(lambda a: array(a.shape), x),
        symmetry_shapes(x),
        steps,
        steps,
        array(()),
        index,
    )


_SEARCH = Routine(_search, _shapes)


def _minimize(potential: Potential, budget: int, start: Configuration, fixed: Any) -> Any:
    found = converse(_SEARCH, potential, start, np.int32(budget), fixed=fixed)
    basin, faults, potential, errors = found
    return follow(Minimum(potential, start, basin, fixed)), faults, errors


@in_full_precision
def minimize(
    energy: Callable[..., jax.Array],
    start: Any,
    *params: Any,
    fixed: Any = None,
    max_steps: int = 20_000,
) -> Any:
    """The local minimum of `energy(x, *params)` that lies downhill from `start`.

    It runs damped Newton steps on the sparse Hessian, with L-BFGS between them, until the forces
    are rounding noise, and steps off any saddle. No step goes uphill or across a barrier, whatever
    the unit of each coordinate. Quaternions move on the unit sphere. Where the whole system can
    shift or turn freely, the result is the copy nearest `start`.

    The result is differentiable to any order in `params`, in whatever `energy` closes over, and
    in `start`. The derivative is NaN for a parameter that pushes along a zero mode.

    Args:
        energy: returns a scalar. It gets x in the form of `start`.
        start: an array, a pytree of arrays, or a `RigidBody`, simjac's or jax-md's.
        params: any pytrees. A jax-md neighbour list here, or in `sj.energies`, is kept current.
        fixed: a boolean array that broadcasts to `start`, a pytree of them, or one flag a body.
            These coordinates keep the values, and the derivatives, that `start` has.
        max_steps: the most steps to take.

    Raises:
        ConvergenceError: no minimum was reached.
        ValueError: the energy is not finite at `start`, as when atoms overlap. Under `jit` and
            `vmap`, either error is a warning instead, and the result is NaN.
    """
    budget = min(count("minimize", "max_steps", max_steps, 1), 2**30)
    layout = _layout(energy, start, params)
    given = layout.x, fixed_steps("minimize", fixed, layout)
    job = lambda p: over_batch(partial(_minimize, p, budget), len(layout.batch))(*given)
    x, faults = Energy("minimize", energy, layout, params).run(job)
    return layout.restore(jax.tree.map(partial(nan_where, enforce("minimize", faults)), x))
