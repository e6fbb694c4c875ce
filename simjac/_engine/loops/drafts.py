"""Runs a scan with some carries as *drafts*, which only note what is written to them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from simjac._engine import tuning
from simjac._engine.jaxpr import conds, jaxprs, parameters, walk
from simjac._engine.limits import MAX_INDEX
from simjac._engine.loops import counters
from simjac._engine.loops.recent import Recent
from simjac._engine.loops.writes import READS, Draft, Write, is_draft, only_where, touched, write_of

_WRITES = "dynamic_update_slice", "scatter", "scatter-add", "scatter-sub"
_SUMS = "add", "add_any", "sub"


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
        if not is_draft(value):
            return value
        self.escaped.add(value.number)
        return value.start

    def _selected(self, which: Any, cases: Sequence[Any]) -> Any:
        first = cases[0]
        if not all(is_draft(own) and own.number == first.number for own in cases):
            return lax.select_n(which, *map(self._plain, cases))
        is_shared = [all(w is own[0] for w in own) for own in zip(*(c.writes for c in cases))]
        shared, size = [*is_shared, False].index(False), jnp.size(first.start)
        return replace(first, writes=first.writes[:shared]).written(
            *(
                only_where(which.astype(np.int32) == i, write, size)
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
        if name == "select_n" and not is_draft(first):
            return [self._selected(jnp.asarray(first), args[1:])]
        if name == "cond" and not is_draft(first) and conds.as_selects(eqn, True):
            run = lambda branch: walk.propagate(branch, args[1:], self._equation)
            cases = zip(*map(run, eqn.params["branches"]))
            return [self._selected(jnp.asarray(first), own) for own in cases]
        if name in ("add", "add_any") and not is_draft(first):
            first, args = args[1], args[::-1]
        if not is_draft(first) or any(map(is_draft, args[1:])):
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
            return [first.written(write_of(eqn, args))]
        if name == "scatter-mul" and eqn.params["unique_indices"]:
            places, factors, overwrites, tile = write_of(eqn, args)
            if first.can_read(tile):
                products = self._read(first, places, tile) * factors
                return [first.written(Write(places, products, ~overwrites, tile))]
        if name in READS and first.can_read((read := touched(eqn, args))[1]):
            (stale,) = jaxprs.as_function(eqn)(first.start, *args[1:])
            return [self._read(first, *read, stale.ravel()).reshape(shape)]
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
            write = write_of(eqn, args)
            return *found[0][1], write._replace(overwrites=np.zeros_like(write.overwrites))
        return None

    def _equation(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        with jaxprs.as_written(eqn):
            if any(map(is_draft, args)) and (results := self._on_drafts(eqn, args)):
                return results
            results = jaxprs.as_function(eqn)(*(args := list(map(self._plain, args))))
            if (additions := self._additions(eqn, args)) is not None:
                self._patches[id(results[0])] = results[0], additions
            return results

    def _inner(self, eqn: Any, args: list[Any]) -> Sequence[Any] | None:
        if not eqn.params["length"]:
            return None
        given, ends = counters.parts(eqn, args, [i for i, own in enumerate(args) if is_draft(own)])
        consts, stacks = (list(map(self._plain, own)) for own in (given.consts, given.stacks))
        closed = functools.partial(replace, is_readable=False)
        carry = {k: closed(v) if is_draft(v) else v for k, v in given.carry.items()}
        given = given._replace(consts=consts, carry=carry, stacks=stacks)
        carry, stacked, _ = self.scan(eqn, given)
        return [value for _, value in sorted((carry | ends).items())] + stacked

    def _of_a_step(self, draft: Draft, after: Any, reads: list[Any], length: int) -> list[Write]:
        if is_draft(after) and after.number == draft.number:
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
        drafts = {k: own for k, own in given.carry.items() if is_draft(own)}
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
