"""The long-range field of a polar crystal, which splits longitudinal from transverse modes.

Each particle's step makes a dipole. The smooth part of the dipoles' interaction is known at every
wave vector, as a sum over the reciprocal lattice. It is taken out of the supercell's force
constants, so that only a short-range rest is interpolated (the method of Gonze and Lee).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from simjac import _lattice
from simjac._common.refusal import Fault
from simjac._ewald import MARK, window
from simjac._periodic import lattice_vectors, reciprocal, volume
from simjac.crystal._model import Crystal, Model
from simjac.simulate._chart import zero_step

_SHARPNESS = 7.0  # the Ewald parameter, times the side of the supercell
_LAST_EXPONENT = 24.0  # of the Gaussian, where terms are dropped


def _marks(jaxpr: Any) -> int:
    inner = (j for eqn in jaxpr.eqns for j in jaxprs_in_params(eqn.params))
    return sum(eqn.params.get("name") == MARK for eqn in jaxpr.eqns) + sum(map(_marks, inner))


def has_charges(model: Model) -> bool:
    return _marks(model.program.jaxpr) > 0


def _replay(jaxpr: Any, consts: Any, inputs: Any, probes: jax.Array, dipoles: list[Any]) -> Any:
    """Evaluates the jaxpr with a probe added to each Ewald sum, and collects their dipoles."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs]))
    read = lambda v: v.val if isinstance(v, Literal) else values[v]
    for eqn in jaxpr.eqns:
        operands, inner = list(map(read, eqn.invars)), eqn.params.get("jaxpr")
        if eqn.params.get("name") == MARK and jnp.shape(operands[1]) == (4,):
            results = [operands[0] + probes[len(dipoles)].astype(operands[0].dtype)]
            dipoles.append(operands[1])
        elif eqn.primitive.name in ("jit", "remat2") and _marks(getattr(inner, "jaxpr", inner)):
            own = getattr(inner, "consts", ())
            results = _replay(getattr(inner, "jaxpr", inner), own, operands, probes, dipoles)
        else:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))


class Dipoles(NamedTuple):
    """For each Ewald sum in the energy."""

    strengths: jax.Array  # (sums,), in units of energy
    charges: jax.Array  # (sums, n, width, 3): the dipole of each step of each particle


def find_dipoles(
    model: Model, crystal: Crystal, length: jax.Array, n: int
) -> tuple[Dipoles, Fault]:
    """Of the first n particles, from the Ewald sums that the energy calls."""
    program, count = model.program, _marks(model.program.jaxpr)

    def run(step: jax.Array, probes: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs, dipoles = jax.tree.leaves((model, crystal.moved(step, length))), list[Any]()
        (value,) = _replay(program.jaxpr, program.consts, inputs, probes, dipoles)
        if len(dipoles) != count:
            raise ValueError(
                "phonons cannot find the charges of an Ewald sum inside vmap, a loop, a branch or "
                "a custom rule. Call ewald directly, or pass polar=False to leave out the "
                "splitting of longitudinal and transverse modes."
            )
        return value, jnp.stack(dipoles).astype(length.dtype)

    step, probes = zero_step(crystal.x), jnp.zeros(count, length.dtype)
    strengths = jax.jacfwd(lambda probes: run(step, probes)[0])(probes)
    charges = jax.jacrev(lambda step: run(step, probes)[1])(step)
    message = (
        "the charges of an Ewald sum depend on the positions, so a mode's dipole is not known. "
        "Pass polar=False to leave out the splitting of longitudinal and transverse modes."
    )
    is_flowing = jnp.any(jnp.abs(charges[:, 3]) > jnp.finfo(length.dtype).eps ** 0.5)
    return Dipoles(strengths, jnp.moveaxis(charges[:, :3, :n], 1, -1)), Fault(is_flowing, message)


def lattice_size(copies: int) -> int:
    """How many reciprocal vectors reach every term from any wave vector of the first zone."""
    radius = _SHARPNESS * math.sqrt(_LAST_EXPONENT) / math.pi / copies ** (1 / 3)
    return math.ceil(4 / 3 * math.pi * (radius + 1.5) ** 3)


def reciprocal_lattice(cell: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """A short basis of the reciprocal lattice, its inverse, and the nearest points, as integers."""
    dual = np.linalg.inv(_lattice.checked_cell(cell)).T
    basis = _lattice.reduction(dual)
    return basis, np.round(np.linalg.inv(basis)), _lattice.shortest(dual, count)


def long_range(
    dipoles: Dipoles, x: jax.Array, cell: jax.Array, copies: int, lattice: Any, q: jax.Array
) -> jax.Array:
    """Its part of the dynamical matrix at q, `(n, width, n, width)`. Lengths are near one."""
    basis, inverse, points = (jnp.asarray(a, q.dtype) for a in lattice)
    k = 2 * np.pi * lattice_vectors(q - jnp.round(q @ inverse) @ basis + points, reciprocal(cell))
    square = jnp.sum(k * k, axis=1)
    power = square * jnp.cbrt(copies * volume(cell)) ** 2 / (4 * _SHARPNESS**2)
    # With conducting boundaries, a uniform polarisation makes no field.
    is_zero = square == 0
    kernel = jnp.exp(-power) * window(_LAST_EXPONENT - power) / jnp.where(is_zero, 1, square)
    waves = (
        jnp.einsum("gd,snwd->sgnw", k, dipoles.charges) * jnp.exp(1j * (k @ x.T))[None, ..., None]
    )
    weights = 4 * np.pi * copies * dipoles.strengths[:, None] * kernel[None]
    return jnp.einsum("sgav,sgbw->avbw", weights[..., None, None] * waves, waves.conj())
