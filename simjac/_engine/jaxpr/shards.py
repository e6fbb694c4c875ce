"""Lets a plan, which is made for one device, run inside `shard_map` and on explicit meshes.

There JAX's types record along which mesh axes a value varies, or is split. Inside a plan all values
are plain: each device's own under `shard_map`, and whole on an explicit mesh. The types come off on
the way in, and go back on the way out and round any call whose body was traced with them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from simjac._common.meshes import is_split, replicated, split
from simjac._common.primitives import identity
from simjac._engine.jaxpr import invariants

Axes = frozenset[Any]

# These change only a type.
CASTS = frozenset({"pvary", "reshard", "simjac_mark", "simjac_agree"})
_REDUCTIONS = frozenset({"psum", "psum_invariant", "pmax", "pmin"})

_placed: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def varying(avals: Iterable[Any]) -> Axes:
    typed = (aval for aval in avals if isinstance(aval, jax.core.ShapedArray))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in typed))


def is_placed(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and bool(aval.manual_axis_type.varying or any(aval.sharding.spec))


def types_in(jaxpr: Any) -> list[Any]:
    """The placed types of its operands and of all that it computes, outside any `shard_map`."""
    if jaxpr not in _placed:
        inner = (aval for eqn in jaxpr.eqns for aval in types_of(eqn))
        _placed[jaxpr] = list({*filter(is_placed, (var.aval for var in jaxpr.invars)), *inner})
    return _placed[jaxpr]


def types_of(eqn: Any) -> list[Any]:
    inner = () if eqn.primitive.name == "shard_map" else core.jaxprs_in_params(eqn.params)
    own = filter(is_placed, (var.aval for var in (*eqn.invars, *eqn.outvars)))
    return [*own, *(aval for jaxpr in inner for aval in types_in(jaxpr))]


def open_axes(jaxpr: Any) -> Axes:
    """Those along which it varies, unless plain values enter and leave it only through marks."""
    if not (axes := varying(types_in(jaxpr))):
        return axes
    ends = [*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars]
    shared = invariants.shared(jaxpr.eqns)
    is_typed = lambda var: varying([var.aval]) or isinstance(var, core.Var) and var in shared
    return axes if any(map(is_typed, ends)) else frozenset()


def varied(x: Any, axes: Axes) -> Any:
    """With the type of a value that varies along `axes` too."""
    return lax.pcast(x, tuple(axes - varying([jax.typeof(x)])), to="varying") if axes else x


def retyped(x: Any, aval: Any) -> Any:
    """With the axes along which `aval` varies. Each device keeps its own cotangent."""
    axes = varying([aval])
    return _mark_p.bind(x, axes=axes) if axes and axes - varying([jax.typeof(x)]) else x


def marked(tree: Any, axes: Axes) -> Any:
    """As varying along just `axes`. Each device keeps its own cotangent."""
    is_so = lambda x: varying([jax.typeof(x)]) == axes
    return jax.tree.map(lambda x: x if is_so(x) else _mark_p.bind(x, axes=axes), tree)


def stripped(x: Any, axes: Axes) -> Any:
    """The plain value of x, in a program whose values vary along `axes`."""
    if not axes:
        return replicated(x)
    # The transpose of this cast sums, over the devices, the cotangent of a shared value.
    return _mark_p.bind(varied(replicated(x), axes), axes=frozenset())


def restored(x: Any, aval: Any, axes: Axes) -> Any:
    """The inverse of `stripped`."""
    x = _mark_p.bind(x, axes=axes) if axes else x
    if shared := axes - varying([aval]):
        x = _agree_p.bind(x, axes=shared)
    return split(x, aval, aval.sharding.spec) if is_split(aval) else x


def on_each_device(fun: Callable[..., Sequence[Any]], args: Sequence[Any], batch_ndim: int) -> Any:
    """Calls a function that knows nothing of devices. Its first operand and all its results begin
    with the same `batch_ndim` axes."""
    types = list(map(jax.typeof, args))
    axes, first = varying(types), types[0]
    results = fun(*[stripped(arg, axes) for arg in args])
    marked = [_mark_p.bind(result, axes=axes) if axes else result for result in results]
    return [split(result, first, first.sharding.spec[:batch_ndim]) for result in marked]


def _count(axes: Axes) -> int:
    return math.prod(map(lax.axis_size, axes))


def derivative(
    block: Any, output: Any, leaf: Any, start: int | None, axes: Axes, exchanges: bool
) -> Any:
    """JAX's derivative of `output` in `leaf`, from each device's own.

    The axes of the leaf lie in the block from `start`, or nowhere in a sparse one. `exchanges`
    says whether the function has a collective.
    """
    block = _mark_p.bind(block, axes=axes) if axes else block
    if shared := axes - varying([leaf]):
        block = lax.psum(block, tuple(shared))
    # The devices hold copies of one output, and each has differentiated its copy.
    if copies := (axes if exchanges else shared) - varying([output]):
        block = block / jnp.asarray(_count(copies), block.dtype)
    return block if start is None else split(block, leaf, [*[None] * start, *leaf.sharding.spec])


def on_plain_values(
    fun: Callable[..., Sequence[Any]], code: Any, types: Sequence[Any]
) -> Callable[..., Sequence[Any]]:
    """`fun` runs `code`, a jaxpr or an equation, which has the placed `types` inside it."""
    if not types:
        return fun
    axes = varying(types)
    shared = invariants.shared(getattr(code, "eqns", [code])) if axes else set()
    is_typed = lambda var: varying([var.aval]) or isinstance(var, core.Var) and var in shared
    along = lambda var: axes if is_typed(var) else frozenset()

    def plain(*args: Any) -> list[Any]:
        results = fun(*[restored(x, var.aval, along(var)) for x, var in zip(args, code.invars)])
        return [stripped(y, along(var)) for y, var in zip(results, code.outvars)]

    return plain


def with_axes_of(eqn: Any, fun: Callable[[], Any]) -> Any:
    """Calls `fun` where the axes that the equation binds are known, so it can trace its code."""
    if eqn.primitive.name != "shard_map":
        return fun()
    found, params = [], eqn.params
    axes = dict(mesh=params["mesh"], axis_names=params["newly_manual_axes"])
    options = dict(in_specs=(), out_specs=None, check_vma=params["check_vma"], **axes)
    with eqn.ctx.manager:
        jax.make_jaxpr(jax.shard_map(lambda: found.append(fun()), **options))()
    return found[0]


def _collectives(eqn: Any, bound: Sequence[Any] = ()) -> Iterator[tuple[Any, set[Any]]]:
    """The equations in it that name axes of an outer `shard_map`, `pmap` or `vmap`, with those."""
    name, params = eqn.primitive.name, eqn.params
    axes = params["axes"] if name in _REDUCTIONS else params.get("axis_name", ())
    if outer := {a for a in jax.tree.leaves(axes) if not isinstance(a, int) and a not in bound}:
        yield eqn, outer
    bound = [*bound, *params["mesh"].axis_names] if name == "shard_map" else bound
    for jaxpr in core.jaxprs_in_params(params):
        for inner in jaxpr.eqns:
            yield from _collectives(inner, bound)


def is_collective(eqn: Any) -> bool:
    return any(_collectives(eqn))


def is_local(eqn: Any) -> bool:
    """Whether each device runs it alone, on whole arrays."""
    return not (is_collective(eqn) or any(map(is_split, types_of(eqn))))


def names_an_outer_axis(jaxpr: Any) -> bool:
    return any(map(is_collective, jaxpr.eqns))


def exchanges_floats(eqn: Any) -> bool:
    results = (var.aval for own, _ in _collectives(eqn) for var in own.outvars)
    return any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in results)


def agreement(jaxpr: Any) -> Callable[[Any], Any]:
    """Takes a plain value to its largest over the devices that this program makes wait for each
    other. They must take the same branches round it, and the rest must not be made to wait."""
    found = (own for eqn in jaxpr.eqns for own in _collectives(eqn))
    axes = tuple({axis for eqn, own in found if eqn.primitive.name != "axis_index" for axis in own})
    return lambda x: lax.pmax(x.astype(float), axes).astype(x.dtype) if axes else x


def varying_along(aval: Any, axes: Axes) -> Any:
    sharding = aval.sharding
    if sharding.mesh.empty:
        sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), sharding.spec)
    return aval.update(
        sharding=sharding, manual_axis_type=aval.manual_axis_type.update(varying=axes)
    )


_mark_p: Any = identity(
    "simjac_mark", varying_along, lambda ct, x, axes: [_mark_p.bind(ct, axes=varying([x.aval]))]
)
# For a value that is the same along `axes`. Each device's copy takes a share of its cotangent.
_agree_p = identity(
    "simjac_agree",
    lambda aval, axes: varying_along(aval, varying([aval]) - axes),
    lambda ct, x, axes: [lax.pcast(ct / _count(axes), tuple(axes), to="varying")],
)
