"""Reading a user's energy, with the jax-md neighbour lists that it uses, which are kept current."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from simjac import _neighbors
from simjac._common.operands import replaced
from simjac._common.refusal import Fault
from simjac._engine.extend import devices
from simjac.simulate._arguments import Layout
from simjac.simulate._chart import Configuration, positions
from simjac.simulate._potential import Lists, Potential, program_for
from simjac.simulate._reading import check_range, is_hoisted, is_opaque, is_operand, one_number

F = TypeVar("F", bound=Callable[..., Any])

_LIST_ERRORS = {
    _neighbors.CELLS_TOO_SMALL: "a neighbour list's cells are too small. Allocate it again.",
    _neighbors.ELSEWHERE: "a neighbour list among params was made from other coordinates than "
    "these. Update it at the start; if the energy takes displacements, close over the list.",
    _neighbors.TOO_FEW_IMAGES: "the atoms have spread beyond the images that their neighbour list "
    "tries. Wrap them into the cell, and run in shorter stretches.",
    _neighbors.SCATTERED: "the particles have flown too far for their neighbour list. Lower dt.",
    _neighbors.OVERFLOW: "a neighbour list has overflowed, and cannot grow under jit or vmap. "
    "Allocate it with a larger capacity_multiplier or extra_capacity.",
}


def in_full_precision(function: F) -> F:
    """A GPU would otherwise multiply float32 matrices with ten bits."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return run  # type: ignore[return-value]


def entry_point(function: F) -> F:
    """What each public function of an energy needs round it."""
    return devices.per_device(in_full_precision(function))


def _split(items: Any, chosen: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    """The chosen items, and a function that puts new ones in their places."""
    places = [i for i, item in enumerate(items) if chosen(item)]
    return [items[i] for i in places], partial(replaced, items, places)


def _place(item: Any, among: list[Any]) -> int | None:
    return next((k for k, other in enumerate(among) if other is item), None)


def _equations(caller: str, residual: Any, x: jax.Array) -> jax.Array:
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(residual)]
    if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves):
        found = ", ".join(str(leaf.dtype) for leaf in leaves)
        raise TypeError(
            f"{caller} needs a residual of real floats, but found {found}. Give the real and "
            "imaginary parts of a complex one apart."
        )
    if (size := sum(leaf.size for leaf in leaves)) != x.size:
        raise ValueError(
            f"{caller} needs as many equations as unknowns, but the residual has {size} numbers "
            f"and the start {x.size}. For a best fit, minimize the sum of the squares."
        )
    return jnp.concatenate(leaves, dtype=x.dtype).reshape(x.shape)


class Energy:
    """`energy(layout.restore(x), *params)`, or a residual, which stands where the forces do."""

    def __init__(
        self,
        caller: str,
        energy: Callable[..., Any],
        layout: Layout,
        params: tuple[Any, ...],
        is_residual: bool = False,
    ) -> None:
        self.is_residual, name = is_residual, "residual" if is_residual else "energy"
        if not callable(energy):
            raise TypeError(f"{caller} needs the {name} as a function, but found {energy!r}.")
        if not isinstance(params, tuple):
            raise TypeError(f"{caller} needs params as a tuple, such as (neighbor,).")
        self.caller, self.energy, self.layout = caller, energy, layout
        leaves, self.tree = jax.tree.flatten(params, is_leaf=_neighbors.is_list)
        self.given, self.with_given = _split(leaves, is_operand)
        check_range(self.given)
        self.originals = [leaf for leaf in leaves if _neighbors.is_list(leaf)]
        self.n_passed = len(self.originals)
        self.lists = [_neighbors.padded(neighbor) for neighbor in self.originals]
        self.potential = self._trace()

    def _value(self, x: Configuration, given: list[Any], lists: list[Any]) -> jax.Array:
        leaves = [
            leaf if (k := _place(leaf, self.originals)) is None else lists[k]
            for leaf in self.with_given(given)
        ]
        value = self.energy(self.layout.restore(x), *jax.tree.unflatten(self.tree, leaves))
        if self.is_residual:
            return _equations(self.caller, value, x)
        return one_number(self.caller, value, positions(x).dtype)

    def _listed_positions(self, neighbor: Any, x: Configuration) -> jax.Array:
        """Where a list's particles are, if the energy has not said."""
        if (sites := _neighbors.search_of(neighbor).sites) is not None:
            return sites(self.layout.restore(x))
        if positions(x).size != neighbor.reference_position.size:
            raise ValueError(
                f"{self.caller} cannot keep a neighbour list current: it was made from positions "
                f"of shape {neighbor.reference_position.shape}, which are not those of the start. "
                "For bodies, list the centers, or use jax-md's point_energy_neighbor_list."
            )
        return positions(x).reshape(neighbor.reference_position.shape)

    def _read(self, met: list[Any], x: Configuration, given: list[Any], leaves: Lists) -> Any:
        """The energy, whether a list is due, and their errors and leaves. Adds others to `met`."""
        lists = [jax.tree.unflatten(jax.tree.structure(a), b) for a, b in zip(self.lists, leaves)]
        needs: list[list[Any]] = [[] for _ in lists]
        is_used, level = [k < self.n_passed for k in range(len(lists))], get_opaque_trace_state()

        def keep(neighbor: Any, at: jax.Array, reach: Any) -> Any:
            if (k := _place(neighbor, self.originals + lists)) is None:
                if _place(neighbor, met) is None:
                    met.append(neighbor)
                return neighbor
            is_used[k := k % len(lists)] = True
            if get_opaque_trace_state() == level and at.ndim == 2:  # not inside a vmap or a scan
                needs[k].append((at, reach))
            return lists[k]

        token = _neighbors.keeper.set(keep)
        try:
            value = self._value(x, given, lists)
        finally:
            _neighbors.keeper.reset(token)
        errors, is_due = [jnp.uint8(0)] * len(lists), jnp.asarray(False)
        for k in np.flatnonzero(is_used):
            wanted = needs[k] or [(self._listed_positions(lists[k], x), None)]
            is_due |= _neighbors.is_due(lists[k], wanted)
            lists[k], errors[k] = _neighbors.refreshed(lists[k], wanted, is_guess=not needs[k])
        return value, is_due, jnp.array(errors, jnp.uint8), jax.tree.leaves(lists)

    def _trace(self) -> Potential:
        x = self.layout.member
        met: list[Any] = []
        leaves = [[jnp.asarray(leaf) for leaf in jax.tree.leaves(a)] for a in self.lists]
        closed = devices.trace(self.caller, partial(self._read, met), x, self.given, leaves)
        # A list that the energy made or updated itself is its own affair.
        found = [a for a in met if not is_opaque(a.idx) or _place(a.idx, closed.held) is not None]
        if found and len(self.lists) == self.n_passed:
            self.originals += found
            self.lists += map(_neighbors.padded, devices.plain(found))
            return self._trace()

        hoisted, with_hoisted = _split(closed.consts, is_hoisted)

        def pure(x: Configuration, given: list[Any], hoisted: list[Any], leaves: Lists) -> Any:
            inputs = jax.tree.leaves((x, given, leaves))
            return jax.core.eval_jaxpr(closed.jaxpr, with_hoisted(hoisted), *inputs)

        traced = jax.make_jaxpr(pure)(x, self.given, hoisted, leaves)
        return Potential(program_for(traced, x, self.energy), [*self.given, *hoisted], leaves)

    def _grow(self, errors: jax.Array) -> bool:
        """Whether any list that is known to have overflowed could be given more room."""
        room = lambda: [(a.max_occupancy, getattr(a, "cell_list_capacity", 0)) for a in self.lists]
        before = room()
        for k, neighbor in enumerate(self.lists):
            if overflow := _neighbors.overflow_in(errors[..., k]):
                self.lists[k] = _neighbors.grown(neighbor, overflow)
        if has_grown := room() != before:
            self.potential = self._trace()
        return has_grown

    def run(
        self, job: Callable[[Potential], tuple[Any, list[Fault], Any]]
    ) -> tuple[Any, list[Fault]]:
        """`job` gives a result, faults and the lists' errors. It runs again if a list grows."""
        result, faults, errors = job(self.potential)
        while self._grow(errors):
            result, faults, errors = job(self.potential)
        if not self.lists:
            return result, faults
        failed = [Fault(jnp.any(errors & bit, -1), text) for bit, text in _LIST_ERRORS.items()]
        return result, failed + faults
