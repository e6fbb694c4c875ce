"""Lets a plan, which is traced for one device, run inside `shard_map`.

There JAX's types record the mesh axes along which a value varies, and code that was traced without
that record does not fit them. A plan needs no other device, so it runs with the record removed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from simjac._engine.trace import jaxprs

_REDUCTIONS = frozenset({"psum", "psum_invariant", "pmax", "pmin"})


def _varying(avals: Sequence[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def marked(aval: Any, varying: frozenset[Any] = frozenset()) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))


def varying_like(result: Any, operands: Sequence[Any]) -> Any:
    """The type of a result that differs between devices as its operands do."""
    aval = jax.core.ShapedArray(result.shape, result.dtype)
    meshes = [operand.sharding.mesh for operand in operands if operand.sharding.mesh.manual_axes]
    if not meshes:
        return aval
    sharding = jax.NamedSharding(meshes[0], jax.P(*[None] * aval.ndim))
    return marked(aval.update(sharding=sharding), _varying(operands))


def on_each_device(fun: Callable[..., Sequence[Any]]) -> Callable[..., list[Any]]:
    def local(*args: Any) -> list[Any]:
        varying = _varying(list(map(jax.typeof, args)))
        if not varying:
            return list(fun(*args))

        def unmarked(arg: Any) -> Any:
            # The transpose of this cast sums, over the devices, the cotangent of a shared operand.
            missing = tuple(varying - _varying([jax.typeof(arg)]))
            return _mark_p.bind(lax.pcast(arg, missing, to="varying"), varying=frozenset())

        return [_mark_p.bind(result, varying=varying) for result in fun(*map(unmarked, args))]

    return local


def _collectives(eqn: Any, bound: Sequence[Any] = ()) -> Iterator[Any]:
    """The equations in it that name the axis of an outer `shard_map`, `pmap` or `vmap`."""
    name, params = eqn.primitive.name, eqn.params
    axes = params["axes"] if name in _REDUCTIONS else params.get("axis_name", ())
    if any(not isinstance(axis, int) and axis not in bound for axis in jax.tree.leaves(axes)):
        yield eqn
    bound = [*bound, *params["mesh"].axis_names] if name == "shard_map" else bound
    for jaxpr in core.jaxprs_in_params(params):
        for inner in jaxpr.eqns:
            yield from _collectives(inner, bound)


def names_an_outer_axis(jaxpr: Any) -> bool:
    return any(any(_collectives(eqn)) for eqn in jaxpr.eqns)


def exchanges_floats(eqn: Any) -> bool:
    return any(jaxprs.is_inexact(var.aval) for own in _collectives(eqn) for var in own.outvars)


_mark_p = core.Primitive("simjac_mark")
_mark_p.def_impl(lambda value, varying: value)
_mark_p.def_abstract_eval(marked)
mlir.register_lowering(_mark_p, lambda context, value, varying: [value])
ad.deflinear2(_mark_p, lambda ct, x, varying: [_mark_p.bind(ct, varying=_varying([x.aval]))])
batching.defvectorized(_mark_p)
