"""Takes columns along a route, as JAX code. They lie along the last axis, and keep their masks.

Native code first ignores the masks. They matter only beside a NaN or an infinity, which would then
reach the result; so where it finds one there, it starts again and is `careful`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.backends import cpu, runtime
from simjac._engine.backends.cpu import sparse_rows
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes import schedule
from simjac._engine.passes.eliminate.labels import unsigned
from simjac._engine.passes.join import applications, calls, masked
from simjac._engine.passes.sweep.bodies import Body
from simjac._engine.passes.sweep.route import Application, Factor, Product, Route

# The columns of some vertices. One that is missing is masked everywhere.
Columns = dict[Buffer, Any]
Known = Mapping[Buffer, Any]
# From the columns so far, and `careful`, to what each of some vertices gains.
Step = Callable[[Columns, Any], list[tuple[Buffer, Any]]]


def in_chunks(
    route: Route,
    starts: Sequence[Buffer],
    ends: Sequence[Buffer],
    colours: np.ndarray,
    chunk: int,
    is_native: bool,
    *args: Any,
) -> list[Any]:
    """The ends' derivative in each colour of the starts. `args` are the route's needs.

    It lies as the matrix does, with a row for each colour in reverse, and otherwise a column.
    """
    sweep = _along(route, dict(zip(route.needs, args)), is_native)
    total, dtype = int(colours.max()) + 1, route.graph.storage.algebra.dtype
    # XLA would sweep constant seeds while it compiles, and slowly.
    pieces = np.split(colours, np.cumsum([start.size for start in starts])[:-1])
    pieces = lax.optimization_barrier(pieces)

    def one(first: Any, careful: Any = None) -> Any:
        wanted = first + np.arange(chunk, dtype=INDEX)
        seeds = [jnp.where(own[:, None] == wanted, 1, dtype.type(-0.0)) for own in pieces]
        found = sweep(dict(zip(starts, seeds)), careful)
        columns = [found.get(end, _masked(end.size, chunk, dtype)) for end in ends]
        whole = jnp.concatenate(columns)[:, :total]
        return whole.T if route.reverse else whole  # while it is in the cache

    def put(result: Any, columns: Any, first: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(result, columns, first, 0 if route.reverse else 1)

    def attempt(state: Any) -> Any:
        result, done, careful = state
        first = jnp.minimum(done, max(total - chunk, 0))
        if route.is_mostly_turned:  # where masks cost more than a second copy of the code
            columns = lax.cond(careful, lambda: one(first, np.True_), lambda: one(first, np.False_))
        else:
            columns = one(first, careful)
        is_sound = careful | jnp.isfinite(columns.sum())
        return put(result, columns, first), done + is_sound * INDEX.type(chunk), careful | ~is_sound

    shape = sum(end.size for end in ends), total
    result = jnp.zeros(shape[::-1] if route.reverse else shape, dtype)
    if is_native:
        start = result, INDEX.type(0), np.False_
        return [lax.while_loop(lambda state: state[1] < total, attempt, start)[0].reshape(-1)]
    if total <= chunk:
        return [one(0).reshape(-1)]
    firsts = np.minimum(np.arange(0, total, chunk, dtype=INDEX), total - chunk)
    step = lambda result, first: (put(result, jax.checkpoint(one)(first), first), None)
    return [lax.scan(step, result, firsts)[0].reshape(-1)]


def _masked(rows: int, columns: int, dtype: Any) -> Any:
    return jnp.full((rows, columns), -0.0, dtype)


def _along(route: Route, known: Known, is_native: bool) -> Callable[[Columns, Any], Columns]:
    """Does now all that is the same for every column."""
    steps = [
        _product(step, known, is_native)
        if isinstance(step, Product)
        else _application(step, known, route.reverse, is_native)
        for step in route.steps
    ]

    def sweep(seeds: Columns, careful: Any) -> Columns:
        found = dict(seeds)
        for step in steps:
            for vertex, part in step(found, careful):
                found[vertex] = found[vertex] + part if vertex in found else part
        return found

    return sweep


def _entries(factor: Factor, known: Known) -> tuple[Any, Any, Any]:
    """Rows, columns and values. A dropped entry has a row past the last."""
    indices = factor.indices
    if isinstance(indices, np.ndarray):
        return indices[:, 0], np.ascontiguousarray(indices[:, 1]), known[factor.values]
    rows, columns = known[indices].reshape(-1, 2).T
    return rows, jnp.clip(columns, 0, factor.source.size - 1), known[factor.values]


def _by_rows(height: int, rows: Any, columns: Any, values: Any) -> tuple[Any, Any, Any]:
    if isinstance(rows, np.ndarray):
        return np.searchsorted(rows, np.arange(height + 1)).astype(INDEX), columns, values
    rows, order = lax.sort_key_val(rows, jnp.arange(len(rows), dtype=INDEX))
    starts = jnp.searchsorted(rows, jnp.arange(height + 1, dtype=INDEX)).astype(INDEX)
    return starts, columns[order], values[order]


def _multiplied(height: int, rows: Any, columns: Any, values: Any, x: Any) -> Any:
    terms = masked.times(values[:, None], True, x[columns], True)
    if isinstance(rows, np.ndarray) and np.array_equal(rows, np.arange(height)):
        return terms
    return _masked(height, x.shape[1], x.dtype).at[rows].add(terms, mode="drop")


def _product(step: Product, known: Known, is_native: bool) -> Step:
    height, matrices = step.target.size, [_entries(factor, known) for factor in step.factors]
    if is_native:
        matrices = [_by_rows(height, *own) for own in matrices]

    def apply(found: Columns, careful: Any) -> list[tuple[Buffer, Any]]:
        terms = [(*m, found[f.source]) for m, f in zip(matrices, step.factors) if f.source in found]
        parts = [found[source] for source in step.copied if source in found]
        if is_native and terms:
            places = np.arange(height + 1, dtype=INDEX)
            terms += [(places, places[:-1], np.ones(height, x.dtype), x) for x in parts]
            parts = [sparse_rows.multiply(terms, careful)]
        else:
            parts += [_multiplied(height, *term) for term in terms]
        return [(step.target, part) for part in parts]

    return apply


def _application(step: Application, known: Known, reverse: bool, is_native: bool) -> Step:
    about, call = step.about, step.about.call
    if step.layer and is_native:
        return _layer(step, known)
    if step.inside and is_native:
        assert call.equation
        zeros = lambda buffer: jnp.zeros(buffer.size, buffer.dtype)
        args = [zeros(buffer) if buffer.linear else known[buffer] for buffer in call.inputs]
        inside = (_pullback if call.equation.is_pulled else _scan)(step, args)
        before, after = (about.moving, about.kept)[:: -1 if reverse else 1]

        def through(found: Columns, careful: Any) -> Any:
            given = {i: found[b] for i, b in zip(before, step.sources) if b in found}
            results = inside(given, careful) if given else {}
            return [(b, results[i]) for i, b in zip(after, step.targets) if i in results]

        return through
    values = [known[buffer] for buffer in calls.coefficients(call)]
    if masked.is_product(about):
        exact, quick = (masked.of_product(about, values, reverse, 1, m) for m in (True, False))
    else:
        ways = masked.of_call, applications.on_columns
        exact, quick = (_turned(way(about, values, reverse)) for way in ways)

    def apply(found: Columns, careful: Any) -> Any:
        given = [found.get(source) for source in step.sources]
        if all(x is None for x in given):
            return []
        if is_native and masked.is_product(about):
            results = lax.cond(careful, exact, quick, given)
        else:
            results = (quick if careful is np.False_ else exact)(given)
        return [(target, y) for target, y in zip(step.targets, results) if y is not None]

    return apply


def _turned(applied: masked.Applied) -> masked.Applied:
    def apply(given: Sequence[Any]) -> list[Any]:
        dtype = next(x.dtype for x in given if x is not None)
        return [y.T.astype(dtype) for y in applied([None if x is None else x.T for x in given])]

    return apply


def layer_matrix(step: Application, known: Known, dtype: Any) -> Any:
    assert step.layer and (equation := step.about.call.equation)
    _, depth, height, _, side, is_flipped = step.layer
    matrix = equation.constants[side]
    if matrix is None:
        matrix = known[step.about.call.inputs[equation.ends[0].index(side)]]
    matrix = matrix.reshape(depth, height).T if is_flipped else matrix.reshape(height, depth)
    return unsigned(jnp.asarray(matrix, dtype))


def _layer(step: Application, known: Known) -> Step:
    assert step.layer
    (source,), (target,), (blocks, depth, height, *_) = step.sources, step.targets, step.layer
    starts, columns = depth * np.arange(height + 1), np.tile(np.arange(depth), height)

    def apply(found: Columns, careful: Any) -> Any:
        if (x := found.get(source)) is None:
            return []
        values = layer_matrix(step, known, x.dtype).reshape(-1)
        term = starts.astype(INDEX), columns.astype(INDEX), values, x.reshape(blocks * depth, -1)
        return [(target, sparse_rows.multiply([term], careful, blocks).reshape(target.size, -1))]

    return apply


def _opened(body: Body, route: Route, wanted: Sequence[Buffer]) -> Callable[..., Any]:
    """From a body's operands to the buffers `wanted`, and its sweep. Both go by number."""
    results = [*wanted, *route.needs]
    steps = schedule.schedule(body.graph.storage.program, results, keep_rules=False)
    kernels: Any = {s: cpu.compile_kernel(s) for s in steps if isinstance(s, Kernel) and s.loops}
    starts, ends = (body.sources, dict(enumerate(body.ends)))[:: -1 if route.reverse else 1]

    def at(args: Mapping[int, Any]) -> Any:
        values = runtime.run(steps, {body.inputs[i]: x for i, x in args.items()}, results, kernels)
        sweep = _along(route, dict(zip(route.needs, values[len(wanted) :])), True)

        def push(given: Mapping[int, Any], careful: Any) -> dict[int, Any]:
            seeds: Columns = {}
            for i, x in given.items():  # two results may be one vertex
                seeds[starts[i]] = seeds[starts[i]] + x if starts[i] in seeds else x
            found = sweep(seeds, careful)
            return {k: found[end] for k, end in ends.items() if end in found}

        return values[: len(wanted)], push

    return at


def _pullback(step: Application, args: Sequence[Any]) -> Callable[..., dict[int, Any]]:
    assert step.inside
    return _opened(*step.inside, [])(dict(enumerate(args)))[1]


def _scan(step: Application, args: Sequence[Any]) -> Callable[..., dict[int, Any]]:
    """Each step computes its own entries again. Only reverse keeps the carry of every step."""
    call = step.about.call
    assert step.inside and call.equation
    (body, route), (eqn, constants, *_) = step.inside, call.equation
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    numbers, carries = call.equation.ends[0], range(consts, consts + carried)
    operands = {i: jnp.ravel(x) for i, x in enumerate(constants) if i >= consts and x is not None}
    operands |= dict(zip(numbers, args))
    at = _opened(body, route, body.outputs[:carried])

    def grouped(arrays: Mapping[int, Any]) -> list[dict[int, Any]]:
        return [
            {i: x for i, x in arrays.items() if i < consts},
            {i: x for i, x in arrays.items() if i in carries},
            {
                i: x.reshape(length, -1, *x.shape[1:])
                for i, x in arrays.items()
                if i >= carries.stop
            },
        ]

    def push(given: Mapping[int, Any], careful: Any) -> dict[int, Any]:
        like = next(iter(given.values()))
        moving = [i for i in carries if i in body.sources]
        hidden = {i: _masked(body.sources[i].size, like.shape[1], like.dtype) for i in moving}
        changes = hidden | {numbers[i]: x for i, x in given.items()}
        fixed, start, slices = zip(grouped(operands), grouped(changes))

        def one(carry: Any, own: Any) -> Any:
            values, sweep = at(fixed[0] | carry[0] | own[0])
            found = sweep(fixed[1] | carry[1] | own[1], careful)
            after = (
                dict(zip(carries, values)),
                {i: found.get(i - consts, hidden[i]) for i in moving},
            )
            return after, {k: found[k] for k in step.about.kept if k >= carried and k in found}

        # With two steps in a turn, XLA need not copy the carry.
        (_, last), stacks = lax.scan(one, start, slices, length, eqn.params["reverse"], unroll=2)
        flat = {k: x.reshape(-1, like.shape[1]) for k, x in stacks.items()}
        return flat | {i - consts: x for i, x in last.items()}

    if not route.reverse:
        return push
    fixed, start, slices = grouped(operands)
    advance = lambda carry, own: (dict(zip(carries, at(fixed | carry | own)[0])), carry)
    history = lax.scan(advance, start, slices, length, eqn.params["reverse"])[1]

    def pull(given: Mapping[int, Any], careful: Any) -> dict[int, Any]:
        like = next(iter(given.values()))
        hidden = {i: _masked(b.size, like.shape[1], like.dtype) for i, b in body.sources.items()}
        last = {i: given.get(i - consts, x) for i, x in hidden.items() if i < carries.stop}
        stacks = {k: x.reshape(length, -1, like.shape[1]) for k, x in given.items() if k >= carried}

        def one(carry: Any, own: Any) -> Any:
            seeds = {i - consts: x for i, x in carry.items() if i in carries} | own[1]
            found = at(fixed | own[0])[1](seeds, careful)
            totals = {i: x + found[i] if i in found else x for i, x in carry.items() if i < consts}
            before = {i: found.get(i, hidden[i]) for i in carry if i in carries}
            return totals | before, {i: x for i, x in found.items() if i >= carries.stop}

        steps, backwards = (history | slices, stacks), not eqn.params["reverse"]
        first, stacked = lax.scan(one, last, steps, length, backwards, unroll=2)
        found = first | {i: x.reshape(-1, like.shape[1]) for i, x in stacked.items()}
        return {k: found[i] for k, i in enumerate(numbers) if i in found}

    return pull
