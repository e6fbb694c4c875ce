"""Matrix products and calls on arrays that keep their masks, as JAX code.

See `eliminate.labels` for how a value holds its mask.
"""

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.ir.program import Layout, Linearisation
from simjac._engine.passes.eliminate.labels import is_masked, unsigned
from simjac._engine.passes.join import applications, calls

# From a stack of vectors, or None, for each source, to the same for each target.
Applied = Callable[[Sequence[Any]], list[Any]]


def times(a: Any, a_masked: bool, b: Any, b_masked: bool) -> Any:
    if not (a_masked or b_masked):
        return a * b
    hidden = (is_masked(a) & a_masked) | (is_masked(b) & b_masked)
    return jnp.where(hidden, -0.0, unsigned(jnp.where(hidden, 0, a) * jnp.where(hidden, 0, b)))


def _any_along_sums(live: Any, own: str, result: str) -> Any:
    """With the axes of the result, of length one where `live` has none."""
    kept = [axis for axis in own if axis in result]
    found = live.any([i for i, axis in enumerate(own) if axis not in result])
    found = found.transpose([kept.index(axis) for axis in result if axis in kept])
    return jnp.expand_dims(found, [i for i, axis in enumerate(result) if axis not in kept])


def contracted(axes: Sequence[str], a: Any, a_masked: bool, b: Any, b_masked: bool) -> Any:
    """An einsum, with the `axes` of both factors and the result. A masked term is left out."""
    product = functools.partial(jnp.einsum, "{},{}->{}".format(*axes), precision="highest")
    if not (a_masked or b_masked):
        return product(a, b)
    live = [~(is_masked(x) & masked) for x, masked in ((a, a_masked), (b, b_masked))]
    bad = [~jnp.isfinite(x) for x in (a, b)]
    # XLA would reduce those of a constant while it compiles, and slowly.
    live, bad = lax.optimization_barrier((live, bad))
    result = product(jnp.where(bad[0], 0, a), jnp.where(bad[1], 0, b))
    meet = lambda p, q: product(p.astype(np.float32), q.astype(np.float32)) > 0
    rarely = lambda test, fun: lax.cond(test, fun, lambda: jnp.zeros(result.shape, bool))
    spoilt = rarely(
        bad[0].any() | bad[1].any(), lambda: meet(bad[0], live[1]) | meet(live[0], bad[1])
    )
    hidden = ~(_any_along_sums(live[0], axes[0], axes[2]) & _any_along_sums(live[1], *axes[1:]))
    if a_masked and b_masked:
        hidden |= rarely(((result == 0) & ~hidden).any(), lambda: ~meet(*live))
    # A factor, unlike a term, spoils any further derivative too.
    return jnp.where(hidden, -0.0, unsigned(result * jnp.where(spoilt, np.nan, 1).astype(a.dtype)))


def axes_of(eqn: Any) -> list[str]:
    """A letter for each axis of a `dot_general`'s factors and result."""
    (summed, batch), letters = eqn.params["dimension_numbers"], iter(string.ascii_letters[1:])
    left, right = ([next(letters) for _ in var.aval.shape] for var in eqn.invars)
    for i, j in zip((*summed[0], *batch[0]), (*summed[1], *batch[1])):
        right[j] = left[i]
    free = [axis for axis in left + right if (axis in left) != (axis in right)]
    return ["".join(own) for own in (left, right, [left[i] for i in batch[0]] + free)]


def is_product(about: Linearisation) -> bool:
    equation = about.call.equation
    return equation is not None and equation.eqn.primitive.name == "dot_general"


def of_product(
    about: Linearisation, known: Sequence[Any], reverse: bool, axis: int, masked: bool
) -> Applied:
    """Of the factors and the result, any two give the third. Vectors are stacked along `axis`."""
    assert (equation := about.call.equation)
    eqn, (ins, outs) = equation.eqn, equation.ends
    axes, shapes = axes_of(eqn), [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
    given = (n for n, buffer in zip(ins, about.call.inputs) if not buffer.linear)
    arrays = {n: x for n, x in enumerate(equation.constants) if x is not None}
    arrays |= dict(zip(given, known))
    ends = [ins[i] for i in about.moving], [outs[i] for i in about.kept]
    sources, targets = ends[::-1] if reverse else ends
    stacked = lambda own, one: own + one if axis else one + own

    def term(x: Any, source: int, target: int) -> Any:
        third = 3 - source - target
        factor = jnp.reshape(arrays[third], shapes[third]).astype(x.dtype)
        own = stacked(axes[source], "a"), axes[third], stacked(axes[target], "a")
        has_masks = masked and equation.has_masks and third == 2
        found = contracted(
            own, x.reshape(stacked(shapes[source], (-1,))), masked, factor, has_masks
        )
        return found.reshape(stacked((math.prod(shapes[target]),), (-1,)))

    def apply(stacks: Sequence[Any]) -> list[Any]:
        totals: dict[int, Any] = {}
        for (x, source), target in itertools.product(zip(stacks, sources), targets):
            if x is not None and source != target and 3 - source - target in arrays:
                part = term(x, source, target)
                totals[target] = totals[target] + part if target in totals else part
        return list(map(totals.get, targets))

    return apply


def _all_masked(x: Any, layout: Layout) -> Any:
    axes = 0, *(1 + axis for axis in layout.batch_axes)
    masks = jnp.moveaxis(is_masked(x).reshape(-1, *layout.shape), axes, range(len(axes)))
    return masks.all(range(len(axes), masks.ndim))


def _with_masks(x: Any, hidden: Any, layout: Layout) -> Any:
    shape, axes = (len(x), *layout.shape), (0, *(1 + axis for axis in layout.batch_axes))
    spread = lax.broadcast_in_dim(hidden.transpose(np.argsort(axes)), shape, sorted(axes))
    return jnp.where(spread.reshape(x.shape), -0.0, x)


def of_call(about: Linearisation, known: Sequence[Any], reverse: bool) -> Applied:
    """As `applications.on_columns`. A single column's masks pass by whole elements of the batch."""
    if is_product(about):
        return of_product(about, known, reverse, 0, True)
    linear = applications.on_columns(about, known, reverse, keeps_masks=True)
    before, after = calls.layouts(about)[:: -1 if reverse else 1]

    def apply(stacks: Sequence[Any]) -> list[Any]:
        present = [(x, layout) for x, layout in zip(stacks, before) if x is not None]
        hidden = functools.reduce(jnp.logical_and, itertools.starmap(_all_masked, present))
        results = [result.astype(present[0][0].dtype) for result in linear(stacks)]
        return [_with_masks(result, hidden, layout) for result, layout in zip(results, after)]

    return apply
