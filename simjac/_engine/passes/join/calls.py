"""The derivatives of opaque calls, which JAX's own rules give."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import limits, masks
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Layout, Linearisation, Program, Term
from simjac._engine.jaxpr import differentials
from simjac._engine.passes.eliminate.labels import encoded, is_masked, unsigned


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
        about.call.directions[key] = _probed(about.hasty)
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


def through(
    linear: Callable[[list[Any]], Sequence[Any]],
    vectors: Sequence[Any],
    dtypes: Sequence[Any],
    live: Sequence[Any] | None,
) -> list[Any]:
    """A linear function of vectors of `dtypes`. Given what is `live`, the results keep masks."""
    typed = [x.astype(dtype) for x, dtype in zip(vectors, dtypes)]
    if live is None:
        return list(linear(typed))
    return list(map(encoded, *masks.applied(linear, typed, live)))


def live_entries(vectors: Sequence[Any], masked: Sequence[bool] | None) -> list[Any] | None:
    if masked is None:
        return None
    return [~is_masked(x) if own else None for x, own in zip(vectors, masked)]


def with_masks(
    make: Callable[..., Call], about: Linearisation, masked: Sequence[bool] | None, count: int
) -> Call:
    """The call `make(about, masked)`, for vectors that may keep masks, with its hasty form.

    Its first `count` results are such vectors.
    """
    call = make(about, masked)
    if masked is not None:
        plain = call.hasty = make(about.hasty if about.call.hasty else about, None)
        cleared = lambda results: [*map(unsigned, results[:count]), *results[count:]]
        signless: Any = lambda fun: fun and (lambda *args: cleared(fun(*args)))
        plain.fun, plain.backward = signless(plain.fun), signless(plain.backward)
        plain.outputs, plain.has_fine_masks = call.outputs, False
    return call


def _by_columns(
    fun: Callable[..., Any], primals: Sequence[Any], cotangents: Sequence[Any], live: Any
) -> list[Any]:
    """The pullback of flat arrays through code with only a forward mode, such as `while_loop`."""

    def weighted(*args: Any) -> list[jax.Array]:
        own = zip(fun(*args), live or [None] * len(cotangents))
        results = [y if mask is None else jnp.where(mask, y, 0) for y, mask in own]
        return [sum(map(jnp.vdot, cotangents, results), jnp.zeros((), "f4"))]

    def column(seed: Any) -> Any:
        linear = lambda vectors: jax.jvp(weighted, primals, vectors)[1]
        seeds = jnp.split(seed, ends[:-1])
        reached = live and [own != 0 for own in seeds]
        return through(linear, seeds, [x.dtype for x in primals], reached)[0]

    ends = np.cumsum([x.size for x in primals])
    columns = jnp.split(jax.vmap(column)(jnp.eye(ends[-1], dtype="f4")), ends[:-1])
    return [own.astype(x.dtype) for own, x in zip(columns, primals)]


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
    if stage.has_rules:
        program.restated[stage] = _restated(about)


def _restated(about: Linearisation) -> Call:
    # Finding out traces the call twice, and most plans are never differentiated again.
    call, is_reversible = about.call, functools.cache(lambda: directions(about)[1])

    def fun(*args: Any) -> Sequence[Any]:
        whole = differentials.restricted(call.fun, args, about.moving)
        moving = [args[i] for i in about.moving]
        return (jax.vjp(whole, *moving) if is_reversible() else jax.jvp(whole, moving, moving))[0]

    equation = call.equation and call.equation._replace(is_pulled=True)
    hasty = call.hasty and _restated(about.hasty)
    return dataclasses.replace(call, fun=fun, equation=equation, hasty=hasty)


def unmasked(program: Program, buffer: Buffer, owners: np.ndarray) -> Term:
    """Marks the owner of each entry of `buffer` that is not masked."""
    nodes = program.nodes
    alive = nodes.apply("not", nodes.apply("is_masked", program.whole(buffer)))
    return Term(*nodes.positions(owners), alive, buffer.size)


def pullback(
    program: Program,
    about: Linearisation,
    adjoints: Sequence[Buffer],
    masked: Sequence[bool] | None = None,
) -> Call:
    """The call that takes the adjoints of the kept outputs to those of the moving inputs.

    Given which adjoints keep masks, its results keep them too.
    """
    call, known = about.call, coefficients(about.call)
    reversible = directions(about)[1]
    if not reversible:
        if call.is_collective:  # every member would move at once, in each column
            raise ValueError(
                f"Cannot take a gradient through {call.origin}, which has no reverse mode and "
                "holds a collective. Write it as a scan, or give it a custom_vjp."
            )
        columns = sum(call.inputs[i].size for i in about.moving)
        entries = columns * sum(buffer.size for buffer in call.outputs)
        what = f"The forward-mode Jacobian of {call.origin}, which has no reverse mode,"
        limits.check(what, entries, 8, program.memory_limit, "Use scan, or give it a custom_vjp")

    def backward(linear: Any, cotangents: Sequence[Any]) -> Sequence[Any]:
        dtypes = [call.outputs[i].dtype for i in about.kept]
        return through(linear, cotangents, dtypes, live_entries(cotangents, masked))

    def pull(*args: Any) -> Sequence[Any]:
        (fun, primals), cotangents = at_point(about, args[: len(known)]), args[len(known) :]
        if not reversible:
            return _by_columns(fun, primals, cotangents, live_entries(cotangents, masked))
        return backward(jax.vjp(fun, *primals)[1], cotangents)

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
    passes = 1 if call.is_linear else 3 if reversible else sum(buffer.size for buffer in outputs)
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
        ignored=about.moving if call.is_linear and len(known) == len(call.inputs) else (),
        work=call.work * passes,
        is_one_operation=call.is_one_operation,
        has_fine_masks=call.has_fine_masks,
        backward=backward,
    )
