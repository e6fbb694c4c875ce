"""A derivative as one JAX primitive, which is closed under transformation.

Its JVP, its transpose and its batch are each the same primitive with another `Executable`, whose
function calls the first. The engine plans that like any other function, once it is lowered. So
masks, ties, clamped reads and custom rules are the engine's under any stack of transformations.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from simjac._common.primitives import batch_first_rule, define, standard_promotion, zero_tangent
from simjac._engine import cache, disk, registry, tuning
from simjac._engine.compiled import Compiled
from simjac._engine.jaxpr import backward, differentials, jaxprs
from simjac._engine.jaxpr.fingerprint import Key, Recognisable, fingerprint, portable
from simjac._engine.request import Request


class Executable(Recognisable):
    """What `request` asks for, as a function of the operands of `function`. Planned on demand."""

    def __init__(self, function: jaxprs.Closed, request: Request) -> None:
        self.function, self.request = function, request
        self._context = cache.context()
        self._keys: dict[int, Hashable] = {}
        self._steps: WeakValueDictionary[Hashable, Executable] = WeakValueDictionary()
        self._compiled: Compiled | None = None
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<{self.request.kind}>"

    def key(self, depth: int) -> Hashable:
        if depth not in self._keys:
            try:
                code = fingerprint(self.function, depth + self.request.differentiations)
            except TypeError:
                code = object()
            self._keys[depth] = Key(type(self), code, self.request, self._context)
        return self._keys[depth]

    @property
    def compiled(self) -> Compiled:
        """Shared by all whose rules agree as far as it reads them."""
        with self._lock:
            if self._compiled is None:
                self._compiled = cache.shared(("plan", self.key(0)), self._plan)
                cache.keep(self._compiled, self._compiled)
            return self._compiled

    def _plan(self) -> Compiled:
        key = portable(self.key(0), {derivative_p}) if disk.is_enabled() else None
        return Compiled(self.function, self.request, key)

    @functools.cached_property
    def differentiable(self) -> jaxprs.Closed:
        if self.request.kind == "value":
            return self.function
        # A further derivative may read rules that were not compared.
        is_own = self.compiled.function is self.function
        return (self.compiled if is_own else self._plan()).differentiable

    @functools.cached_property
    def operands(self) -> list[Any]:
        return [jaxprs.spec(var.aval) for var in self.function.jaxpr.invars]

    @functools.cached_property
    def results(self) -> list[Any]:
        if self.request.kind in ("value", "jvp"):
            return [jaxprs.spec(var.aval) for var in self.function.jaxpr.outvars]
        return [result.aval for result in self.compiled.summary.ends.results]

    @functools.cached_property
    def cost(self) -> tuple[int, bool]:
        """Roughly its operations, and whether most of them are in opaque calls."""
        return self.compiled.summary.flops, self.compiled.summary.mostly_calls

    @functools.cached_property
    def shown(self) -> Any:
        return jaxprs.with_meshes(self.function.jaxpr)

    def __call__(self, *args: Any) -> list[Any]:
        """Binds the primitive. JAX's caches hold a parameter weakly only if it is callable."""
        return derivative_p.bind(*args, executable=self, shown=self.shown)

    def jitted(self) -> Callable[..., list[Any]]:
        """For concrete operands. JAX's caches hold an executable for as long as this lives, so an
        executable must not hold this."""

        def derivative(*args: Any) -> list[Any]:
            return self(*args)

        found = cache.shared(("call", self.key(0)), lambda: jax.jit(derivative))
        cache.keep(found, self.compiled)
        return found

    def run(self, platform: str | None, *args: Any) -> list[Any]:
        return self.compiled.on(platform, *args)

    def _derived(self, kind: Any, *choices: Any) -> "Executable":
        if (found := self._steps.get((kind, *choices))) is None:
            with standard_promotion():
                found = self._steps[kind, *choices] = kind(self, *choices)
        return found

    def reached(self, moving: tuple[int, ...]) -> tuple[int, ...]:
        """The results that may change with these operands."""
        return tuple(i for i, result in enumerate(self.results) if _can_move(result))

    def push(self, args: Sequence[Any], tangents: dict[int, Any], kept: Sequence[int]) -> Any:
        """The tangents of the results numbered `kept`, from those of some operands."""
        return self._derived(_Pushed, tuple(tangents), tuple(kept))(*args, *tangents.values())

    def pull(self, args: Sequence[Any], cotangents: dict[int, Any], moving: Sequence[int]) -> Any:
        """The cotangents of the operands numbered `moving`, from those of some results."""
        pulled = self._derived(_Pulled, tuple(moving), tuple(cotangents))
        return pulled(*args, *cotangents.values())

    def transposed(self, known: dict[int, Any], cotangents: dict[int, Any]) -> dict[int, Any]:
        """The cotangents of the operands that are not `known`."""
        raise NotImplementedError(
            "A simjac derivative is not linear in its arguments, so it cannot be transposed. "
            "Use jax.vjp."
        )

    def mapped(self, args: Sequence[Any], axes: tuple[int | None, ...]) -> list[Any]:
        size = next(len(arg) for arg, axis in zip(args, axes) if axis == 0)
        return self._derived(_Mapped, axes, size)(*args)


class Piece(Executable):
    """The values of pure code. What it feeds may have no JVP, and then must get no tangent."""

    def reached(self, moving: tuple[int, ...]) -> tuple[int, ...]:
        if not (kept := super().reached(moving)):
            return kept
        planned = self._derived(_Pushed, moving, kept).compiled.planned
        is_zero = lambda buffer: getattr(planned.program.producer.get(buffer), "terms", None) == []
        return tuple(i for i, r in zip(kept, planned.results) if not all(map(is_zero, r.buffers)))


class _Derived(Executable):
    """One more step on `base`. `fun` calls that, and takes its operands first."""

    def __init__(
        self, base: Executable, fun: Callable[..., Any], avals: Sequence[Any], **wanted: Any
    ) -> None:
        function = jaxprs.trace(fun, avals)
        super().__init__(function, base.request.for_values(function)._replace(**wanted))
        self.base, self.shown, self.cost = base, base.shown, base.cost

    def _split(self, known: dict[int, Any]) -> list[Any]:
        """The operands of `base`, which a transposition must know."""
        if any(i not in known for i in range(len(self.base.operands))):
            Executable.transposed(self, known, {})
        return [known[i] for i in range(len(self.base.operands))]

    def _unknown(self, known: dict[int, Any], ends: Sequence[int]) -> dict[int, int]:
        """Of the further operands, which go with `ends`, those that are being transposed."""
        return {i: end for i, end in enumerate(ends, len(self.base.operands)) if i not in known}


class _Pushed(_Derived):
    def __init__(self, base: Executable, moving: tuple[int, ...], kept: tuple[int, ...]) -> None:
        self._moving, self._kept, count = moving, kept, len(base.operands)

        def fun(*args: Any) -> list[Any]:
            results = base(*args[:count])
            return [results[i] for i in kept]

        avals = base.operands + [base.operands[i] for i in moving]
        wanted = dict(kind="jvp", arguments=(moving,), outputs=len(kept), passed=())
        super().__init__(base, fun, avals, **wanted)

    def push(self, args: Sequence[Any], tangents: dict[int, Any], kept: Sequence[int]) -> Any:
        count = len(self.base.operands)
        if min(tangents) < count:
            return super().push(args, tangents, kept)
        own = {self._moving[i - count]: tangent for i, tangent in tangents.items()}
        return self.base.push(args[:count], own, [self._kept[i] for i in kept])

    def transposed(self, known: dict[int, Any], cotangents: dict[int, Any]) -> dict[int, Any]:
        linear = self._unknown(known, self._moving)
        own = {self._kept[i]: cotangent for i, cotangent in cotangents.items()}
        return dict(zip(linear, self.base.pull(self._split(known), own, list(linear.values()))))


class _Pulled(_Derived):
    """The gradient of the results' products with their cotangents."""

    def __init__(self, base: Executable, moving: tuple[int, ...], kept: tuple[int, ...]) -> None:
        self._moving, self._kept, count = moving, kept, len(base.operands)

        def fun(*args: Any) -> Any:
            results = base(*args[:count])
            products = [jnp.sum((results[i] * c).real) for i, c in zip(kept, args[count:])]
            return functools.reduce(jnp.add, products)

        avals = base.operands + [base.results[i] for i in kept]
        super().__init__(base, fun, avals, kind="grad", arguments=(moving,), outputs=1, passed=())
        self.results = [base.operands[i] for i in moving]

    def transposed(self, known: dict[int, Any], cotangents: dict[int, Any]) -> dict[int, Any]:
        linear = self._unknown(known, self._kept)
        own = {self._moving[i]: cotangent for i, cotangent in cotangents.items()}
        return dict(zip(linear, self.base.push(self._split(known), own, list(linear.values()))))


def _looped(base: Executable, axes: Sequence[Any], step: int | None, *args: Any) -> list[Any]:
    mapped = [i for i, axis in enumerate(axes) if axis == 0]
    one = differentials.restricted(base, args, mapped)
    return lax.map(lambda row: one(*row), [args[i] for i in mapped], batch_size=step)


class _Mapped(_Derived):
    """A batch is one more axis of lanes, or a loop over the members where they are large."""

    def __init__(self, base: Executable, axes: tuple[int | None, ...], size: int) -> None:
        self._axes = axes
        stacked = lambda aval: jax.ShapeDtypeStruct((size, *aval.shape), aval.dtype)
        avals = [aval if axis is None else stacked(aval) for aval, axis in zip(base.operands, axes)]
        super().__init__(base, functools.partial(_looped, base, axes, None), avals)
        flops, mostly_calls = base.cost
        self.cost = size * flops, mostly_calls
        is_native = base.request.backend in ("auto", "native") and jax.default_backend() == "cpu"
        is_tiny = flops < tuning.MIN_LOOPED_FLOPS and size > tuning.MAX_LOOPED_TINY_BATCH
        most = tuning.MAX_WIDENED_FLOPS // max(flops, 1)
        # Matrix products gain from a batch, so there the loop takes many members at a time.
        self._step = max(most, tuning.MAX_LOOPED_TINY_BATCH) if mostly_calls else None
        is_long = not is_tiny and (is_native or size > most)
        self._loops = size > 2 * self._step if self._step else is_long
        self._loop = functools.partial(_looped, base, axes, self._step)

    @functools.cached_property
    def differentiable(self) -> jaxprs.Closed:
        mapped = jax.vmap(self.base.differentiable, self._axes)
        with standard_promotion():
            return backward.mended(jaxprs.trace(mapped, self.operands))

    def _plan(self) -> Compiled:
        if self._loops:
            return self.base.compiled
        return Compiled(self.differentiable, self.request, written=self.function)

    def run(self, platform: str | None, *args: Any) -> list[Any]:
        return self._loop(*args) if self._loops else super().run(platform, *args)

    def push(self, args: Sequence[Any], tangents: dict[int, Any], kept: Sequence[int]) -> Any:
        if not self._loops:
            return super().push(args, tangents, kept)
        if self._step:
            given = [tangents.get(i, ad.Zero(jax.typeof(arg))) for i, arg in enumerate(args)]
            changes = differentials.jvp(self._loop, args, given)[1]
            return [changes[i] for i in kept]
        axes = list(self._axes), {i: self._axes[i] for i in tangents}
        return jax.vmap(functools.partial(self.base.push, kept=kept), axes)(list(args), tangents)

    def transposed(self, known: dict[int, Any], cotangents: dict[int, Any]) -> dict[int, Any]:
        pulled = jax.vmap(self.base.transposed, ({i: self._axes[i] for i in known}, 0))
        found = pulled(known, cotangents)
        return {i: own.sum(0) if self._axes[i] is None else own for i, own in found.items()}


def _abstract(*avals: Any, executable: Executable, **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in executable.results]


def _given(items: Sequence[Any]) -> dict[int, Any]:
    found = {i: x for i, x in enumerate(items) if type(x) is not ad.Zero}
    return {i: x for i, x in found.items() if _can_move(jax.typeof(x))}


def _can_move(aval: Any) -> bool:
    return jaxprs.is_inexact(aval) and 0 not in aval.shape


def _jvp(primals: Any, tangents: Any, *, executable: Executable, **_: Any) -> tuple[Any, Any]:
    results = executable(*primals)
    kept = executable.reached(tuple(moving)) if (moving := _given(tangents)) else ()
    pushed = dict(zip(kept, executable.push(primals, moving, kept))) if kept else {}
    return results, [pushed[i] if i in pushed else zero_tangent(r) for i, r in enumerate(results)]


def _transpose(cotangents: Any, *args: Any, executable: Executable, **_: Any) -> list[Any]:
    known = {i: arg for i, arg in enumerate(args) if not ad.is_undefined_primal(arg)}
    pulled = executable.transposed(known, given) if (given := _given(cotangents)) else {}
    return [pulled.get(i) for i in range(len(args))]


def _batch(args: Any, dims: Any, *, executable: Executable, **_: Any) -> list[Any]:
    axes = tuple(None if dim is None else 0 for dim in dims)
    stacks = [arg if dim is None else jnp.moveaxis(arg, dim, 0) for arg, dim in zip(args, dims)]
    return executable.mapped(stacks, axes)


def _evaluate(*args: Any, executable: Executable, **_: Any) -> list[Any]:
    with jax.disable_jit(False):
        return executable.jitted()(*args)


def _lowered(platform: str | None, *args: Any, executable: Executable, **_: Any) -> list[Any]:
    with standard_promotion():
        return executable.run(platform, *args)


derivative_p = define(
    "simjac_derivative",
    _evaluate,
    _abstract,
    jvp=_jvp,
    transpose=_transpose,
    batch=batch_first_rule(_batch),
    lowered={name: functools.partial(_lowered, name) for name in (None, "cpu", "cuda")},
)
registry.register(
    derivative_p,
    registry.Rule(
        name="",
        origin="the rule for simjac's own derivatives",
        expand=lambda *avals, executable, **_: executable.differentiable,
        transparent=True,
    ),
)
