"""Chooses how to restate a scan."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs, rewrites, shards
from simjac._engine.limits import MAX_INDEX
from simjac._engine.loops import constants, counters, levels, reads
from simjac._engine.loops.drafts import READS, Draft, Drafting, candidates


class _Survey(NamedTuple):
    """Of the carries that can be drafts: all, those with an addend, and those that are read.

    `places` has a row for each step in turn, of what it reads, and one of what it writes where the
    order matters. It numbers the entries of all those drafts, and `size` is no place.
    """

    drafts: set[int]
    summed: set[int]
    read: set[int]
    places: jaxprs.Closed
    size: int


def _avals(eqn: Any) -> list[Any]:
    return [var.aval for var in eqn.invars]


def _with_drafts(given: counters.Parts, drafts: Collection[int]) -> counters.Parts:
    carry = {k: Draft(k, own) if k in drafts else own for k, own in given.carry.items()}
    return given._replace(carry=carry)


def _survey(eqn: Any, drafts: set[int]) -> _Survey | None:
    drafting, summed, read, length = Drafting(), set(), set(), eqn.params["length"]
    sizes = {k: eqn.outvars[k].aval.size for k in sorted(drafts)}
    starts, total = np.cumsum([0, *sizes.values()]).tolist(), sum(sizes.values())

    def places(*args: Any) -> list[Any]:
        carry, _, taken = drafting.scan(eqn, _with_drafts(counters.parts(eqn, args)[0], drafts))
        found: Any = [[jnp.zeros((length, 0), np.int32)] for _ in range(2)]
        for (k, size), start in zip(sizes.items(), starts):
            writes = carry[k].merged()
            listed = [own for own in writes if own.places is not None]
            summed.update([k] * (len(listed) < len(writes)))
            read.update([k] * bool(taken[k]))
            found[0] += [start + at[:: -1 if eqn.params["reverse"] else 1] for at in taken[k]]
            for at, _, overwrites in listed:
                if taken[k] or overwrites.any():
                    found[1].append(jnp.where(at < size, start + at, total).reshape(length, -1))
        return list(map(jnp.hstack, found))

    if not 0 < total < MAX_INDEX:
        return None
    traced = jaxprs.trace(places, _avals(eqn))
    if drafting.escaped:
        return _survey(eqn, drafts - drafting.escaped)
    return _Survey(drafts, summed, read, jaxprs.pruned(traced), total)


def _groups(eqn: Any, survey: _Survey, known: Sequence[Any]) -> list[np.ndarray] | None:
    """Rows of the scanned operands. None unless the places are constant, and the groups few."""
    length, consts = eqn.params["length"], jaxprs.scan_groups(eqn)[0]
    # The survey read each draft as it was at the start.
    known = [None if k in survey.drafts else value for k, value in enumerate(known, -consts)]
    if not constants.suffice(survey.places, known):
        return None
    taken, written = constants.run(survey.places, survey.places, known)
    most = min(tuning.MAX_LEVELS, max(tuning.MAX_MAPPED_SIZE // survey.size, 1))
    groups = levels.groups(taken, written, survey.size, most)
    return groups and [length - 1 - own[::-1] if eqn.params["reverse"] else own for own in groups]


def _drafted(eqn: Any, drafts: Collection[int], groups: Any, *args: Any) -> list[Any]:
    whole, ends = counters.parts(eqn, args)
    groups = groups if groups and len(groups) > 1 else None
    carry, stacks, drafting = whole.carry, [], Drafting()
    for given in map(whole.rows, groups) if groups else [whole]:
        carry, stacked, _ = drafting.scan(eqn, _with_drafts(given._replace(carry=carry), drafts))
        assert not drafting.escaped
        carry = {k: own.finished() if k in drafts else own for k, own in carry.items()}
        stacks.append(stacked)
    if groups:
        stacked = [jnp.concatenate(own)[np.argsort(np.hstack(groups))] for own in zip(*stacks)]
    return [value for _, value in sorted((carry | ends).items())] + stacked


def _traced(eqn: Any, drafts: Collection[int], groups: Any = None) -> jaxprs.Closed:
    return jaxprs.pruned(jaxprs.trace(partial(_drafted, eqn, drafts, groups), _avals(eqn)))


def _without_loops(eqn: Any, survey: _Survey | None, known: Sequence[Any]) -> jaxprs.Closed | None:
    groups = None
    if survey and survey.read and (groups := _groups(eqn, survey, known)) is None:
        return None
    found = _traced(eqn, survey.drafts if survey else (), groups)
    scans = [own for own in found.jaxpr.eqns if own.primitive.name == "scan"]
    # A loop of large steps is about as quick as it stands, and far sooner planned.
    most = max(tuning.MAX_UNLOOPED_SIZE, 4 * max(aval.size for aval in _avals(eqn)))
    return found if all(rewrites.mapped_scan(own, most) for own in scans) else None


def state_size(eqn: Any) -> int:
    """The entries of a scan's carry that are neither counters nor drafts."""
    counted = set(counters.strides(eqn))
    survey = _survey(eqn, candidates(eqn) - counted)
    state = set(range(jaxprs.scan_groups(eqn)[1])) - counted - (survey.drafts if survey else set())
    return sum(eqn.outvars[k].aval.size for k in state)


def restated(eqn: Any, known: Sequence[Any], moving: Sequence[int]) -> jaxprs.Closed | None:
    """`known` has each operand that is constant, and None for the others."""
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    if eqn.effects or shards.types_of(eqn) or not 0 < length <= tuning.MAX_MAPPED_SIZE:
        return None
    counted = counters.strides(eqn)
    others = set(range(carried)) - set(counted)
    survey = _survey(eqn, candidates(eqn) & others)
    is_parallel = carried and others == (survey.drafts if survey else set())
    if is_parallel and (found := _without_loops(eqn, survey, known)):
        return found
    written = survey.drafts - survey.summed - survey.read if survey else set()
    is_fixed = lambda i: i < consts or i - consts in counted
    may_read = any(map(is_fixed, moving)) and jaxprs.contains(eqn.params["jaxpr"], READS)
    if written or counted and may_read:
        return _traced(eqn, written)
    return reads.hoisted(eqn, moving)
