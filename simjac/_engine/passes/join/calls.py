"""The derivatives of opaque calls, which JAX's own rules give."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import limits, tuning
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Layout, Linearisation, Program, Term
from simjac._engine.jaxpr import differentials, jaxprs

_PRODUCTS = "dot_general", "conv_general_dilated"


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
    if (key := (tuple(about.moving), tuple(about.kept))) not in about.call.directions:
        about.call.directions[key] = _probed(about)
    return about.call.directions[key]


def _probed(about: Linearisation) -> tuple[bool, bool]:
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


def _most_columns(call: Call) -> float:
    """At a time. A scan's columns should fill its steps, and keep its history in the cache."""
    if not (call.equation and (eqn := call.equation.eqn).primitive.name == "scan"):
        return math.inf
    return max(tuning.SCAN_COLUMNS, tuning.FULL_STEP_NS * eqn.params["length"] / call.work)


def _by_chunks(fun: Callable[..., Any], stacks: Sequence[Any], most: float) -> list[Any]:
    total = len(stacks[0])
    if total < 2 * most:
        return list(fun(stacks))
    count = int(total // most)
    size = -(-total // count)
    padded = [jnp.pad(x, ((0, count * size - total), (0, 0))) for x in stacks]
    results = jax.lax.map(fun, [x.reshape(count, size, -1) for x in padded])
    return [y.reshape(count * size, -1)[:total] for y in results]


def on_columns(
    about: Linearisation, known: Sequence[Any], reverse: bool
) -> Callable[[Sequence[Any]], list[Any]]:
    """The Jacobian or its transpose, on a stack of vectors, or None, for each source."""
    fun, primals = at_point(about, known)
    sources, pullback = jax.vjp(fun, *primals) if reverse else (primals, None)

    def apply(stacks: Sequence[Any]) -> list[Any]:
        moving = [i for i, stack in enumerate(stacks) if stack is not None]

        def one(vectors: Sequence[Any]) -> Any:
            if pullback is not None:
                given = dict(zip(moving, vectors))
                return pullback([given.get(i, jnp.zeros_like(y)) for i, y in enumerate(sources)])
            part = differentials.restricted(fun, primals, moving)
            return jax.jvp(part, [primals[i] for i in moving], list(vectors))[1]

        typed = [stacks[i].astype(sources[i].dtype) for i in moving]
        if len(typed[0]) == 1:
            return [result[None] for result in one([stack[0] for stack in typed])]
        try:
            return _by_chunks(jax.vmap(one), typed, _most_columns(about.call))
        except RuntimeError:  # a primitive or a callback with no batching rule
            return list(jax.lax.map(one, typed))

    return apply


def kept_entries(call: Call) -> int:
    """Roughly what one column of a derivative keeps, as a pullback does every step of a loop."""
    equation = call.equation
    is_pulled_loop = equation and equation.is_pulled and equation.eqn.primitive.name == "scan"
    return int(call.work / tuning.WORK_PER_KEPT_ENTRY) if is_pulled_loop else 0


def history_entries(call: Call) -> int:
    """The least that reverse mode keeps of a scan: the carry of every step."""
    if not (call.equation and (eqn := call.equation.eqn).primitive.name == "scan"):
        return 0
    carried = eqn.outvars[: jaxprs.scan_groups(eqn)[1]]
    return eqn.params["length"] * sum(var.aval.size for var in carried)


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

    equation = call.equation and call.equation._replace(is_pulled=True)
    program.restated[stage] = dataclasses.replace(call, fun=fun, equation=equation)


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
    equation = call.equation if reversible else None
    if equation:
        ins, outs = equation.ends
        given = [n for n, buffer in zip(ins, call.inputs) if not buffer.linear]
        ends = given + [outs[i] for i in about.kept], [ins[i] for i in about.moving]
        equation = equation._replace(ends=ends, is_pulled=True)
    is_linear = len(about.moving) == 1 and equation and equation.eqn.primitive.name in _PRODUCTS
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
        equation=equation,
        ignored=about.moving if is_linear and len(known) == len(call.inputs) else (),
        work=call.work * (3 if reversible else sum(buffer.size for buffer in outputs)),
        is_one_operation=call.is_one_operation,
    )
