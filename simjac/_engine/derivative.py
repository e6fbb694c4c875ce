"""The function that `jacobian`, `hessian` and `grad` return: from a call to a plan, and back."""

import functools
import operator
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO

from simjac._engine import cache, limits
from simjac._engine.eliminate import orders
from simjac._engine.eliminate.eliminator import Order
from simjac._engine.executable import Executable
from simjac._engine.lanes.values import is_complex
from simjac._engine.planner import Kind, Request
from simjac._engine.trace import arguments, jaxprs, shards
from simjac._engine.trace.arguments import Arguments, Traced

_BACKENDS = ("auto", "native", "xla")
_MAX_SIGNATURES = 256  # kept for one function
_NEEDS_VALUES = (
    "The function needs the values of its arguments, as in a Python `if`, so it was left to JAX's "
    "own slower derivative. Use jnp.where or jax.lax.cond to have it compiled."
)

_Planned = tuple[Traced, Executable | None]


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
        order: Any = "auto",
        backend: str = "auto",
        memory_limit: float | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(f"Expected a function to differentiate, but found {type(f).__name__}.")
        if backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {backend!r}. Use 'auto', 'native' or 'xla'.")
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
        self._request = Request(kind, (), 0, (), sparse, _checked_order(order), backend, limit)
        self._plans: OrderedDict[Hashable, _Planned] = OrderedDict()
        self._lock = threading.RLock()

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

    def _plan(self, call: Arguments) -> _Planned:
        traced = arguments.trace(self._f, call, self._has_aux)
        jaxpr, count = traced.function.jaxpr, traced.output_tree.num_leaves
        operand = {leaf: len(traced.captured) + i for i, leaf in enumerate(traced.traced)}
        groups = tuple(tuple(operand[leaf] for leaf in own.floats) for own in call.differentiated)
        leaves = [jaxpr.invars[i].aval for own in groups for i in own]
        if not self._is_direct(traced, leaves, [var.aval for var in jaxpr.outvars[:count]]):
            return traced, None
        passed = tuple(range(0 if self._with_value else count, len(jaxpr.outvars)))
        request = self._request._replace(arguments=groups, outputs=count, passed=passed)
        executable = cache.executable(traced.function, request)
        if not isinstance(request.order, str):
            _check_permutation(request.order, len(executable.planned.eliminator.order))
        return traced, executable

    def _planned(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], Traced, Executable | None]:
        """The leaves of the call, and its plan."""
        leaves, tree = jax.tree.flatten((tuple(args), kwargs))
        key = lambda traced: (tree, arguments.signature(leaves, traced), cache.context())

        def known(traced: Iterable[int]) -> _Planned | None:
            try:
                return self._plans.get(key(traced))
            except (TypeError, ValueError, OverflowError):  # a leaf may not hash, compare or trace
                return None

        # Most calls trace every leaf, and cost less than it would to look at the other choices.
        if all(map(arguments.is_array, leaves)):
            if found := known(range(len(leaves))):
                return leaves, *found
        call = Arguments(args, leaves, tree, self._argnums)
        with self._lock:
            for choice in call.choices():
                if found := known(choice):
                    return leaves, *found
            traced, executable = self._plan(call)
            if _lasts(traced, leaves, key(traced.traced)):
                self._plans[key(traced.traced)] = traced, executable
                if len(self._plans) > _MAX_SIGNATURES:
                    self._plans.popitem(last=False)
        return leaves, traced, executable

    def executable(self, *args: Any) -> Executable:
        return self._planned(args, {})[2] or self._twice.executable(*args)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        try:
            leaves, traced, executable = self._planned(args, kwargs)
        except arguments.NEEDS_VALUES as error:
            if self._request.sparse:
                error.add_note("sparse=True needs a function that jax.jit can trace.")
                raise
            return self._by_jax(args, kwargs, _NEEDS_VALUES)
        except jaxprs.Unplannable as error:
            if self._request.sparse:
                raise
            return self._by_jax(args, kwargs, f"{error} It was left to JAX's own derivative.")
        if executable is None:
            return self._twice(*args, **kwargs)
        results = iter(executable.jitted(*traced.captured, *[leaves[i] for i in traced.traced]))
        value = _unflatten(traced.output_tree, results) if self._with_value else None
        extras = traced.aux_constants
        aux = traced.aux_tree.unflatten(
            extras[i] if i in extras else next(results) for i in range(traced.aux_tree.num_leaves)
        )
        if self._request.sparse:
            return value, aux, self._of_argnums(list(_matrices(executable, results)))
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
        return Derivative(inner, "jacobian", argnums, **options)

    def _by_jax(
        self, args: Sequence[Any], kwargs: dict[str, Any], reason: str
    ) -> tuple[Any, Any, Any]:
        def both(*given: Any) -> tuple[Any, Any]:
            output = self._f(*given, **kwargs)
            output, aux = output if self._has_aux else (output, None)
            return output, (output, aux)

        modes: dict[str, Any] = {"grad": jax.grad, "jacobian": jax.jacrev, "hessian": jax.hessian}
        mode = modes[self._request.kind](both, self._of_argnums(self._argnums), has_aux=True)
        derivative, (value, aux) = mode(*args)
        warnings.warn(reason, stacklevel=4)
        return value, aux, derivative


def _lasts(traced: Traced, leaves: Sequence[Any], key: Any) -> bool:
    """By the next call a tracer is stale, and an object or the size of an axis may have changed."""
    try:
        hash(key)
    except TypeError:
        return False
    is_mapped = shards.names_an_outer_axis(traced.function.jaxpr)
    return not (traced.captured or is_mapped or any(map(arguments.may_change, leaves)))


def _unflatten(tree: Any, leaves: Iterator[Any]) -> Any:
    return tree.unflatten([next(leaves) for _ in range(tree.num_leaves)])


def _matrices(executable: Executable, results: Iterator[Any]) -> Iterator[BCOO]:
    for pattern, (tree, indices) in zip(executable.planned.patterns, executable.matrices()):
        data = next(results)
        if pattern.is_traced:
            indices = jnp.concatenate([indices, next(results)]) if len(indices) else next(results)
        yield tree.unflatten([data, indices])
