"""A crystal and its energy, as a pytree whose compiled programs outlive any one call."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from simjac import _lattice, _periodic
from simjac._common.operands import known, replaced
from simjac._common.refusal import Fault, enforce
from simjac._common.units import cast, concrete, exponent, magnitude, scaled
from simjac._engine.extend import devices, fingerprint
from simjac._periodic import Neighbors, all_known, volume
from simjac.rigid._body import is_body
from simjac.simulate._arguments import body_layout
from simjac.simulate._chart import Configuration, move, positions, units, with_positions
from simjac.simulate._reading import check_range, is_hoisted, is_operand, one_number

_BLIND_ELEMENTS = 2**19  # in the energy's largest array, where the capacity must be guessed
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Crystal(NamedTuple):
    x: Configuration
    cell: jax.Array

    @property
    def length_exponent(self) -> jax.Array:
        """Of a power of two near the spacing of the particles, the unit of a step."""
        cell = jax.lax.stop_gradient(self.cell)
        size = jnp.max(jnp.abs(cell))
        each = size * jnp.cbrt(volume(cell / size) / len(positions(self.x)))
        return exponent(each, cell.dtype)

    @property
    def length(self) -> jax.Array:
        return jnp.ldexp(jnp.ones((), self.cell.dtype), self.length_exponent)

    def strained(self, strain: jax.Array) -> "Crystal":
        """A body's center follows the strain, and its shape and orientation do not."""
        stretch = lambda a: a + jnp.sum(a[:, :, None] * strain, axis=1)
        return Crystal(with_positions(self.x, stretch(positions(self.x))), stretch(self.cell))

    def moved(self, step: jax.Array, length: jax.Array) -> "Crystal":
        return Crystal(move(self.x, step * units(self.x, length)[None]), self.cell)

    def per_volume(self, value: jax.Array) -> jax.Array:
        k = self.length_exponent
        return scaled(value / volume(scaled(self.cell, -k)), -3 * k)


@dataclass(frozen=True)
class Program:
    """A traced energy. Programs with the same code are equal, and so share what `jit` compiles."""

    key: Hashable
    jaxpr: Any = field(compare=False)
    consts: list[Any] = field(compare=False)
    is_frozen: bool = field(compare=False)  # whether its pairs are among the constants


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """The energy as a function of a `Crystal`."""

    program: Program = field(metadata={"static": True})
    values: list[Any]  # closed-over floats and tracers
    params: list[Any]
    pairs: tuple[Any, ...]  # j, shift and the cutoff, or nothing

    def __call__(self, crystal: Crystal) -> jax.Array:
        inputs = jax.tree.leaves((self, crystal))
        return jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, *inputs)[0]

    def with_pairs(self, pairs: Neighbors) -> "Model":
        return replace(self, pairs=(pairs.j, pairs.shift, self.pairs[2]))


def _largest_array(jaxpr: Any) -> int:
    sizes = [math.prod(getattr(v.aval, "shape", ())) for eqn in jaxpr.eqns for v in eqn.outvars]
    inner = [_largest_array(j) for eqn in jaxpr.eqns for j in jaxprs_in_params(eqn.params)]
    return max([1, *sizes, *inner])


class Problem:
    """The checked arguments of one call."""

    def __init__(
        self,
        caller: str,
        energy: Callable[..., Any],
        x: Any,
        cell: Any,
        params: tuple[Any, ...],
        cutoff: Any,
        capacity: int | None,
    ) -> None:
        if not callable(energy):
            raise TypeError(f"{caller} needs the energy as a function, but found {energy!r}.")
        self.caller, self.energy, self.params, self.capacity = caller, energy, params, capacity
        centers, self.restore = _periodic.as_centers(x), lambda x: x
        with jax.ensure_compile_time_eval():
            if is_body(x):
                x, self.restore = body_layout(caller, x)
                centers = _periodic.as_centers(x)
            self.crystal = Crystal(
                x if is_body(x) else centers, _periodic.as_cell(cell, centers.dtype)
            )
            if cutoff is not None:
                _periodic.check_sizes(cutoff, capacity)
            elif capacity is not None:
                raise ValueError(f"{caller} found a capacity= with no cutoff=.")
            self.cutoff = (
                None if cutoff is None else jax.lax.stop_gradient(cast(cutoff, centers.dtype))
            )
        self.growths: int | None = None  # see `_periodic.Traced`
        self.known = all_known(centers, self.crystal.cell)
        if self.known is not None:
            reach = None if cutoff is None else concrete(cutoff)
            _lattice.require_apart(self.known[0], self.known[1], float(reach or np.inf))

    def _call(self, crystal: Crystal, params: Any, pairs: Neighbors | None) -> jax.Array:
        keywords = {} if pairs is None else {"neighbor": pairs}
        size = len(positions(crystal.x))
        traced = None
        if self.known is not None:
            traced = _periodic.Traced(size, crystal.cell, self.known, self.growths)
        token = _periodic.being_traced.set(traced)
        try:
            value = self.energy(self.restore(crystal.x), crystal.cell, *params, **keywords)
        except TypeError as error:
            if "'neighbor'" in str(error):
                error.add_note(f"{self.caller} passes neighbor= if, and only if, it gets cutoff=.")
            raise
        finally:
            _periodic.being_traced.reset(token)
        return one_number(self.caller, value, crystal.cell.dtype)

    def _trace(self, crystal: Crystal, pairs: Neighbors | None, is_frozen: bool) -> Model:
        leaves, tree = jax.tree.flatten(self.params)
        places = [k for k, leaf in enumerate(leaves) if is_operand(leaf)]
        given = [leaves[k] for k in places]
        check_range(given)
        listed = () if pairs is None or is_frozen else (pairs.j, pairs.shift, pairs.cutoff)

        def energy(crystal: Crystal, given: list[Any], listed: tuple[Any, ...]) -> jax.Array:
            params = jax.tree.unflatten(tree, replaced(leaves, places, given))
            return self._call(
                crystal, params, Neighbors(pairs._i, *listed) if pairs and listed else pairs
            )

        closed = devices.trace(self.caller, energy, crystal, given, listed)
        hoisted = [k for k, c in enumerate(closed.consts) if is_hoisted(c)]
        # A NumPy array is copied, since its owner may change it while the program is cached.
        consts = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
        values = [consts[k] for k in hoisted]

        def replay(values: list[Any], given: list[Any], listed: Any, crystal: Crystal) -> Any:
            inputs = jax.tree.leaves((crystal, given, listed))
            return jax.core.eval_jaxpr(closed.jaxpr, replaced(consts, hoisted, values), *inputs)

        # This second trace holds no tracer of the caller's, so a cache can keep it.
        pure = jax.make_jaxpr(replay)(values, given, listed, crystal)
        try:
            key: Any = fingerprint(pure, depth=1)
            if key != fingerprint(pure, depth=0):  # the energy stands for its rules' own rules
                key = key, self.energy
            hash(key)
        except TypeError:
            key = object()
        return Model(Program(key, pure.jaxpr, list(pure.consts), is_frozen), values, given, listed)

    def model(self, crystal: Crystal, pairs: Neighbors | None) -> Model:
        """Pairs are operands, so that a new list compiles nothing, unless NumPy must read them."""
        try:
            return self._trace(crystal, pairs, False)
        except _NEEDS_VALUES as error:
            if pairs is None or all_known(pairs.j) is None:
                if pairs is not None:
                    error.add_note(
                        "Where positions or the cell are traced, so are neighbor.j and "
                        "neighbor.shift. Index with jnp.asarray(table)[neighbor.j]."
                    )
                raise
        return self._trace(crystal, pairs, True)

    def guessed_capacity(self, crystal: Crystal) -> int:
        """With no geometry to go by, as many neighbours as this energy can cheaply take."""
        n, before = positions(crystal.x).shape[0], 0
        for capacity in (16, 32, 64, 128, 256):
            blank = jnp.zeros(n * capacity, np.int32), jnp.zeros((n * capacity, 3), np.int32)
            pairs = _periodic.in_rows(n, *blank, self.cutoff)
            size = _largest_array(self.model(crystal, pairs).program.jaxpr)
            is_affordable = size <= 2 * before and capacity <= 128  # a pair energy
            if before and size > _BLIND_ELEMENTS and not is_affordable:
                return capacity // 2
            before = size
        return capacity

    def pairs(self, evaluated_on: Crystal | None = None) -> tuple[Neighbors | None, Any]:
        """The list of the crystal as it was given, and whether that failed."""
        if self.cutoff is None:
            return None, np.False_
        geometry, capacity = (
            (positions(self.crystal.x), self.crystal.cell, self.cutoff),
            self.capacity,
        )
        if capacity is None and all_known(*geometry) is None:
            capacity = _periodic.lasting_capacity(*geometry)
            capacity = capacity or self.guessed_capacity(evaluated_on or self.crystal)
        return _periodic.listed(*geometry, capacity)

    def explain(self, crystal: Crystal, pairs: Neighbors | None) -> None:
        """Calls the energy on plain values, so that it can raise any error of its own."""
        leaves, tree = jax.tree.flatten((crystal, self.params, pairs))
        if all(known(leaf) is not None for leaf in leaves):
            self._call(*jax.tree.unflatten(tree, map(known, leaves)))

    def enforce(
        self, crystal: Crystal, pairs: Neighbors | None, failed: Any, is_finite: Any, *faults: Fault
    ) -> Any:
        """Refuses an energy that is not finite, then the faults. Returns where to give NaN."""
        if known(is_finite) is not None and not known(is_finite):
            self.explain(crystal, pairs)
        if known(failed) is None:  # the list has given its own reason
            is_finite, faults = is_finite | failed, tuple(map(partial(_unless, failed), faults))
        return failed | enforce(self.caller, [Fault(~_plain(is_finite), NOT_FINITE), *faults])


def _plain(flag: Any) -> Any:
    return flag if known(flag) is None else np.asarray(known(flag))


def _unless(failed: Any, fault: Fault) -> Fault:
    return replace(fault, found=fault.found & ~failed)


NOT_FINITE = (
    "the energy or its derivatives are not finite. Look for a flat cell, overlapping atoms or "
    "images, NaN in a parameter, a square root or division at zero distance, and a cutoff= that "
    "is shorter than the energy's own."
)


def motion_fault(crystal: Crystal, gradient: jax.Array, stiffness: jax.Array, tol: Any) -> Fault:
    """Whether a particle is more than `tol` steps from rest, given each one's own stiffness."""
    crystal, gradient, stiffness = jax.lax.stop_gradient((crystal, gradient, stiffness))
    blur = (
        64 * jnp.finfo(gradient.dtype).eps * (1 + magnitude(positions(crystal.x)) / crystal.length)
    )
    excess = jnp.max(jnp.abs(gradient), axis=1) - blur * stiffness.max() - tol * stiffness
    worst = jnp.argmax(excess)
    force = jnp.max(jnp.abs(gradient[worst] / units(crystal.x, crystal.length)))
    message = (
        "this structure is not stationary: particle {} feels a force or torque of {:.3g}. Call "
        "relax first, with the same energy and with fixed_cell=True to keep the cell, or raise tol."
    )
    return Fault(excess[worst] > 0, message, (worst, force))
