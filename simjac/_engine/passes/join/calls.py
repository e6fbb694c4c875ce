"""The derivatives of opaque calls, which JAX's own rules give."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import limits
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Layout, Linearisation, Program, Term
from simjac._engine.jaxpr import differentials


def _spec(buffer: Buffer) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((buffer.size,), buffer.dtype)


def coefficients(call: Call) -> list[Buffer]:
    """The inputs that have values; differentials are zero."""
    return [buffer for buffer in call.inputs if not buffer.linear]


def at_point(about: Linearisation, known: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The function and its arguments, given the values of the call's `coefficients`."""
    pending = iter(known)
    args = [jnp.zeros(b.size, b.dtype) if b.linear else next(pending) for b in about.call.inputs]
    fun = differentials.restricted(about.call.fun, args, about.moving, about.kept)
    return fun, [args[i] for i in about.moving]


def directions(about: Linearisation) -> tuple[bool, bool]:
    """Whether JAX can differentiate the call forwards, and backwards."""
    specs = [_spec(buffer) for buffer in coefficients(about.call)]
    complaints = [
        differentials.complaint(lambda *known: at_point(about, known), specs, reverse)
        for reverse in (False, True)
    ]
    if all(complaints):
        raise TypeError(
            f"Cannot differentiate {about.call.origin}: {complaints[1]}\nGive it a rule with "
            "sj.defelemental, sj.elemental or jax.custom_jvp, or put jax.lax.stop_gradient round "
            "its operands if it needs no derivative."
        ) from complaints[1]
    return not complaints[0], not complaints[1]


def layouts(about: Linearisation) -> tuple[list[Layout], list[Layout]]:
    """Those of the moving inputs, and of the kept outputs, all with one batch shape."""
    assert about.call.layouts is not None
    found, start = about.call.layouts(), len(about.call.inputs)
    ends = [found[i] for i in about.moving] + [found[start + i] for i in about.kept]
    if len({layout.batch_shape for layout in ends}) > 1:
        ends = [Layout(layout.shape, ()) for layout in ends]
    return ends[: len(about.moving)], ends[len(about.moving) :]


def restate(program: Program, stage: Call, about: Linearisation) -> None:
    """Notes that `stage` has been differentiated, so its value comes from each rule's own code.

    JAX differentiates that code next, and does not apply the rule again unless the code calls it.
    """
    if not stage.has_rules:
        return
    # Finding out traces the call twice, and most plans are never differentiated again.
    call, is_reversible = about.call, functools.cache(lambda: directions(about)[1])

    def fun(*args: Any) -> Sequence[Any]:
        whole = differentials.restricted(call.fun, args, about.moving)
        moving = [args[i] for i in about.moving]
        return (jax.vjp(whole, *moving) if is_reversible() else jax.jvp(whole, moving, moving))[0]

    program.restated[stage] = dataclasses.replace(call, fun=fun)


def unmasked(program: Program, buffer: Buffer, owners: np.ndarray) -> Term:
    """Marks the owner of each entry of `buffer` that is not masked."""
    nodes = program.nodes
    alive = nodes.apply("not", nodes.apply("is_masked", program.whole(buffer)))
    return Term(*nodes.positions(owners), alive, buffer.size)


def pullback(program: Program, about: Linearisation, adjoints: Sequence[Buffer]) -> Call:
    """The call that takes the adjoints of the kept outputs to those of the moving inputs."""
    call, known = about.call, coefficients(about.call)
    reversible = directions(about)[1]
    if not reversible:
        columns = sum(call.inputs[i].size for i in about.moving)
        entries = columns * sum(buffer.size for buffer in call.outputs)
        what = f"The forward-mode Jacobian of {call.origin}, which has no reverse mode,"
        limits.check(what, entries, 8, program.memory_limit, "Use scan, or give it a custom_vjp")

    def pull(*args: Any) -> Sequence[Any]:
        fun, primals = at_point(about, args[: len(known)])
        kept = [call.outputs[i] for i in about.kept]
        cotangents = [own.astype(b.dtype) for own, b in zip(args[len(known) :], kept)]
        if not reversible:
            return differentials.pullback_by_columns(fun, primals, cotangents)
        return jax.vjp(fun, *primals)[1](cotangents)

    def pulled_layouts() -> list[Layout]:
        assert call.layouts is not None
        moving, kept = layouts(about)
        own = [layout for layout, b in zip(call.layouts(), call.inputs) if not b.linear]
        return own + kept + moving

    inputs = [*known, *adjoints]
    active = any(buffer.active for buffer in inputs)
    outputs = [
        Buffer(call.inputs[i].size, call.inputs[i].dtype, None, active) for i in about.moving
    ]
    shares = reversible and not call.fusable and len(known) == len(call.inputs)
    return Call(
        pull,
        inputs,
        outputs,
        call.flops * len(outputs),
        pulled_layouts,
        call.origin,
        call.needs_cotangents,
        call.fusable,
        forward=about if shares else None,
    )
