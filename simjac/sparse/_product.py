"""The product of an `Operator` and a vector, as primitives that no transformation sees through.

`product_p` is a product with a pullback. Its JVP binds `differential_p`, which is linear in the
tangents: its transpose is the pullback, and its value is the pullback's transpose. So every mode
of JAX and of the engine uses the pullback, and none differentiates the matvec.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from simjac._common.primitives import define, identity
from simjac._engine.extend import defoperator, devices

Arrays = Sequence[jax.Array]
Axes = Sequence[int | None]


@dataclass(frozen=True, eq=False, repr=False)
class _Map:
    """What one equation computes.

    Attributes:
        value: `(operands) -> y`.
        pullback: `(operands, y_bar) -> a cotangent for each of the operands numbered in covered`.
    """

    name: str
    out: jax.ShapeDtypeStruct
    value: Callable[..., jax.Array]
    pullback: Callable[..., Arrays]
    covered: tuple[int, ...]

    def __repr__(self) -> str:
        return self.name


def _jvp_of(fun: Callable[..., jax.Array], primals: Arrays, tangents: dict[int, Any]) -> Any:
    merged = lambda moving: fun([moving.get(i, primal) for i, primal in enumerate(primals)])
    return jax.jvp(merged, ({i: primals[i] for i in tangents},), (tangents,))


def _nonzero(tangents: Sequence[Any]) -> dict[int, Any]:
    live = lambda t: type(t) is not ad.Zero and t.dtype != jax.dtypes.float0
    return {i: t for i, t in enumerate(tangents) if live(t)}


def _forward_from(pullback: Callable[..., Arrays], out: Any, operands: Arrays) -> jax.Array:
    """The transpose of `pullback`, applied to the tangents that end `operands`."""
    count = len(jax.eval_shape(pullback, operands, out))
    tangents, linear = list(operands[-count:]), partial(pullback, operands)
    transposed = lambda tangents: jax.linear_transpose(linear, out)(tangents)[0]
    try:
        jax.eval_shape(transposed, tangents)
    except Exception:  # A callback or a loop, say: it can still give the Jacobian row by row.
        size = int(np.prod(out.shape))

        def entry(i: jax.Array) -> Any:
            unit = jax.nn.one_hot(i, size, dtype=out.dtype).reshape(out.shape)
            paired = lambda y: sum(jnp.sum(c * t).real for c, t in zip(linear(y), tangents))
            return paired(unit) - 1j * paired(1j * unit) if out.dtype.kind == "c" else paired(unit)

        return jax.lax.map(entry, jnp.arange(size)).reshape(out.shape).astype(out.dtype)
    return transposed(tangents)


def _product_jvp(primals: Arrays, tangents: Sequence[Any], *, spec: _Map) -> tuple[Any, Any]:
    moving = _nonzero(tangents)
    places = [place for place, i in enumerate(spec.covered) if i in moving]
    if not places:
        return _jvp_of(spec.value, primals, moving)
    count, whole = len(primals), spec.pullback

    def pullback(operands: Arrays, y_bar: jax.Array) -> Arrays:
        cotangents = whole(operands[:count], y_bar)
        return [cotangents[place] for place in places]

    value = partial(_forward_from, pullback, spec.out)
    linear = _Map(spec.name, spec.out, value, pullback, tuple(range(count, count + len(places))))
    covered = [moving.pop(spec.covered[place]) for place in places]
    tangent = differential_p.bind(*primals, *covered, spec=linear)
    if moving:  # The pullback says nothing of values that the matvec closes over.
        tangent += _jvp_of(spec.value, primals, moving)[1]
    return product_p.bind(*primals, spec=spec), tangent


def _differential_jvp(primals: Arrays, tangents: Sequence[Any], *, spec: _Map) -> tuple[Any, Any]:
    moving = _nonzero(tangents)
    fixed = primals[: spec.covered[0]]
    terms = []
    if any(i in moving for i in spec.covered):
        linear = [
            moving.pop(i) if i in moving else jnp.zeros_like(primals[i]) for i in spec.covered
        ]
        terms.append(differential_p.bind(*fixed, *linear, spec=spec))
    if moving or not terms:
        terms.append(_jvp_of(spec.value, primals, moving)[1])
    return differential_p.bind(*primals, spec=spec), sum(terms[1:], terms[0])


def _transpose(y_bar: Any, *operands: Any, spec: _Map) -> list[Any]:
    """Both primitives are linear in the covered operands that JAX asks about."""
    unknown = {i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)}
    if type(y_bar) is ad.Zero:
        return [None] * len(operands)
    known = [
        jnp.zeros(operand.aval.shape, operand.aval.dtype) if i in unknown else operand
        for i, operand in enumerate(operands)
    ]
    if unknown <= set(spec.covered):
        found = dict(zip(spec.covered, spec.pullback(known, y_bar)))
    else:
        merged = lambda moving: spec.value([moving.get(i, x) for i, x in enumerate(known)])
        (found,) = jax.vjp(merged, {i: known[i] for i in unknown})[1](y_bar)
    return [found[i] if i in unknown else None for i in range(len(operands))]


def _batch(primitive: Any, operands: Arrays, axes: Axes, *, spec: _Map) -> tuple[Any, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)

    def value(operands: Arrays) -> jax.Array:
        return jax.vmap(spec.value, (list(axes),))(list(operands))

    def pullback(operands: Arrays, y_bar: jax.Array) -> Arrays:
        cotangents = jax.vmap(spec.pullback, (list(axes), 0))(list(operands), y_bar)
        return [
            cotangent.sum(0) if axis is None else jnp.moveaxis(cotangent, 0, axis)
            for cotangent, axis in zip(cotangents, (axes[i] for i in spec.covered))
        ]

    out = jax.ShapeDtypeStruct((size, *spec.out.shape), spec.out.dtype)
    batched = replace(spec, out=out, value=value, pullback=pullback)
    return primitive.bind(*operands, spec=batched), 0


def _evaluate(*operands: jax.Array, spec: _Map) -> jax.Array:
    return jnp.asarray(spec.value(list(operands)), spec.out.dtype)


def _define(name: str, jvp: Callable[..., Any]) -> Any:
    primitive: Any = define(
        name,
        _evaluate,
        lambda *_, spec: jax.core.ShapedArray(spec.out.shape, spec.out.dtype),
        jvp=jvp,
        transpose=_transpose,
        batch=lambda operands, axes, spec: _batch(primitive, operands, axes, spec=spec),
        multiple_results=False,
    )
    defoperator(primitive, lambda spec: spec.name, needs_cotangents=True)
    return primitive


product_p = _define("operator_product", _product_jvp)
differential_p = _define("operator_differential", _differential_jvp)

# The identity. It names an operator without a pullback in `Plan.rules`, and hides nothing of its
# matvec from the engine, which keeps the sparsity.
label_p = identity("operator_label", lambda y, name: y, lambda y_bar, y, name: [y_bar])
defoperator(
    label_p,
    lambda name: name,
    batch_ndim=lambda y, name: y.ndim,
    expand=lambda y, name: lambda y: y,
)


def without_closure(fun: Callable[..., Any], *args: Any) -> tuple[Any, list[Any], Any]:
    """`fun` as a function of the values it closes over and of `args`; those values; its result."""
    closed = devices.trace("An Operator", fun, *args)
    out = closed.shapes
    jaxpr, layout = closed.jaxpr, jax.tree.structure(out)

    def opened(closure: Arrays, *args: Any) -> Any:
        return jax.tree.unflatten(
            layout, jax.core.eval_jaxpr(jaxpr, closure, *jax.tree.leaves(args))
        )

    return opened, list(closed.consts), out


def _cotangent_leaves(label: str, primals: tuple[Any, jax.Array], returned: Any) -> list[Any]:
    """What a pullback returned, as one cotangent, or None for zero, for each leaf of `primals`."""
    spread = lambda bar, part: [bar] * (len(jax.tree.leaves(part)) if bar is None else 1)
    try:
        layout: Any
        bars, layout = jax.tree.flatten(tuple(returned), is_leaf=lambda node: node is None)
        leaves = [
            bar for group in map(spread, bars, layout.flatten_up_to(primals)) for bar in group
        ]
    except (TypeError, ValueError):
        leaves = []
    if not isinstance(returned, tuple | list) or len(leaves) != len(jax.tree.leaves(primals)):
        raise TypeError(
            f"The pullback of {label} must return (params_bar, x_bar), structured as "
            f"{jax.tree.structure(primals)}, but returned {jax.tree.structure(returned)}. "
            "sj.sparse.restrict makes the cotangent of a sparse matrix."
        )
    return leaves


def _like(label: str, cotangent: Any, primal: jax.Array) -> jax.Array:
    if cotangent is None:
        return jnp.zeros_like(primal)
    if jnp.shape(cotangent) != primal.shape:
        raise ValueError(
            f"The pullback of {label} returned a cotangent of shape {jnp.shape(cotangent)} for a "
            f"value of shape {primal.shape}. It must return (params_bar, x_bar), in that order."
        )
    return jnp.asarray(cotangent if jnp.iscomplexobj(primal) else jnp.real(cotangent), primal.dtype)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


# A pullback is traced at once, to capture the traced values that it closes over. One that applies
# its own operator would never end, so at this depth tracing waits until the pullback is needed.
_NESTED_PULLBACKS = 3
_tracing = threading.local()


def product(
    label: str,
    matvec: Callable[..., Any],
    pullback: Callable[..., Any] | None,
    params: Any,
    x: jax.Array,
    rows: int,
) -> jax.Array:
    """`matvec(params, x)`, differentiated by `pullback` if there is one."""

    def applied(params: Any, x: jax.Array) -> jax.Array:
        y = jnp.asarray(matvec(params, x))
        if y.shape != (rows,):
            raise ValueError(
                f"The matvec of {label} returned the shape {y.shape}, but the operator has {rows} "
                "rows. Correct the matvec or the operator's shape."
            )
        return y

    if pullback is None:
        return label_p.bind(applied(params, x), name=f"{label}.matvec")
    return _with_pullback(label, applied, pullback, params, x)


@devices.per_device
def _with_pullback(
    label: str, applied: Callable[..., Any], pullback: Callable[..., Any], params: Any, x: jax.Array
) -> jax.Array:
    leaves, layout = jax.tree.flatten((params, x))
    places = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
    arrays = [jnp.asarray(leaves[i]) for i in places]
    count = len(arrays)

    def arguments(arrays: Arrays) -> Any:
        given = dict(zip(places, arrays))
        return jax.tree.unflatten(layout, [given.get(i, leaf) for i, leaf in enumerate(leaves)])

    forward, closure, out = without_closure(lambda a: applied(*arguments(a)), arrays)
    out, split = jax.ShapeDtypeStruct(out.shape, out.dtype), count + len(closure)
    value = lambda operands: forward(operands[count:split], operands[:count])

    # The pullback answers for a param, even if the matvec reaches it through its closure.
    closure = [jax.lax.stop_gradient(c) if any(c is x for x in leaves) else c for c in closure]
    covered = tuple(i for i, a in enumerate(arrays) if jnp.issubdtype(a.dtype, jnp.inexact))

    def cotangents(arrays: Arrays, y_bar: jax.Array) -> Arrays:
        primals = arguments(arrays)
        bars = _cotangent_leaves(label, primals, pullback(*primals, y_bar))
        return [_like(label, bars[places[i]], arrays[i]) for i in covered]

    more: list[Any]
    depth = getattr(_tracing, "depth", 0)
    if depth == _NESTED_PULLBACKS:
        backward, more = (lambda _, *args: cotangents(*args)), []
    else:
        _tracing.depth = depth + 1
        try:
            backward, more, _ = without_closure(cotangents, arrays, out)
        finally:
            _tracing.depth = depth
    pull = lambda operands, y_bar: backward(operands[split:], operands[:count], y_bar)
    spec = _Map(f"{label}.pullback", out, value, pull, covered)
    return product_p.bind(*arrays, *closure, *more, spec=spec)
