"""Chooses how to restate a scan."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs, rewrites, shards
from simjac._engine.loops import constants, counters, levels, nests, reads, recent
from simjac._engine.loops.drafts import Drafting, candidates
from simjac._engine.loops.writes import READS, Draft


class _Survey(NamedTuple):
    """Of the carries that can be drafts: their sizes, those with an addend, and those read.

    `places` gives two arrays for each draft, with a row for each step in turn: of what it reads,
    and of what it writes where the order matters. The size of the draft is no place.
    """

    drafts: dict[int, int]
    summed: set[int]
    read: set[int]
    adds: dict[int, np.ndarray]  # which of a step's writes do
    places: jaxprs.Closed


Places = dict[int, tuple[np.ndarray, np.ndarray]]


def _avals(eqn: Any) -> list[Any]:
    return [var.aval for var in eqn.invars]


def _with_drafts(given: counters.Parts, drafts: Collection[int]) -> counters.Parts:
    carry = {k: Draft.of(k, own) if k in drafts else own for k, own in given.carry.items()}
    return given._replace(carry=carry)


def _survey(eqn: Any, drafts: set[int]) -> _Survey:
    drafting, summed, read, length = Drafting(), set[int](), set(), eqn.params["length"]
    sizes, adds = {k: eqn.outvars[k].aval.size for k in sorted(drafts)}, {}

    def places(*args: Any) -> list[Any]:
        carry, _, taken = drafting.scan(eqn, _with_drafts(counters.parts(eqn, args)[0], drafts))
        found, none = [], jnp.zeros((length, 0), np.int32)
        for k in sizes:
            writes, written = carry[k].merged(), none
            summed.update(k for own in writes if own.places is None)
            read.update([k] * bool(taken[k]))
            for at, _, overwrites, _ in writes:
                if at is not None and (taken[k] or overwrites.any()):
                    written, adds[k] = at.reshape(length, -1), ~overwrites.reshape(length, -1)[0]
            found += [jnp.hstack([none, *taken[k]])[:: -1 if eqn.params["reverse"] else 1], written]
        return found

    traced = jaxprs.trace(places if drafts else lambda *_: [], _avals(eqn))
    if drafting.escaped:
        return _survey(eqn, drafts - drafting.escaped)
    return _Survey(sizes, summed, read, adds, jaxprs.pruned(traced))


def _places(eqn: Any, survey: _Survey, known: Sequence[Any]) -> Places:
    """None are given unless some are read, and all are constant."""
    # The survey read each draft as it was at the start.
    numbered = enumerate(known, -jaxprs.scan_groups(eqn)[0])
    known = [None if k in survey.drafts else value for k, value in numbered]
    if not (survey.read and constants.suffice(survey.places, known)):
        return {}
    found = constants.run(survey.places, eqn, known)
    return dict(zip(survey.drafts, zip(found[::2], found[1::2])))


def _groups(eqn: Any, sizes: Mapping[int, int], places: Places) -> list[np.ndarray] | None:
    """Rows of the scanned operands. None unless the groups are few."""
    *starts, total = itertools.accumulate(sizes.values(), initial=0)
    numbered = [
        [np.where(at < size, start + at.astype(np.int64), total) for at in places[k]]
        for (k, size), start in zip(sizes.items(), starts)
    ]
    most = min(tuning.MAX_LEVELS, max(tuning.MAX_MAPPED_SIZE // total, 1))
    taken, written = map(np.hstack, zip(*numbered))
    groups, last = levels.groups(taken, written, total, most), eqn.params["length"] - 1
    return groups and [last - own[::-1] if eqn.params["reverse"] else own for own in groups]


def _drafted(eqn: Any, drafts: Collection[int], groups: Any, kept: Any, *args: Any) -> list[Any]:
    whole, ends = counters.parts(eqn, args)
    groups = groups if groups and len(groups) > 1 else None
    carry, stacks, drafting = whole.carry, [], Drafting()
    for given in map(whole.rows, groups) if groups else [whole]:
        given = _with_drafts(given._replace(carry=carry), drafts)
        carry, stacked, _ = drafting.scan(eqn, given, kept)
        assert not drafting.escaped
        carry = {k: own.finished() if k in drafts else own for k, own in carry.items()}
        stacks.append(stacked)
    if groups:
        stacked = [jnp.concatenate(own)[np.argsort(np.hstack(groups))] for own in zip(*stacks)]
    return [value for _, value in sorted((carry | ends).items())] + stacked


def _traced(eqn: Any, drafts: Collection[int], groups: Any, kept: Any) -> jaxprs.Closed:
    return jaxprs.pruned(jaxprs.trace(partial(_drafted, eqn, drafts, groups, kept), _avals(eqn)))


def _repeats_a_loop(eqn: Any, groups: Sequence[np.ndarray]) -> bool:
    """Whether no steps would run together, and each would have its own copy of an inner loop."""
    is_serial = len(groups) == eqn.params["length"] > tuning.MAX_COPIED_LOOPS
    return is_serial and jaxprs.contains(eqn.params["jaxpr"], {"scan", "while"})


def _without_loops(
    eqn: Any, survey: _Survey, places: Places, is_sparse: bool
) -> jaxprs.Closed | None:
    groups = _groups(eqn, survey.drafts, places) if places else None
    if survey.read and groups is None:
        return None
    if groups and _repeats_a_loop(eqn, groups):
        # Only the pattern of a loop that reads far back is worth so much code.
        if not is_sparse or survey.read <= _recent(survey, places, math.inf).keys():
            return None
    found = _traced(eqn, survey.drafts, groups, {})
    scans = [own for own in found.jaxpr.eqns if own.primitive.name == "scan"]
    # A loop of large steps is about as quick as it stands, and far sooner planned.
    most = max(tuning.MAX_UNLOOPED_SIZE, 4 * max(aval.size for aval in _avals(eqn)))
    return found if all(rewrites.mapped_scan(own, most) for own in scans) else None


def _recent(survey: _Survey, places: Places, depth: float) -> dict[int, recent.Recent]:
    return {
        k: own
        for k in sorted(survey.read & places.keys() & survey.adds.keys())
        if (own := recent.found(*places[k], survey.adds[k], survey.drafts[k]))
        and own.depth <= depth
    }


def _flattened(eqn: Any, known: Sequence[Any], depth: float) -> jaxprs.Closed | None:
    """A nest of loops as one, if that will carry only its last writes."""
    if not (found := nests.flattened(eqn)):
        return None
    jaxpr = found.jaxpr
    (loop,) = (own for own in jaxpr.eqns if own.primitive.name == "scan")
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*found.consts, *known]))
    known = [var.val if isinstance(var, Literal) else values.get(var) for var in loop.invars]
    survey = _survey(loop, candidates(loop))
    gains = _recent(survey, _places(loop, survey, known), depth) or _flattened(loop, known, depth)
    return found if gains else None


def state_size(eqn: Any) -> int:
    """The entries of a scan's carry that are neither counters nor drafts."""
    counted = set(counters.strides(eqn))
    survey = _survey(eqn, candidates(eqn) - counted)
    state = set(range(jaxprs.scan_groups(eqn)[1])) - counted - set(survey.drafts)
    return sum(eqn.outvars[k].aval.size for k in state)


def restated(
    eqn: Any, known: Sequence[Any], moving: Sequence[int], is_sparse: bool, depth: float
) -> jaxprs.Closed | None:
    """`known` has each operand that is constant, and None for the others.

    Unless the result `is_sparse`, the writes of at most `depth` steps may stand for an array.
    """
    depth = math.inf if is_sparse else depth
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    if eqn.effects or not shards.is_local(eqn) or not 0 < length <= tuning.MAX_MAPPED_SIZE:
        return None
    counted = counters.strides(eqn)
    others = set(range(carried)) - set(counted)
    survey = _survey(eqn, candidates(eqn) & others)
    places = _places(eqn, survey, known)
    if carried and others == set(survey.drafts):
        if found := _without_loops(eqn, survey, places, is_sparse):
            return found
    if others - survey.drafts.keys() and (found := _flattened(eqn, known, depth)):
        return found
    kept = _recent(survey, places, depth)
    written = survey.drafts.keys() - survey.summed - survey.read | kept.keys()
    is_fixed = lambda i: i < consts or i - consts in counted
    may_read = any(map(is_fixed, moving)) and jaxprs.contains(eqn.params["jaxpr"], READS)
    if written or counted and may_read:
        return _traced(eqn, written, None, kept)
    return reads.hoisted(eqn, moving)
