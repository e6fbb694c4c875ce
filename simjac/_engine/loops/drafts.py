"""Runs a scan with some carries as *drafts*, which only note what is written to them."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from simjac._engine import tuning
from simjac._engine.jaxpr import conds, jaxprs, parameters, walk
from simjac._engine.limits import MAX_INDEX
from simjac._engine.loops import counters
from simjac._engine.loops.recent import Recent

READS = "dynamic_slice", "gather"
_WRITES = "dynamic_update_slice", "scatter", "scatter-add", "scatter-sub"
_SUMS = "add", "add_any", "sub"


class Write(NamedTuple):
    """Values for flat places, in order; a place past the end is none. With no places, an addend.

    If they are one `tile` of the array, any other of that shape is the same or apart from it.
    """

    places: Any
    values: Any
    overwrites: np.ndarray = np.zeros(0, bool)
    tile: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Draft:
    """The carry of this number: `start`, and then the writes.

    `recent` says of each place that a step reads whether an earlier one wrote it, and what.
    """

    number: int
    start: Any
    places: Any  # made outside the loop, whose steps would otherwise look as large as the array
    writes: tuple[Write, ...] = ()
    is_readable: bool = True
    recent: tuple[Any, Any] | None = None

    @classmethod
    def of(cls, number: int, start: Any) -> "Draft":
        return cls(number, start, _numbered(jnp.shape(start)))

    def written(self, *writes: Write) -> "Draft":
        return replace(self, writes=(*self.writes, *writes))

    def can_read(self, tile: tuple[int, ...] | None) -> bool:
        """Each value of an unlike write costs a select."""
        if not self.is_readable or any(own.places is None for own in self.writes):
            return False
        unlike = (own.places.size for own in self.writes if tile is None or own.tile != tile)
        return sum(unlike) <= tuning.MAX_UNROLLED_STEPS

    def at(self, places: Any, values: Any, tile: tuple[int, ...] | None) -> Any:
        """What the writes make of the values at these places."""
        is_inside = places < jnp.size(self.start)
        for write in self.writes:
            is_alike = tile is not None and write.tile == tile
            for at, new, overwrites in [write[:3]] if is_alike else zip(*write[:3]):
                new = new if overwrites.all() else values + new
                values = jnp.where((places == at) & is_inside, new, values)
        return values

    def merged(self) -> list[Write]:
        """At most one addend, and one list. Their order matters only if that overwrites."""
        addends = [own.values for own in self.writes if own.places is None]
        found = [Write(None, functools.reduce(jnp.add, addends))] if addends else []
        if listed := [own for own in self.writes if own.places is not None]:
            places, values, overwrites, _ = zip(*listed)
            found.append(Write(jnp.hstack(places), jnp.hstack(values), np.hstack(overwrites)))
        return found

    def finished(self) -> Any:
        array = jnp.asarray(self.start)
        for own in self.merged():
            array = array + own.values if own.places is None else _applied(array, *own[:3])
        return array


def _numbered(shape: Sequence[int]) -> Any:
    return jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _applied(array: Any, places: Any, values: Any, overwrites: np.ndarray) -> Any:
    flat = array.ravel()
    if overwrites.any():
        # XLA does not say which of two writes to one place wins, so the earlier ones are dropped.
        times = np.arange(len(overwrites), dtype=np.int32)
        last = jnp.zeros(flat.size, np.int32).at[places].max(times * overwrites, mode="drop")
        places = jnp.where(last.at[places].get(mode="clip") <= times, places, flat.size)
        flat = flat.at[places[overwrites]].set(values[overwrites], mode="drop")
    if not overwrites.all():
        adds = ~overwrites if overwrites.any() else slice(None)
        flat = flat.at[places[adds]].add(values[adds], mode="drop")
    return flat.reshape(array.shape)


def _places(eqn: Any, args: Sequence[Any]) -> tuple[Any, tuple[int, ...] | None]:
    """Those that a read or a write touches, and their shape if they are one tile."""
    name, params, aval = eqn.primitive.name, eqn.params, eqn.invars[0].aval
    every = args[0].places if _is_draft(args[0]) else _numbered(aval.shape)
    if name.startswith("dynamic_"):
        sizes = params["slice_sizes"] if name in READS else jnp.shape(args[1])
        places = lax.dynamic_slice_p.bind(every, *args[2 - (name in READS) :], slice_sizes=sizes)
    else:
        dims, sizes = params["dimension_numbers"], params.get("slice_sizes")
        if name != "gather":
            window, single = iter(dims.update_window_dims), (*dims[1], *dims.operand_batching_dims)
            sizes = [1 if d in single else args[2].shape[next(window)] for d in range(aval.ndim)]
        modes = lax.GatherScatterMode
        is_read = name == "gather" and params["mode"] != modes.FILL_OR_DROP
        is_clamped = is_read or params["mode"] == modes.CLIP
        how: Any = dict(mode="clip") if is_clamped else dict(mode="fill", fill_value=aval.size)
        places = lax.gather(every, args[1], lax.GatherDimensionNumbers(*dims), sizes, **how)
    is_tile = places.size == math.prod(sizes) and all(
        n in (1, m) for n, m in zip(sizes, aval.shape)
    )
    return places.ravel(), tuple(sizes) if is_tile else None


def _write(eqn: Any, args: Sequence[Any]) -> Write:
    name, (places, tile) = eqn.primitive.name, _places(eqn, args)
    values = jnp.ravel(args[1 if name == "dynamic_update_slice" else 2])
    overwrites = np.full(values.size, not name.startswith("scatter-"))
    return Write(places, -values if name == "scatter-sub" else values, overwrites, tile)


def _only_where(is_chosen: Any, write: Write, size: int) -> Write:
    if write.places is None:
        return Write(None, jnp.where(is_chosen, write.values, jnp.zeros_like(write.values)))
    if jnp.ndim(is_chosen):
        is_chosen = is_chosen.ravel().at[write.places].get(mode="clip")
    return write._replace(places=jnp.where(is_chosen, write.places, size))


def _is_draft(value: Any) -> bool:
    return isinstance(value, Draft)


def is_worth_stacking(entries: int, size: int) -> bool:
    """For so many reads or writes in all, of an array of this size."""
    return entries <= min(tuning.MAX_TOUCHES * size, max(tuning.MAX_MAPPED_SIZE, 2 * size))


def candidates(eqn: Any) -> set[int]:
    """The carries that may be drafts, as far as their first uses show."""
    jaxpr, (consts, carried) = jaxprs.closed(eqn.params["jaxpr"]).jaxpr, jaxprs.scan_groups(eqn)
    known = *READS, *_WRITES, *_SUMS, "scatter-mul", "select_n"
    is_kept = lambda own: own.primitive.name in known or counters.is_copy(own)
    others = (own for own in jaxpr.eqns if not (is_kept(own) or jaxprs.holds_code(own)))
    used = {var for own in others for var in walk.variables(own.invars)}
    return {
        k
        for k, var in enumerate(jaxpr.invars[consts:][:carried])
        if var not in used
        and 0 < var.aval.size < MAX_INDEX
        and jnp.issubdtype(var.aval.dtype, jnp.number)
    }


class Drafting:
    """The results are right only if no draft has `escaped`, by being used in some other way."""

    def __init__(self) -> None:
        self.escaped: set[int] = set()
        self._reads: list[tuple[int, Any]] = []
        # By id: arrays of zeros with a few additions, as JAX makes to transpose a read.
        self._patches: dict[int, tuple[Any, tuple[Write, ...]]] = {}

    def _plain(self, value: Any) -> Any:
        if not _is_draft(value):
            return value
        self.escaped.add(value.number)
        return value.start

    def _selected(self, which: Any, cases: Sequence[Any]) -> Any:
        first = cases[0]
        if not all(_is_draft(own) and own.number == first.number for own in cases):
            return lax.select_n(which, *map(self._plain, cases))
        is_shared = [all(w is own[0] for w in own) for own in zip(*(c.writes for c in cases))]
        shared, size = [*is_shared, False].index(False), jnp.size(first.start)
        return replace(first, writes=first.writes[:shared]).written(
            *(
                _only_where(which.astype(np.int32) == i, write, size)
                for i, case in enumerate(cases)
                for write in case.writes[shared:]
            )
        )

    def _on_drafts(self, eqn: Any, args: list[Any]) -> Sequence[Any] | None:
        name, first = eqn.primitive.name, args[0]
        if (body := counters.plain_body(eqn)) is not None:
            return walk.propagate(body, args, self._equation)
        if not parameters.are_understood(eqn):
            return None
        if name == "scan":
            return self._inner(eqn, args)
        if name == "select_n" and not _is_draft(first):
            return [self._selected(jnp.asarray(first), args[1:])]
        if name == "cond" and not _is_draft(first) and conds.as_selects(eqn, True):
            run = lambda branch: walk.propagate(branch, args[1:], self._equation)
            cases = zip(*map(run, eqn.params["branches"]))
            return [self._selected(jnp.asarray(first), own) for own in cases]
        if name in ("add", "add_any") and not _is_draft(first):
            first, args = args[1], args[::-1]
        if not _is_draft(first) or any(map(_is_draft, args[1:])):
            return None
        if counters.is_copy(eqn):
            return args
        shape = eqn.outvars[0].aval.shape
        if name in _SUMS and shape == jnp.shape(first.start):
            if name != "sub" and id(args[1]) in self._patches and args[1].shape == shape:
                return [first.written(*self._patches[id(args[1])][1])]
            addend = jnp.broadcast_to(args[1], shape)
            return [first.written(Write(None, -addend if name == "sub" else addend))]
        if name in _WRITES:
            return [first.written(_write(eqn, args))]
        if name == "scatter-mul" and eqn.params["unique_indices"]:
            places, factors, overwrites, tile = _write(eqn, args)
            if first.can_read(tile):
                products = self._read(first, places, tile) * factors
                return [first.written(Write(places, products, ~overwrites, tile))]
        if name in READS and first.can_read((touched := _places(eqn, args))[1]):
            (stale,) = jaxprs.as_function(eqn)(first.start, *args[1:])
            return [self._read(first, *touched, stale.ravel()).reshape(shape)]
        return None

    def _read(self, draft: Draft, places: Any, tile: Any, values: Any = None) -> Any:
        """`values` are those that the places had before the loop."""
        if values is None:
            values = jnp.ravel(draft.start).at[places].get(mode="clip")
        if draft.recent:
            done = sum(at.size for number, at in self._reads if number == draft.number)
            is_written, written = (own[done : done + places.size] for own in draft.recent)
            values = jnp.where(is_written, written, values)
        self._reads.append((draft.number, places))
        return draft.at(places, values, tile)

    def _additions(self, eqn: Any, args: list[Any]) -> tuple[Write, ...] | None:
        """Those that make its result, if that is a patch."""
        name, found = eqn.primitive.name, [self._patches.get(id(arg)) for arg in args]
        if name == "broadcast_in_dim" and isinstance(eqn.invars[0], Literal):
            return None if np.any(eqn.invars[0].val) or not eqn.outvars[0].aval.ndim else ()
        if not (found and found[0] and parameters.are_understood(eqn)):
            return None
        if name in ("add", "add_any") and found[1]:
            is_alike = jnp.shape(args[0]) == jnp.shape(args[1])
            return found[0][1] + found[1][1] if is_alike else None
        if name == "scatter-add" or name == "dynamic_update_slice" and not found[0][1]:
            write = _write(eqn, args)
            return *found[0][1], write._replace(overwrites=np.zeros_like(write.overwrites))
        return None

    def _equation(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        with jaxprs.as_written(eqn):
            if any(map(_is_draft, args)) and (results := self._on_drafts(eqn, args)):
                return results
            results = jaxprs.as_function(eqn)(*(args := list(map(self._plain, args))))
            if (additions := self._additions(eqn, args)) is not None:
                self._patches[id(results[0])] = results[0], additions
            return results

    def _inner(self, eqn: Any, args: list[Any]) -> Sequence[Any] | None:
        if not eqn.params["length"]:
            return None
        given, ends = counters.parts(eqn, args, [i for i, own in enumerate(args) if _is_draft(own)])
        consts, stacks = (list(map(self._plain, own)) for own in (given.consts, given.stacks))
        closed = functools.partial(replace, is_readable=False)
        carry = {k: closed(v) if _is_draft(v) else v for k, v in given.carry.items()}
        given = given._replace(consts=consts, carry=carry, stacks=stacks)
        carry, stacked, _ = self.scan(eqn, given)
        return [value for _, value in sorted((carry | ends).items())] + stacked

    def _of_a_step(self, draft: Draft, after: Any, reads: list[Any], length: int) -> list[Write]:
        if _is_draft(after) and after.number == draft.number:
            writes = after.merged()
            listed = [own for own in writes if own.places is not None]
            entries = length * sum(at.size for at in (*reads, *(own.places for own in listed)))
            is_ordered = reads or any(own.overwrites.any() for own in listed)
            has_addend = len(listed) < len(writes)
            if is_worth_stacking(entries, jnp.size(draft.start)) and not (
                is_ordered and has_addend
            ):
                return writes
        self._plain(after)
        self.escaped.add(draft.number)
        return []

    def _as_overwrite(self, draft: Draft, write: Write) -> Write:
        if write.overwrites.all():
            return write
        total = self._read(draft, write.places, None) + write.values
        values = jnp.where(write.overwrites, write.values, total)
        return Write(write.places, values, np.ones_like(write.overwrites))

    def scan(
        self, eqn: Any, given: counters.Parts, recent: Mapping[int, Recent] = {}
    ) -> tuple[dict[int, Any], list[Any], dict[int, list[Any]]]:
        """The last carry, the stacked results, and where each step reads each draft.

        A step sees what earlier ones wrote only in the drafts that have `recent`.
        """
        body, carried = jaxprs.closed(eqn.params["jaxpr"]), jaxprs.scan_groups(eqn)[1]
        drafts = {k: own for k, own in given.carry.items() if _is_draft(own)}
        writes, outer = dict[int, list[Write]](), self._reads

        def step(carry: dict[int, Any], rows: Any) -> tuple[dict[int, Any], Any]:
            self._reads = []
            seen = {k: own.read(carry[k], *rows[2][k]) for k, own in recent.items()}
            fresh = {k: replace(own, writes=(), recent=seen.get(k)) for k, own in drafts.items()}
            held = carry | given.steady | rows[0] | fresh
            args = [*given.consts, *(held[k] for k in range(carried)), *rows[1]]
            results = walk.propagate(body, args, self._equation)
            reads = {
                k: [at for n, at in self._reads if n == own.number] for k, own in drafts.items()
            }
            for k, own in drafts.items():
                writes[k] = self._of_a_step(own, results[k], reads[k], given.length)
            for k, own in recent.items():
                writes[k] = [self._as_overwrite(fresh[k], *writes[k])]
                results[k] = own.after(carry[k], writes[k][0].values)
            noted = {k: [write[:2] for write in own] for k, own in writes.items()}
            stacked = list(map(self._plain, results[carried:]))
            return {k: self._plain(results[k]) for k in carry}, (stacked, noted, reads)

        carry = {k: own for k, own in given.carry.items() if k not in drafts}
        reverse, unroll = eqn.params["reverse"], eqn.params["unroll"]
        for k, plan in recent.items():
            carry[k] = jnp.zeros(plan.depth * plan.width, eqn.outvars[k].aval.dtype)
        tables = {k: own.rows(reverse) for k, own in recent.items()}
        rows = given.counts, given.stacks, tables, jnp.arange(given.length)  # `vmap` needs one
        carry, (stacked, noted, reads) = lax.scan(step, carry, rows, reverse=reverse, unroll=unroll)
        self._reads, in_turn = outer, lambda stack: stack[:: -1 if reverse else 1].ravel()
        for k, draft in drafts.items():
            for own, (places, values) in zip(writes[k], noted[k]):
                if places is None:
                    own = Write(None, values.sum(0, values.dtype))
                else:
                    overwrites = np.tile(own.overwrites, given.length)
                    own = Write(in_turn(places), in_turn(values), overwrites)
                draft = draft.written(own)
            carry[k] = draft
        return carry, stacked, reads
