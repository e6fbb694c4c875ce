"""Runs JAX's code for a JVP or a pullback, with a mask beside each tangent or cotangent.

A masked entry is always zero. So an operation that has no rule here is run as it is, and its
results are taken as not masked: that can leave a NaN, and never hides a term.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from simjac._engine.jaxpr import batch_axes, jaxprs, parameters, shards, walk
from simjac._engine.masks import products

_ELEMENTWISE_SUMS = frozenset(
    "add add_any complex conj convert_element_type copy device_put imag name neg real "
    "reduce_precision sharding_constraint stop_gradient sub".split()
)
# Each entry of a result is a sum of some entries of the operands.
_MOVES = frozenset(
    "broadcast_in_dim cumsum dynamic_slice gather reduce_sum reshape rev slice split squeeze tile "
    "transpose unstack".split()
)
_SUMS = _MOVES | shards.CASTS | frozenset(
    "concatenate dynamic_update_slice pad psum psum_invariant reduce_window_sum scatter "
    "scatter-add stack".split()
)  # fmt: skip
_POOLS = frozenset({"select_and_gather_add", "select_and_scatter_add"})
_DENSE = frozenset({"custom_linear_solve", "fft", "triangular_solve", "tridiagonal_solve"})


class _Kind(enum.IntEnum):
    ZERO = 0  # a constant zero, which is masked once it joins a tangent
    PLAIN = 1  # any other value that reads no tangent
    WHOLE = 2  # a tangent with no masked entry
    PARTIAL = 3


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["x", "live"], meta_fields=["kind"]
)
@dataclasses.dataclass(frozen=True)
class _Value:
    x: Any
    kind: _Kind = _Kind.PLAIN
    live: Any = None  # of a partial one, the entries that are not masked

    @property
    def is_linear(self) -> bool:
        return self.kind >= _Kind.WHOLE

    @property
    def mask(self) -> Any:
        """`live`, for any kind."""
        is_known = self.live is None
        return lax.full_like(self.x, self.kind != _Kind.ZERO, bool) if is_known else self.live

    def widened(self, kind: _Kind) -> "_Value":
        return _Value(self.x, kind, self.mask if kind == _Kind.PARTIAL else None)


def _spread(live: Any, like: Any) -> Any:
    is_ready = jax.typeof(live).shape == like.shape and not shards.is_placed(jax.typeof(like))
    return live if is_ready else lax.full_like(like, False, bool) | live


def _partial(x: Any, live: Any) -> _Value:
    return _Value(x, _Kind.PARTIAL, _spread(live, x))


def _cleared(x: Any, live: Any) -> _Value:
    live = _spread(live, x)
    return _Value(lax.select(live, x, lax.full_like(x, 0)), _Kind.PARTIAL, live)


def _either(kinds: Sequence[_Kind]) -> _Kind:
    """The kind of a value that is one or another of these."""
    is_mixed = min(kinds) == _Kind.ZERO and max(kinds) == _Kind.WHOLE
    return _Kind.PARTIAL if is_mixed else max(kinds)


def _constant(value: Any, aval: Any) -> _Value:
    is_known = jaxprs.is_inexact(aval) and not aval.ndim and not isinstance(value, jax.core.Tracer)
    return _Value(value, _Kind.ZERO if is_known and not np.any(value) else _Kind.PLAIN)


def _run(code: Any, args: Sequence[_Value]) -> list[_Value]:
    return walk.propagate(code, args, _equation, _constant)


def _bound(eqn: Any, args: Sequence[_Value]) -> list[Any]:
    return jaxprs.bind(eqn, *[arg.x for arg in args])


def _as_typed(arg: _Value, var: Any) -> _Value:
    """Under `shard_map`, a loop's residual may vary less than the body that reads it says."""
    if (x := shards.retyped(arg.x, var.aval)) is arg.x:
        return arg
    return _Value(x, arg.kind, None if arg.live is None else _spread(arg.live, x))


def _unmasked(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    kind = _Kind.WHOLE if any(arg.is_linear for arg in args) else _Kind.PLAIN
    kinds = [kind if jaxprs.is_inexact(var.aval) else _Kind.PLAIN for var in eqn.outvars]
    return list(map(_Value, _bound(eqn, args), kinds))


def _elementwise_sum(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    if any(arg.kind in (_Kind.PLAIN, _Kind.WHOLE) for arg in args) or len(eqn.outvars) > 1:
        return _unmasked(eqn, args)
    masks = [arg.live for arg in args if arg.is_linear]
    return [_partial(_bound(eqn, args)[0], functools.reduce(lax.bitwise_or, masks))]


def _sum(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    """The same sum of the masks, as ones and zeros, counts the terms that are left."""
    name = eqn.primitive.name
    count = 1 if name in _POOLS else sum(jaxprs.is_inexact(var.aval) for var in eqn.invars)
    terms = [i for i, var in enumerate(eqn.invars) if jaxprs.is_inexact(var.aval)][:count]
    is_whole = [args[i].kind in (_Kind.PLAIN, _Kind.WHOLE) for i in terms]
    is_applied = name == "scatter" and not parameters.are_understood(eqn)
    if is_applied or name not in _POOLS and all(is_whole[: 1 if name == "scatter-add" else None]):
        return _unmasked(eqn, args)
    ones = [
        _Value(arg.mask.astype(eqn.invars[i].aval.dtype)) if i in terms else arg
        for i, arg in enumerate(args)
    ]
    return [_partial(y, n != 0) for y, n in zip(_bound(eqn, args), _bound(eqn, ones))]


def _select(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    which, *cases = args
    if _either([case.kind for case in cases]) == _Kind.WHOLE:
        return _unmasked(eqn, args)
    return [_partial(_bound(eqn, args)[0], lax.select_n(which.x, *[case.mask for case in cases]))]


def _scaled(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    factors = args if eqn.primitive.name == "mul" else args[:1]
    masks = [arg.live for arg in factors if arg.kind == _Kind.PARTIAL]
    if len(masks) != 1 or all(arg.is_linear for arg in args):
        return _unmasked(eqn, args)
    return [_cleared(_bound(eqn, args)[0], masks[0])]


def _product(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    side = int(args[1].is_linear)
    if args[side].kind == _Kind.WHOLE or args[1 - side].is_linear:
        return _unmasked(eqn, args)
    return [_partial(*products.masked(eqn, side, args[side].x, args[side].live, args[1 - side].x))]


def _dense(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    """Linear in its last operand. Masks pass by whole elements of the batch."""
    *others, last = args
    if last.kind != _Kind.PARTIAL or len(eqn.outvars) > 1 or any(arg.is_linear for arg in others):
        return _unmasked(eqn, args)
    apart = [own[-1] for own, _ in batch_axes.independent_axes(eqn, [len(others)], False)]
    mixed = [axis for axis in range(last.live.ndim) if axis not in apart]
    return [_cleared(_bound(eqn, args)[0], last.live.any(mixed, keepdims=True))]


def _barrier(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    return [dataclasses.replace(arg, x=y) for arg, y in zip(args, _bound(eqn, args))]


def _as(kinds: Sequence[_Kind], values: Sequence[_Value]) -> list[_Value]:
    return list(map(_Value.widened, values, kinds))


def _looped(
    body: Callable[..., Sequence[_Value]], start: Sequence[_Value], *slices: Any
) -> tuple[Callable[..., Any], list[_Value]]:
    """A step that returns the kinds that it carries, and then its other results; and its start."""
    traced = functools.cache(lambda *kinds: walk.hoisted(body, _as(kinds, start), *slices))
    after = lambda kinds: [value.kind for value in traced(*kinds)[1][: len(start)]]
    kinds = walk.settled(after, [value.kind for value in start], _either)

    def step(*args: Any) -> Any:
        results = traced(*kinds)[0](*args)
        return _as(kinds, results), results[len(start) :]

    return step, _as(kinds, start)


def _scan(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    (consts, carried), params = jaxprs.scan_groups(eqn), eqn.params
    stacks = list(args[consts + carried :])
    body = lambda carry, own: _run(params["jaxpr"], [*args[:consts], *carry, *own])
    step, start = _looped(body, args[consts:][:carried], jax.tree.map(lambda x: x[0], stacks))
    options = params["length"], params["reverse"], params["unroll"]
    last, stacked = lax.scan(step, start, stacks, *options)
    return [*last, *stacked]


def _while(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    params = eqn.params
    tested, consts, start = jaxprs.while_parts(eqn, args)
    body = lambda carry: _run(params["body_jaxpr"], [*consts, *carry])
    test = lambda carry: _run(params["cond_jaxpr"], [*tested, *carry])[0].x
    if jaxprs.closed(params["cond_jaxpr"]).jaxpr.outvars[0].aval.ndim:
        return _run(_with_one_test(eqn), args)
    step, start = _looped(body, start)
    return lax.while_loop(test, lambda carry: step(carry)[0], start)


def _with_one_test(eqn: Any) -> Any:
    """A `while` under `vmap` has a test for each member, and leaves alone those that are done."""
    params = eqn.params
    test, body = (jaxprs.closed(params[key]).typed for key in ("cond_jaxpr", "body_jaxpr"))
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def loop(*args: Any) -> list[Any]:
        goes_on = lambda carry: test(*args[:tested], *carry)[0]

        def step(carry: list[Any]) -> list[Any]:
            which = goes_on(carry)
            like = lambda x: lax.broadcast_in_dim(which, x.shape, range(which.ndim))
            after = body(*args[tested:fixed], *carry)
            return [lax.select(like(x), y, x) for x, y in zip(carry, after)]

        return lax.while_loop(lambda carry: goes_on(carry).any(), step, list(args[fixed:]))

    return jax.make_jaxpr(loop)(*[var.aval for var in eqn.invars])


def _cond(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    branches = [functools.partial(_run, own, args[1:]) for own in eqn.params["branches"]]
    results = zip(*map(jax.eval_shape, branches))
    kinds = [_either([value.kind for value in own]) for own in results]
    return lax.switch(args[0].x, [lambda run=run: _as(kinds, run()) for run in branches])


def _checkpoint(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    run = functools.partial(_run, eqn.params["jaxpr"])
    return jax.checkpoint(run, prevent_cse=False, policy=eqn.params["policy"])(list(args))


def _shard_map(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    params = eqn.params
    options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    run = lambda *own: tuple(_run(params["jaxpr"], own))
    return list(jax.shard_map(run, axis_names=params["newly_manual_axes"], **options)(*args))


_RULES: dict[str, Callable[[Any, Sequence[_Value]], list[_Value]]] = {
    **dict.fromkeys(_ELEMENTWISE_SUMS, _elementwise_sum),
    **dict.fromkeys(_SUMS | _POOLS, _sum),
    **dict.fromkeys(("conv_general_dilated", "dot_general"), _product),
    **dict.fromkeys(_DENSE, _dense),
    "select_n": _select,
    "mul": _scaled,
    "div": _scaled,
    "optimization_barrier": _barrier,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "shard_map": _shard_map,
}


def _equation(eqn: Any, args: Sequence[_Value]) -> list[_Value]:
    name, is_linear = eqn.primitive.name, any(arg.is_linear for arg in args)
    with jaxprs.as_written(eqn):
        args = list(map(_as_typed, args, eqn.invars))
        if not is_linear and name in (*_MOVES, *shards.CASTS, "convert_element_type", "copy"):
            is_zero = args[0].kind == _Kind.ZERO and name != "gather"
            is_zero = is_zero and jaxprs.is_inexact(eqn.outvars[0].aval)
            return [_Value(y, _Kind.ZERO if is_zero else _Kind.PLAIN) for y in _bound(eqn, args)]
        is_float = any(jaxprs.is_inexact(var.aval) for var in eqn.outvars)
        is_known = not parameters.has_new_names(eqn) and not eqn.params.get("branches_platforms")
        if is_linear and is_float and is_known and eqn.params.get("length", 1):
            if name in _RULES:
                return _RULES[name](eqn, args)
            if (body := jaxprs.call_body(eqn)) is not None:
                return _run(body, args)
        return _unmasked(eqn, args)


def applied(
    linear: Callable[[list[Any]], Sequence[Any]], vectors: Sequence[Any], masks: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`linear(vectors)`, and its masks. Each mask is False where masked, or None if nowhere."""
    args = [_Value(x, _Kind.WHOLE) if m is None else _partial(x, m) for x, m in zip(vectors, masks)]
    results = _run(jax.make_jaxpr(linear)(list(vectors)), args)
    is_whole = lambda own: own.kind in (_Kind.PLAIN, _Kind.WHOLE)
    return [own.x for own in results], [None if is_whole(own) else own.mask for own in results]
