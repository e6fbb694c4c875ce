"""Takes a user's operands into the primitive and its results out, with the types that JAX gives."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from jax.extend.core import Literal

from simjac._engine import cache, registry
from simjac._engine.executable import Executable, Piece
from simjac._engine.jaxpr import jaxprs, shards, walk
from simjac._engine.jaxpr.fingerprint import Key, fingerprint
from simjac._engine.request import Pattern, Request

MAX_COPIED_BYTES = 2**18  # of constant indices, from which a new view of them is quicker
_ALIGNMENT = 64  # with which XLA uses a NumPy array's memory as it is


def entry(function: jaxprs.Closed, request: Request) -> "Entry":
    """The same object for the same trace, as long as that is in use or recent."""
    try:
        key = Key(fingerprint(function), request, cache.context())
    except TypeError:
        return _made(function, request)
    return cache.shared(key, lambda: _made(function, request))


def _made(function: jaxprs.Closed, request: Request) -> "Entry":
    make = registry.restatement(function)
    return Entry(function, request) if make is None else Job(function, request, make)


class Entry:
    """Calling it gives the passed values, then the derivative. A sparse one comes as BCOOs."""

    def __init__(self, function: jaxprs.Closed, request: Request) -> None:
        self.function, self.request = function, request
        self._executable = Executable(function, request)
        self.compiled = self._executable.compiled
        # It has the same values, and JAX may have compiled it already.
        self._first = cache.shared(("entry", self._executable.key(0)), lambda: self)
        cache.keep(self._first, self.compiled)

    def __call__(self, *args: Any) -> list[Any]:
        if not any(isinstance(arg, jax.core.Tracer) for arg in args):
            results = self._first._whole(*args)
        else:
            results = self._finished(*args) if self._is_plain else self._whole(*args)
        if not self.request.sparse:
            return results
        count = len(self.request.passed)
        return results[:count] + [
            tree.unflatten([data, jax.device_put(shared) if indices is None else indices])
            for (tree, shared), (data, indices) in zip(self._matrices, results[count:])
        ]

    @functools.cached_property
    def _is_plain(self) -> bool:
        return self.compiled.summary.is_pure and not shards.types_in(self.function.jaxpr)

    @functools.cached_property
    def _axes(self) -> shards.Axes:
        return shards.open_axes(self.function.jaxpr)

    @functools.cached_property
    def _whole(self) -> Callable[..., list[Any]]:
        def derivative(*args: Any) -> list[Any]:
            return self._finished(*args)

        is_bare = self._is_plain and not self.request.sparse
        return self._executable.jitted() if is_bare else jax.jit(derivative)

    @functools.cached_property
    def _matrices(self) -> list[tuple[Any, np.ndarray | None]]:
        """For each sparse result, the tree of its BCOO, and any indices that results can share.

        Making a BCOO from its tree skips checks that take longer than a small kernel.
        """
        if self._first is not self:
            return self._first._matrices
        with jax.core.eval_context():
            return [(_tree_of(p), _shareable(p)) for p in self.compiled.summary.patterns]

    def arrays(self, *args: Any) -> list[Any]:
        """The results, with each sparse one as its data and then any traced indices."""
        return self._executable(*args) if self._is_plain else self._with_types(args)

    def _finished(self, *args: Any) -> list[Any]:
        results = self.arrays(*args)
        if not self.request.sparse:
            return results
        count = len(self.request.passed)
        return results[:count] + list(self._with_indices(iter(results[count:])))

    def _with_indices(self, results: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        for pattern, (_, shared) in zip(self.compiled.summary.patterns, self._matrices):
            data = next(results)
            if not pattern.is_traced:
                yield data, jnp.asarray(pattern.constant) if shared is None else None
            elif len(pattern.constant):
                yield data, jnp.concatenate([pattern.constant, next(results)])
            else:
                yield data, next(results)

    def _with_types(self, args: Sequence[Any]) -> list[Any]:
        axes = self._axes
        plain = [shards.stripped(arg, axes) for arg in args]
        summary = self.compiled.summary
        results = self._executable(*plain) if summary.is_pure else self._in_the_open(plain)
        outputs = [var.aval for var in self.function.jaxpr.outvars]
        passed = [
            shards.restored(r, outputs[i], axes) for r, i in zip(results, self.request.passed)
        ]
        blocks = zip(results[len(passed) :], self._ends(axes), strict=True)
        exchanges = summary.is_collective
        return passed + [shards.derivative(block, *ends, axes, exchanges) for block, ends in blocks]

    def _ends(self, axes: frozenset[Any]) -> Iterator[tuple[Any, Any, int | None]]:
        """For each block of the derivative, the arguments of `shards.derivative`."""
        jaxpr, request = self.function.jaxpr, self.request
        outputs = [var.aval for var in jaxpr.outvars[: request.outputs]]
        arguments = [[jaxpr.invars[i].aval for i in own] for own in request.arguments]
        rows = sum(arguments, []) if request.kind == "hessian" else outputs
        patterns = iter(self.compiled.summary.patterns)
        for columns in arguments:
            if request.kind == "hessian":
                ends = [(outputs[0], row, 0) for row in rows for _ in columns]
            else:
                ends = [(row, column, row.ndim) for row in rows for column in columns]
            if not request.sparse:
                yield from ends
                continue
            is_traced = next(patterns).is_traced
            kinds = {(shards.varying([out]), shards.varying([leaf])) for out, leaf, _ in ends}
            if len(kinds) > 1 or (is_traced and kinds != {(axes, axes)}):
                raise TypeError(
                    "This sparse derivative would have to be summed over the devices, but their "
                    "patterns or its leaves differ. For each device's own matrix, cast the "
                    "argument with jax.lax.pcast(x, axis_name, to='varying')."
                )
            yield from [(*ends[0][:2], None)] * (1 + is_traced)

    def _in_the_open(self, args: Sequence[Any]) -> list[Any]:
        """JAX must see an effect to run it once and in order, and a collective to map it.

        So these are bound as they are, and the pure code between them as the primitive.
        """
        function = self._executable.differentiable
        jaxpr = function.jaxpr
        known = dict(zip((*jaxpr.invars, *jaxpr.constvars), (*args, *function.consts)))
        read = lambda var: var.val if isinstance(var, Literal) else known[var]
        for pure, needed, open_equations in _phases(jaxpr, self._is_open):
            made = {var for eqn in pure for var in eqn.outvars}
            used = (var for eqn in pure for var in walk.variables(eqn.invars))
            free = [var for var in dict.fromkeys(used) if var not in made]
            consts = [var for var in free if var in jaxpr.constvars]
            operands = [var for var in free if var not in consts]
            if needed:
                part = jaxpr.replace(
                    constvars=consts, invars=operands, outvars=needed, eqns=pure, effects=set()
                )
                piece = jaxprs.Closed(part, list(map(read, consts)))
                piece = jaxprs.trace(piece, [var.aval for var in operands])
                executable = Piece(piece, self.request.for_values(piece))
                known.update(zip(needed, executable(*map(read, operands))))
            for eqn in open_equations:
                known.update(zip(eqn.outvars, jaxprs.as_function(eqn)(*map(read, eqn.invars))))
        return list(map(read, jaxpr.outvars))

    def _is_open(self, eqn: Any) -> bool:
        if not self.compiled.summary.is_collective:
            return bool(eqn.effects)
        has_rule = any(
            e.primitive.name in jaxprs.CUSTOM_CALLS for e in jaxprs.nested_equations(eqn)
        )
        return bool(eqn.effects) or has_rule or shards.is_collective(eqn)


class Job(Entry):
    """A derivative that a domain module computes, from plans for functions of its own making.

    `make` takes the job, calls `plan` at least once, and returns what stands for `arrays`.
    """

    def __init__(self, function: jaxprs.Closed, request: Request, make: Callable[..., Any]) -> None:
        self.function, self.request, self._first = function, request, self
        self._whole = self._finished
        self.arrays = make(self)  # type: ignore[method-assign]
        cache.keep(self, self.compiled)

    def plan(self, function: jaxprs.Closed) -> Callable[..., tuple[list[Any], Any]]:
        """The same derivative of a function with further operands, and one further result.

        What it returns gives the arrays, and that result.
        """
        count, last = len(self.request.passed), len(function.jaxpr.outvars) - 1
        own = Entry(function, self.request._replace(passed=(*self.request.passed, last)))
        own._axes = self._axes  # whatever the types of what is added
        first = vars(self).setdefault("compiled", own.compiled)
        for old, new in zip(first.summary.patterns, own.compiled.summary.patterns):
            if not np.array_equal(old.constant, new.constant):
                raise NotImplementedError(
                    "This sparse derivative changes its pattern when it is differentiated again. "
                    "Use sparse=False."
                )

        def planned(*args: Any) -> tuple[list[Any], Any]:
            results = own.arrays(*args)
            return [*results[:count], *results[count + 1 :]], results[count]

        return planned


def _phases(jaxpr: Any, is_open: Callable[[Any], bool]) -> list[tuple[list[Any], ...]]:
    """As few as can be of (pure equations, their results that others use, open equations)."""
    phases: list[tuple[list[Any], ...]] = []
    made: dict[Any, tuple[int, bool]] = {}
    wanted: dict[Any, None] = {}
    last_open = 0
    for eqn in jaxpr.eqns:
        own, sources = is_open(eqn), walk.variables(eqn.invars)
        before = [made[var] for var in sources if var in made]
        phase = max((number + (was_open and not own) for number, was_open in before), default=0)
        if own:
            phase = last_open = max(phase, last_open)
        phases += [([], [], []) for _ in range(phase + 1 - len(phases))]
        phases[phase][2 * own].append(eqn)
        wanted.update((var, None) for var in sources if own or made.get(var) != (phase, False))
        made.update(dict.fromkeys(eqn.outvars, (phase, own)))
    wanted.update(dict.fromkeys(walk.variables(jaxpr.outvars)))
    for var in wanted:
        if var in made and not made[var][1]:
            phases[made[var][0]][1].append(var)
    return phases


def _tree_of(pattern: Pattern) -> Any:
    nothing: Any = np.zeros(0), pattern.constant[:0]
    tidy = not pattern.is_traced
    empty = BCOO(nothing, shape=pattern.shape, indices_sorted=tidy, unique_indices=tidy)
    return jax.tree.structure(empty)


def _shareable(pattern: Pattern) -> np.ndarray | None:
    """Large indices, in memory that XLA can borrow. Donating what it borrows makes a copy."""
    indices = pattern.constant
    if pattern.is_traced or indices.nbytes <= MAX_COPIED_BYTES or jax.default_backend() != "cpu":
        return None
    room = np.empty(indices.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    aligned = room[start : start + indices.nbytes].view(indices.dtype).reshape(indices.shape)
    aligned[:] = indices
    return aligned
