"""The function that `jacobian`, `hessian` and `grad` return: from a call to a plan, and back."""

import copy
import functools
import operator
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from simjac._engine import cache, degree, direct, limits, operands, registry
from simjac._engine.compiled import Compiled
from simjac._engine.entry import MAX_COPIED_BYTES, Entry, Job
from simjac._engine.jaxpr import arguments, constants, jaxprs
from simjac._engine.jaxpr.arguments import Arguments, Traced
from simjac._engine.passes.eliminate import orders
from simjac._engine.passes.eliminate.eliminator import Order
from simjac._engine.passes.lanes.values import is_complex
from simjac._engine.request import Kind, Request

_BACKENDS = ("auto", "native", "xla", "cuda")
# One function keeps the latest plans for this many sets of shapes, the fewer if they are large.
_MIN_SIGNATURES, _MAX_SIGNATURES, _MAX_BYTES = 4, 32, 2**27
_NEEDS_VALUES = (
    "The function needs the values of its arguments, as in a Python `if`, so it was left to JAX's "
    "own slower derivative. Use jnp.where or jax.lax.cond to have it compiled."
)
_Jitted = type(jax.jit(abs))


class _Planned(NamedTuple):
    """`entry` takes `constants`, then the traced leaves. A Hessian of several outputs has none."""

    traced: Traced
    constants: list[Any]
    entry: Entry | None


def _checked_order(order: Any) -> Order:
    if isinstance(order, str) and order in orders.NAMES:
        return order
    try:
        if not isinstance(order, str):
            return tuple(map(operator.index, order))
    except TypeError:
        pass
    raise ValueError(
        f"Unknown order {order!r}. Use one of {', '.join(map(repr, orders.NAMES))}, or a "
        "permutation of sj.explain(...).vertices."
    )


def _check_permutation(order: tuple[int, ...], count: int) -> None:
    if sorted(order) != list(range(count)):
        faults = {
            "missing": sorted(set(range(count)) - set(order)),
            "unknown": sorted(set(order) - set(range(count))),
            "repeated": sorted({a for a, b in zip(sorted(order), sorted(order)[1:]) if a == b}),
        }
        found = "; ".join(f"{name}: {own[:8]}" for name, own in faults.items() if own)
        raise ValueError(
            f"order must be a permutation of the plan's {count} vertices, but has {len(order)} "
            f"entries ({found}). Take them from sj.explain(...).vertices, for the same function, "
            "arguments and derivative."
        )


class Derivative:
    """Calling it gives (value or None, auxiliary data or None, derivative)."""

    def __init__(
        self,
        f: Callable[..., Any],
        kind: Kind,
        argnums: int | Sequence[int],
        *,
        with_value: bool = False,
        has_aux: bool = False,
        sparse: bool = False,
        max_degree: int | None = None,
        order: Any = "auto",
        backend: str = "auto",
        memory_limit: float | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(f"Expected a function to differentiate, but found {type(f).__name__}.")
        if backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {backend!r}. Use 'auto', 'native', 'xla' or 'cuda'.")
        self._several = isinstance(argnums, Sequence)
        try:
            listed: Any = argnums if self._several else [argnums]
            self._argnums = tuple(map(operator.index, listed))
        except TypeError:
            raise TypeError(
                f"argnums must be an int or a tuple of ints, not {argnums!r}."
            ) from None
        self._f, self._with_value, self._has_aux = f, with_value, has_aux
        limit = limits.resolve(memory_limit)
        self._max_degree = degree.checked(max_degree)
        # The plan for a degree of 1 is cheap, and tells whether the degree matters.
        options = _checked_order(order), backend, limit, self._max_degree or int(sparse)
        self._request = Request(kind, (), 0, (), sparse, *options)
        self._forget()

    def _forget(self) -> None:
        self._latest: OrderedDict[Hashable, tuple[Entry | None, _Planned | None]] = OrderedDict()
        self._given: dict[Hashable, set[constants.Path]] = {}
        self._lock = threading.RLock()
        # The function for direct calls, under the revision of the rules that it follows.
        self._direct: dict[int, Callable[..., Any]] | None = {} if self._is_jitted else None

    @property
    def _is_jitted(self) -> bool:
        return isinstance(self._f, _Jitted)

    def __getstate__(self) -> dict[str, Any]:
        unsaved = "_latest", "_given", "_lock", "_direct", "_twice"
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def _remember(self, key: Hashable, entry: Entry | None, whole: _Planned | None) -> None:
        """Keeps the plan alive as the latest for this key, and drops the oldest ones."""
        latest = self._latest
        latest[key] = entry, whole
        latest.move_to_end(key)
        held = lambda: sum(own.compiled.bytes for own, _ in latest.values() if own)
        while len(latest) > (_MIN_SIGNATURES if held() > _MAX_BYTES else _MAX_SIGNATURES):
            latest.popitem(last=False)

    def _is_direct(self, traced: Traced, leaves: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Whether one plan can give the derivative. A Hessian of several outputs takes two."""
        kind = self._request.kind
        scalar = jax.tree_util.treedef_is_leaf(traced.output_tree) and [
            o.shape for o in outputs
        ] == [()]
        if kind == "grad" and not scalar:
            shapes = traced.output_tree.unflatten([output.shape for output in outputs])
            raise TypeError(
                f"grad needs a function with a scalar output, but the output has shape {shapes}. "
                "Sum it, use sj.jacobian, or pass extra results out with has_aux=True."
            )
        arguments.check_outputs(outputs)
        takes, gives = (any(map(is_complex, own)) for own in (leaves, outputs))
        one_sided = kind == "jacobian" and not self._request.sparse and not (takes and gives)
        if (takes or gives) and not (one_sided or (kind == "grad" and not gives)):
            raise TypeError(
                f"Found complex {'outputs' if gives else 'inputs'}, which this derivative does not "
                "take. Split them into their real and imaginary parts."
            )
        return kind != "hessian" or scalar

    def _plan(self, traced: Traced, given: Iterable[constants.Path], may_vary: bool) -> _Planned:
        """The constants at the paths `given` become operands."""
        jaxpr, count = traced.function.jaxpr, traced.output_tree.num_leaves
        groups = tuple(tuple(map(traced.traced.index, own.floats)) for own in traced.differentiated)
        leaves = [jaxpr.invars[i].aval for own in groups for i in own]
        if not self._is_direct(traced, leaves, [var.aval for var in jaxpr.outvars[:count]]):
            return _Planned(traced, [], None)
        passed = tuple(range(0 if self._with_value else count, len(jaxpr.outvars)))
        request = self._request._replace(arguments=groups, outputs=count, passed=passed)
        code: Any = getattr(self._f, "__code__", type(self._f)) if may_vary else None
        values, entry = operands.planned(traced.function, request, set(given), code)
        if not isinstance(request.order, str):
            eliminator = entry.compiled.planned.eliminator
            _check_permutation(request.order, len(eliminator.order) if eliminator else 0)
        return _Planned(traced, values, entry)

    def _of_jitted(self, args: Sequence[Any], leaves: list[Any], tree: Any) -> _Planned:
        """Its constants are frozen, so a call need not trace it again."""
        # Under a transformation JAX's own cache says whether the trace still holds.
        is_concrete = not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        key = lambda own: (tree, arguments.signature(leaves, own), cache.context(), is_concrete)

        def known(traced: Iterable[int]) -> _Planned | None:
            try:
                return self._latest.get(key(traced), (None, None))[1]
            except (TypeError, ValueError, OverflowError):  # a leaf may not hash, compare or trace
                return None

        # Most calls trace every leaf, and cost less than it would to look at the other choices.
        if is_concrete and (found := known(range(len(leaves)))):
            return found
        call = Arguments(args, leaves, tree, self._argnums)
        with self._lock:
            if is_concrete and (found := next(filter(None, map(known, call.as_in_jit())), None)):
                return found
            traced = arguments.trace(self._f, call, call.as_in_jit(), self._has_aux)
            found = self._plan(traced, (), may_vary=False)
            if not found.constants:
                self._remember(key(traced.traced), found.entry, found)
            return found

    def _from_arguments(self, call: Arguments, traced: Traced) -> set[constants.Path]:
        """The constants that Python made from arguments. A trace of those arguments lacks them."""
        wider = [own for own in call.as_in_jit() if set(own) > set(traced.traced)]
        try:
            other = arguments.trace(self._f, call, wider, self._has_aux) if wider else None
        except Exception:  # it needs their values, so only a change can show what they decide
            other = None
        if other is None:
            return set()
        return constants.not_among(*(constants.found_in(own.function) for own in (traced, other)))

    def _planned(self, args: Sequence[Any], leaves: list[Any], tree: Any, runs: bool) -> _Planned:
        if self._is_jitted:
            return self._of_jitted(args, leaves, tree)
        call = Arguments(args, leaves, tree, self._argnums)
        traced = arguments.trace(self._f, call, call.as_in_grad(), self._has_aux)
        shapes = tree, traced.traced, tuple(var.aval for var in traced.function.jaxpr.invars)
        key = shapes, constants.outline(traced.function), tuple(map(type, leaves))
        with self._lock:
            if key not in self._given:
                if len(self._given) > _MAX_SIGNATURES:
                    self._given.clear()
                self._given[key] = self._from_arguments(call, traced)
            may_vary = runs and not operands.is_being_compiled()
            found = self._plan(traced, self._given[key], may_vary)
            self._remember(shapes, found.entry, None)
        return found

    def compiled(self, *args: Any) -> Compiled:
        leaves, tree = jax.tree.flatten((args, {}))
        traced, values, entry = self._planned(args, leaves, tree, runs=False)
        if entry is None:
            return self._twice.compiled(*args)
        given = [*values, *[leaves[i] for i in traced.traced]]
        return degree.fitted(entry, given, self._max_degree).compiled

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        if (known := self._direct) is not None:
            try:
                return (known.get(registry.revision()) or self._made_direct())(*args, **kwargs)
            except direct.REFUSALS:
                self._direct = None
        leaves, tree = jax.tree.flatten((args, kwargs))
        try:
            planned = self._planned(args, leaves, tree, runs=True)
        except arguments.NEEDS_VALUES as error:
            if self._request.sparse:
                error.add_note("sparse=True needs a function that jax.jit can trace.")
                raise
            return self._by_jax(args, kwargs, _NEEDS_VALUES)
        except jaxprs.Unplannable as error:
            if self._request.sparse:
                raise
            return self._by_jax(args, kwargs, f"{error} It was left to JAX's own derivative.")
        return self._twice(*args, **kwargs) if planned.entry is None else self._run(planned, leaves)

    def _made_direct(self) -> Callable[..., Any]:
        revision, options = registry.revision(), (self._with_value, self._has_aux, self._several)
        key = "direct", self._f, self._request, self._argnums, options, revision
        # A copy, so that dropping the jitted function frees its plans.
        found = direct.jitted(key, copy.copy(self)._traced_whole)
        self._direct = {revision: found}
        return found

    def _traced_whole(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Compiled]:
        """Refuses a result that `jax.jit` would change, or whose large indices it would copy."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        traced, values, entry = planned = self._of_jitted(args, leaves, tree)
        # A job may warn, or put off some of its compilation, only if it sees values.
        if entry is None or isinstance(entry, Job) or values or traced.aux_constants:
            raise direct.Unsuitable
        summary = entry.compiled.summary
        is_large = any(own.constant.nbytes > MAX_COPIED_BYTES for own in summary.patterns)
        if summary.has_effects or summary.has_degree or is_large:
            raise direct.Unsuitable
        return self._run(planned, leaves), entry.compiled

    def _run(self, planned: _Planned, leaves: Sequence[Any]) -> tuple[Any, Any, Any]:
        traced, values, entry = planned
        assert entry is not None
        given = [*values, *[leaves[i] for i in traced.traced]]
        results = iter(degree.fitted(entry, given, self._max_degree)(*given))
        value = _unflatten(traced.output_tree, results) if self._with_value else None
        extras = traced.aux_constants
        aux = traced.aux_tree.unflatten(
            extras[i] if i in extras else next(results) for i in range(traced.aux_tree.num_leaves)
        )
        if self._request.sparse:
            return value, aux, self._of_argnums(list(results))
        return value, aux, self._dense(leaves, traced, results)

    def _of_argnums(self, items: Sequence[Any]) -> Any:
        return tuple(items) if self._several else items[0]

    def _dense(self, leaves: Sequence[Any], traced: Traced, results: Iterator[Any]) -> Any:
        def like_arguments(found: Sequence[Sequence[Any]]) -> Any:
            trees = []
            for argument, own in zip(traced.differentiated, found):
                given = dict(zip(argument.floats, own))
                trees.append(
                    argument.tree.unflatten(given.get(i, leaves[i]) for i in argument.span)
                )
            return self._of_argnums(trees)

        kind, counts = self._request.kind, [len(own.floats) for own in traced.differentiated]
        height = sum(counts) if kind == "hessian" else traced.output_tree.num_leaves
        blocks = [[[next(results) for _ in range(n)] for _ in range(height)] for n in counts]
        rows = iter([like_arguments([own[i] for own in blocks]) for i in range(height)])
        if kind == "hessian":
            return like_arguments([[next(rows) for _ in range(n)] for n in counts])
        return _unflatten(traced.output_tree, rows)

    @functools.cached_property
    def _twice(self) -> "Derivative":
        """The Hessian of several outputs, as the Jacobian of their Jacobian."""
        request = self._request
        options: dict[str, Any] = dict(backend=request.backend, memory_limit=request.memory_limit)
        argnums = self._of_argnums(self._argnums)
        first = Derivative(self._f, "jacobian", argnums, has_aux=self._has_aux, **options)
        inner = lambda *args, **kwargs: first(*args, **kwargs)[:0:-1]
        options |= dict(has_aux=True, sparse=request.sparse, order=request.order)
        return Derivative(inner, "jacobian", argnums, max_degree=self._max_degree, **options)

    def _by_jax(
        self, args: Sequence[Any], kwargs: dict[str, Any], reason: str
    ) -> tuple[Any, Any, Any]:
        def both(*given: Any) -> tuple[Any, Any]:
            output = registry.call_untraced(lambda: self._f(*given, **kwargs))
            output, aux = output if self._has_aux else (output, None)
            return output, (output, aux)

        modes: dict[str, Any] = {"grad": jax.grad, "jacobian": jax.jacrev, "hessian": jax.hessian}
        mode = modes[self._request.kind](both, self._of_argnums(self._argnums), has_aux=True)
        derivative, (value, aux) = mode(*args)
        warnings.warn(reason, stacklevel=4)
        return value, aux, derivative


def _unflatten(tree: Any, leaves: Iterator[Any]) -> Any:
    return tree.unflatten([next(leaves) for _ in range(tree.num_leaves)])
