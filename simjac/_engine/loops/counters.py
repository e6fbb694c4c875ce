"""A scan in parts, with each counter as one more scanned operand."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from simjac._engine.jaxpr import jaxprs, shards, walk


class _Count(NamedTuple):
    """A whole number, plus the carry of this number if there is one."""

    carry: int | None
    shift: int


def plain_body(eqn: Any) -> jaxprs.Closed | None:
    """That of a call which changes nothing if it is inlined, as a checkpoint would."""
    is_plain = not eqn.primitive.name.startswith(("remat", "simjac_"))
    return jaxprs.call_body(eqn) if is_plain else None


def is_copy(eqn: Any) -> bool:
    is_cast = eqn.primitive.name in ("convert_element_type", "copy")
    is_cast = is_cast or eqn.primitive.name in shards.CASTS
    return is_cast and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype


def _is_whole_number(aval: Any) -> bool:
    return aval.shape == () and jnp.issubdtype(aval.dtype, jnp.signedinteger)


def _constant(value: Any, aval: Any) -> _Count | None:
    is_known = _is_whole_number(aval) and not isinstance(value, jax.core.Tracer)
    return _Count(None, int(value)) if is_known else None


def _equation(eqn: Any, args: list[_Count | None]) -> Sequence[_Count | None]:
    name = eqn.primitive.name
    if any(args) and (body := plain_body(eqn)) is not None:
        return walk.propagate(body, args, _equation, _constant)
    if is_copy(eqn):
        return args
    if name in ("add", "sub") and args[0] and args[1]:
        a, b = args[::-1] if name == "add" and args[0].carry is None else args
        if a and b and b.carry is None:
            return [_Count(a.carry, a.shift + (b.shift if name == "add" else -b.shift))]
    return [None] * len(eqn.outvars)


def strides(eqn: Any) -> dict[int, int]:
    """What a step adds to each counter, or 0 for any carry that it passes on, by their places."""
    body, (consts, carried) = jaxprs.closed(eqn.params["jaxpr"]), jaxprs.scan_groups(eqn)
    numbers, results = range(-consts, len(body.jaxpr.invars) - consts), body.jaxpr.outvars
    given = [_Count(k, 0) if 0 <= k < carried else None for k in numbers]
    found = walk.propagate(body, given, _equation, _constant)[:carried]
    own = {k: count.shift for k, count in enumerate(found) if count and count.carry == k}
    return {k: n for k, n in own.items() if not n or _is_whole_number(results[k].aval)}


def advanced(start: Any, steps: Any, stride: int, aval: Any) -> Any:
    return start + (jnp.asarray(steps, int) * stride).astype(aval.dtype) if stride else start


class Parts(NamedTuple):
    """The operands of a scan. Each carry is in `carry`, or is `steady`, or has its `counts`, one
    for each row of `stacks`."""

    consts: Sequence[Any]
    carry: dict[int, Any]
    steady: dict[int, Any]
    counts: dict[int, Any]
    stacks: Sequence[Any]
    length: int

    def rows(self, rows: Any) -> "Parts":
        counts, stacks = jax.tree.map(lambda stack: stack[rows], (self.counts, self.stacks))
        return self._replace(counts=counts, stacks=stacks, length=len(rows))


def parts(
    eqn: Any, args: Sequence[Any], kept: Collection[int] = ()
) -> tuple[Parts, dict[int, Any]]:
    """Also the last value of each that is no longer a carry. Those operands `kept` stay carries."""
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    carry, steady, counts, ends = dict(enumerate(args[consts:][:carried])), {}, {}, {}
    for k, stride in strides(eqn).items():
        if consts + k in kept:
            continue
        if stride:
            path = advanced(carry.pop(k), jnp.arange(length + 1), stride, eqn.outvars[k].aval)
            counts[k], ends[k] = path[:-1][:: -1 if eqn.params["reverse"] else 1], path[-1]
        else:
            steady[k] = ends[k] = carry.pop(k)
    return Parts(args[:consts], carry, steady, counts, args[consts + carried :], length), ends
