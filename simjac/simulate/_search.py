"""What `minimize`, `saddle` and `root` share: the way from a start to a differentiable result."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from simjac._common.extras import optional
from simjac._common.operands import over_batch
from simjac._common.refusal import enforce, nan_where
from simjac.quaternion._arguments import as_floats
from simjac.rigid._body import is_body
from simjac.simulate._arguments import Layout, array_layout, body_layout, count, fixed_steps
from simjac.simulate._chart import Configuration, all_finite, move, positions, step_shape, units
from simjac.simulate._climb import Climb
from simjac.simulate._consistency import disagreement
from simjac.simulate._descent import Descent
from simjac.simulate._energy import Energy
from simjac.simulate._host import Asking, Point, Routine, converse, sample
from simjac.simulate._implicit import Basin, Equilibrium, follow
from simjac.simulate._lengths import Lengths, singularity
from simjac.simulate._potential import Potential
from simjac.simulate._symmetry import (
    Symmetry,
    align,
    length_for_alignment,
    symmetry_at,
    symmetry_shapes,
)


def is_one_array(start: Any) -> bool:
    leaves, tree = jax.tree.flatten(start)
    plain_list = isinstance(start, list) and not any(hasattr(a, "dtype") for a in leaves)
    return jax.tree_util.treedef_is_leaf(tree) or plain_list


def list_layout(caller: str, start: Any) -> Layout:
    """Any pytree, as a list of plain numbers."""
    leaves, tree = jax.tree.flatten(start, is_leaf=is_one_array if is_one_array(start) else None)
    flat, unravel = ravel_pytree(jax.tree.unflatten(tree, as_floats(*leaves)))
    return Layout(array_layout(caller, flat, 0).x, lambda x: unravel(x[:, 0]))


def layout_for(caller: str, energy: Callable[..., Any], start: Any, params: Any) -> Layout:
    if is_body(start):
        return body_layout(caller, start)
    if any(map(is_body, jax.tree.leaves(start, is_leaf=is_body))):
        raise TypeError(
            f"{caller} found a RigidBody inside another pytree. Pass one RigidBody as the start; "
            "an atom among molecules can be a body with a single site."
        )
    if not is_one_array(start):
        return list_layout(caller, start)
    (x,) = as_floats(start)
    # Leading axes are a batch only if the energy treats them so.
    batch = jax.eval_shape(lambda x: energy(x, *params), x).shape if x.ndim > 2 else ()
    is_batch = batch == x.shape[: len(batch)] and len(batch) <= x.ndim - 2
    return array_layout(caller, start, len(batch) if is_batch else 0)


def first_point(start: Configuration) -> Asking[Point]:
    first = yield from sample(start, start)
    if not (first.is_finite and all_finite(start)):
        raise singularity(start)
    return first


def _symmetry(search: Descent | Climb, lengths: Lengths) -> Asking[Symmetry]:
    length = length_for_alignment(search.start.x, lengths)
    return symmetry_at(search.here, search.curvature, lengths, length)


def _move_to_nearest_copy(
    search: Descent | Climb, lengths: Lengths, symmetry: Symmetry
) -> Asking[bool]:
    """That makes the result a smooth function of the inputs, whatever path led to it."""
    here, rng = search.here, np.random.default_rng(0)
    x = align(here.x, search.start.x, symmetry)
    there, close = (yield from sample(x, here.x)), here.eps**0.5 * lengths.scale
    for _ in range(8):  # rounding may have put it on a point where the formula is singular
        if not there.is_finite:
            there = yield from sample(move(x, close * rng.normal(size=close.shape)), here.x)
    # A symmetry may hold only locally, as in a box with walls.
    forces = np.abs(here.gradient) + search.curvature.shared * (8 * close + 16 * lengths.blur)
    if np.all(np.abs(there.gradient) <= 4 * forces):
        search.here = there
    return search.here is there


def settle(search: Descent | Climb) -> Asking[Basin]:
    """Runs the search for a stationary point, and finds what its derivative needs."""
    lengths = yield from search.run()
    symmetry = yield from _symmetry(search, lengths)
    if symmetry.n_free and (yield from _move_to_nearest_copy(search, lengths, symmetry)):
        search.budget += 20
        lengths = yield from search.run(is_mending=True)
        symmetry = yield from _symmetry(search, lengths)
    here, curvature = search.here, search.curvature
    suspect = yield from disagreement(here, curvature, lengths)
    if not (yield from sample(here.x, here.x)).is_finite:  # a neighbour list must hold here too
        raise singularity(here.x)

    scale = lengths.scale
    if symmetry.n_free:
        scale = np.broadcast_to(units(here.x, symmetry.pivot.length), scale.shape)
    compliance = scale / (np.max(curvature.shared * scale**2) or 1)
    blur, motions = np.max(lengths.blur / lengths.scale), symmetry.motions(here.x)
    if here.fixed is not None:
        motions[here.fixed] = 0
    unstable = search.unstable / scale if isinstance(search, Climb) else None
    unstable = None if unstable is None else unstable / np.abs(unstable).max()
    suspect = 0 if suspect is None else suspect + 1
    return Basin(here.x, scale, compliance, blur, suspect, symmetry, motions, unstable)


class Search(NamedTuple):
    """`run` takes the start, a budget of steps and any operands. A call gives a basin's shapes."""

    caller: str
    run: Callable[..., Asking[Basin]]

    def __call__(self, x: Configuration) -> Basin:
        array = partial(jax.ShapeDtypeStruct, dtype=positions(x).dtype)
        steps, index = array(step_shape(x)), array((), dtype=np.int32)
        basin = Basin(jax.tree.map(lambda a: array(a.shape), x), steps, steps, array(()), index)
        if self.caller == "root":
            return basin
        symmetry = symmetry_shapes(x)
        motions = array((*steps.shape, len(symmetry.free)))
        unstable = steps if self.caller == "saddle" else None
        return basin._replace(symmetry=symmetry, motions=motions, unstable=unstable)


def find(
    search: Search,
    function: Callable[..., Any],
    layout: Layout,
    params: tuple[Any, ...],
    fixed: Any,
    max_steps: Any,
    progress: bool,
    *operands: Any,
) -> Any:
    """The result, as the user wants it."""
    shapes: Any = search  # equal searches share compiled code, which bound methods would not
    caller, routine = search.caller, Routine(search.run, shapes)
    budget = np.int32(min(count(caller, "max_steps", max_steps, 1), 2**30))
    given = layout.x, fixed_steps(caller, fixed, layout), *operands
    if progress:
        optional("tqdm.auto", "progress")
        routine = routine._replace(title=caller)

    def one(potential: Potential, start: Configuration, fixed: Any, *operands: Any) -> Any:
        found = converse(routine, potential, start, budget, *operands, fixed=fixed)
        basin = found.result
        if isinstance(basin.motions, np.ndarray) and not basin.motions.any():
            basin = basin._replace(symmetry=None, motions=None)  # less to compile
        x = follow(Equilibrium(caller, found.potential, start, basin, fixed))
        return x, found.faults, found.list_errors

    reading = Energy(caller, function, layout, params, is_residual=caller == "root")
    x, faults = reading.run(lambda p: over_batch(partial(one, p), len(layout.batch))(*given))
    return layout.restore(jax.tree.map(partial(nan_where, enforce(caller, faults)), x))
