"""Dynamical matrices at any wave vector, with their spectra and free energy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac import _lattice, linalg
from simjac._common.refusal import Fault, enforce, nan_where, refuse
from simjac._common.units import cast, concrete, exponent, out_of_range, restored, scaled
from simjac._periodic import all_known, on_host
from simjac.crystal._polar import Dipoles, lattice_size, long_range, reciprocal_lattice
from simjac.crystal._supercell import Supercell
from simjac.simulate._energy import entry_point
from simjac.simulate._inertia import Weighting

_ELEMENTS_AT_ONCE = 2**21
_MOST_RESULTS = 2**27
_FROZEN_ABOVE = 800  # ħω/kT at which exp(-ħω/kT) underflows


class Dynamics(NamedTuple):
    """In units near one, which are powers of two with the exponents given last."""

    rows: jax.Array  # (n, width, copies, n, width)
    weights: Weighting
    dipoles: Dipoles | None
    x: jax.Array
    cell: jax.Array
    is_free: jax.Array  # whether the whole crystal can shift at no cost
    energy_unit: jax.Array
    mass_unit: jax.Array
    length_unit: jax.Array

    @property
    def frequency_unit(self) -> jax.Array:
        return (self.energy_unit - self.mass_unit) // 2 - self.length_unit


def _images(x: np.ndarray, cell: np.ndarray, supercell: Supercell, trim: bool) -> list[np.ndarray]:
    """For each force constant, the cells of its nearest images, and which of those are real."""
    slack = max(1e-5, 16 * float(np.finfo(x.dtype).eps * np.abs(x).max()))
    x, cell, copies = x.astype(float), _lattice.checked_cell(cell), supercell.translations
    if not np.isfinite(x).all():
        raise ValueError("The positions hold NaN or infinity.")
    placed, cells, ties = (copies @ cell)[:, None] + x, [], []
    for start in np.array_split(x, math.ceil(placed.size * len(x) / 2**18)):
        d = (placed - start[:, None, None]).reshape(-1, 3)
        shifts, is_tie = _lattice.nearest_images(d, supercell.matrix @ cell, slack)
        shape = len(start), len(copies), len(x), _lattice.MOST_TIES
        moved = (shifts @ supercell.matrix).reshape(*shape, 3) + copies[:, None, None]
        cells.append(moved.astype(np.int32))
        ties.append(is_tie.reshape(shape))
    tied = np.concatenate(ties)
    most = tied.sum(axis=-1).max() if trim else _lattice.MOST_TIES
    return [np.concatenate(cells)[..., :most, :], tied[..., :most]]


def _over(f: Callable[[Any], Any], points: Any, elements: int) -> Any:
    """Maps f over wave vectors, so few at once that the memory stays small in both modes."""
    count = len(jax.tree.leaves(points)[0])
    if count * elements <= _ELEMENTS_AT_ONCE:
        return jax.vmap(f)(points)
    groups = math.ceil(count / max(_ELEMENTS_AT_ONCE // elements, 1))
    padded = np.minimum(np.arange(groups * math.ceil(count / groups)), count - 1).reshape(
        groups, -1
    )
    found = jax.lax.map(jax.checkpoint(jax.vmap(f)), jax.tree.map(lambda a: a[padded], points))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], found)


class _Matrices:
    """Dynamical matrices in which what is no vibration is lifted to a level above the rest."""

    def __init__(self, supercell: Supercell, dynamics: Dynamics, tables: Any) -> None:
        (cells, ties), lattice = tables
        rows, (root, self.inverse, massless), dipoles = dynamics[:3]
        n, width, dtype = *rows.shape[:2], rows.dtype
        self.size, self.is_free, self.field = n * width, dynamics.is_free, None
        self.elements = ties.size + 4 * self.size**2
        if dipoles is not None:
            self.field = partial(
                long_range, dipoles, dynamics.x, dynamics.cell, supercell.count, lattice
            )
            self.elements += len(lattice[2]) * self.size
            grid = supercell.wave_vectors
            phases = np.exp(-2j * np.pi * grid @ supercell.translations.T) / supercell.count
            on_grid = _over(self.field, jnp.asarray(grid, dtype), self.elements)
            rows = rows - jnp.einsum("qavbw,qc->avcbw", on_grid, phases.astype(on_grid.dtype)).real
        self.rows, self.cells = rows, cells.astype(dtype)
        self.shares = ties.astype(dtype) / ties.sum(axis=-1, keepdims=True).astype(dtype)
        shifts = root[:, :, :3].reshape(self.size, 3)
        self.translations = shifts @ shifts.T / jnp.sum(shifts[:, 0] ** 2)
        blocks = jnp.eye(n, dtype=dtype)[:, None, :, None] * massless[:, :, None]
        self.massless = blocks.reshape(self.size, self.size) if width == 6 else 0

    def __call__(self, q: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The matrix, its level, and whether it leaves out the three translations."""
        # Near zero even float32 holds a small q, whose direction may matter.
        rounding = 4 * (jnp.finfo(q.dtype).eps * jnp.abs(jnp.round(q)).max() + np.finfo(float).eps)
        q = q - jnp.round(q)
        at_gamma = jnp.all(jnp.abs(q) <= rounding)
        q = q - jax.lax.stop_gradient(jnp.where(at_gamma, q, 0))
        angles = 2 * np.pi * jnp.sum(self.cells * q[None, None, None, None], axis=-1)
        parts = [jnp.sum(self.shares * f(angles), axis=-1) for f in (jnp.cos, jnp.sin)]
        matrix = jax.lax.complex(*(jnp.einsum("avcbw,acb->avbw", self.rows, p) for p in parts))
        if self.field is not None:
            matrix += self.field(q)
        matrix = jnp.einsum("avi,avbw,bwj->aibj", self.inverse, matrix, self.inverse)
        matrix = matrix.reshape(self.size, self.size)

        is_acoustic = at_gamma & self.is_free
        left_out = self.massless + jnp.where(is_acoustic, self.translations, 0)
        kept = jnp.eye(self.size, dtype=q.dtype) - left_out
        # The rows' size counts too, since a cell of one atom has only rounding left at Γ.
        own = jnp.max(jnp.abs(self.rows)) * jnp.min(self.inverse[:, 0, 0]) ** 2
        bound = jax.lax.stop_gradient(jnp.maximum(jnp.max(jnp.abs(matrix).sum(axis=1)), own))
        level = jnp.where(bound == 0, 1, 1.5 * bound)
        return kept @ matrix @ kept + level * left_out, level, is_acoustic


@partial(jax.jit, static_argnums=(0, 1, 2))
def _spectra(
    what: str, degenerate: str, shape: Any, dynamics: Dynamics, tables: Any, q: Any
) -> Any:
    supercell, n_massless = shape
    matrices = _Matrices(supercell, dynamics, tables)
    bands, (n, width) = matrices.size - n_massless, dynamics.rows.shape[:2]

    def at(q: jax.Array) -> jax.Array:
        matrix, _, is_acoustic = matrices(q)
        if what == "vectors":
            w, v = linalg.eigh(matrix, degenerate=degenerate)
        else:
            w = linalg.eigvalsh(matrix, degenerate=degenerate)
        # At Γ the acoustic bands have a kink, and in a polar crystal the others jump. These
        # zeros make the derivatives by q that do not exist there NaN.
        square = jnp.where(is_acoustic, jnp.sum((q - jax.lax.stop_gradient(q)) ** 2), 1)
        kink, bend = (jnp.where(is_acoustic, square**power, 0) for power in (0.5, 1.5))
        is_shift = is_acoustic & (jnp.arange(bands) >= bands - 3)
        w = jnp.where(is_shift, kink, w[:bands] + (bend if matrices.field is None else kink))
        order = jnp.argsort(jax.lax.stop_gradient(w), stable=True)
        if what != "vectors":
            return w[order]
        shifts = dynamics.weights.root[:, :, :3].reshape(-1, 3)
        shifts = jnp.pad(shifts / jnp.linalg.norm(shifts[:, 0]), ((0, 0), (bands - 3, 0)))
        v = jnp.where(is_shift[None], shifts, v[:, :bands])[:, order] + kink
        return (matrices.inverse @ v.reshape(n, width, bands)).reshape(-1, bands)

    found = _over(at, q.reshape(-1, 3), matrices.elements)
    found, lost = found.reshape(*q.shape[:-1], *found.shape[1:]), jnp.asarray(False)
    if what == "vectors":
        units = -dynamics.mass_unit // 2 - jnp.where(jnp.arange(width) < 3, 0, dynamics.length_unit)
        factors = scaled(jnp.ones(n * width, q.dtype), jnp.tile(units, n))
        return found * jnp.expand_dims(factors, (*range(q.ndim - 1), -1)), lost
    if what == "eigenvalues":
        return restored(found, 2 * dynamics.frequency_unit)
    is_zero = found == 0
    root = jnp.sign(found) * jnp.sqrt(jnp.abs(jnp.where(is_zero, 1, found)))
    return scaled(jnp.where(is_zero, found, root), dynamics.frequency_unit), lost


def _quantum(ratio: jax.Array, square: jax.Array) -> jax.Array:
    """One oscillator's free energy over kT, where ħω/kT is `ratio` times the root of `square`."""
    x = ratio * jnp.sqrt(square)
    return x / 2 + jnp.log(-jnp.expm1(-x))


@partial(jax.jit, static_argnums=(0, 1))
def _free_energy(
    quantum: bool, shape: Any, dynamics: Dynamics, tables: Any, mesh: Any, kT: Any, hbar: Any
) -> tuple[jax.Array, list[Fault]]:
    (supercell, n_massless), (points, shares), dtype = shape, mesh, kT.dtype
    matrices = _Matrices(supercell, dynamics, tables)
    # ħω and kT each get a unit of their own, since their product or ratio may be out of range.
    action = exponent(jax.lax.stop_gradient(hbar), dtype)
    hbar, quantum_unit = scaled(hbar, -action), action + dynamics.frequency_unit
    unit = jnp.where(kT > 0, exponent(jax.lax.stop_gradient(kT), dtype), quantum_unit)
    unit = jnp.maximum(unit, quantum_unit) if quantum else unit
    kT = scaled(kT, -unit)

    def at(q: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        matrix, level, is_acoustic = matrices(q)
        left_out = (n_massless + 3 * is_acoustic).astype(dtype)
        lowest = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix))[0]
        # The second decomposition waits for the first, since jaxlib 0.10 can deadlock on both.
        matrix = jnp.where(lowest > 0, matrix, jnp.nan)
        over_modes = lambda f: linalg.spectral_sum(f, matrix) - left_out * f(level)
        if not quantum:
            ratio = jnp.log(hbar / kT) + (quantum_unit - unit).astype(dtype) * math.log(2)
            return (
                kT * (over_modes(jnp.log) / 2 + (matrices.size - left_out) * ratio),
                lowest,
                level,
            )

        def one(kT: jax.Array, hbar: jax.Array) -> jax.Array:
            # Any colder, and only the zero-point energy is left.
            kT = jnp.maximum(kT, jax.lax.stop_gradient(hbar * jnp.sqrt(lowest)) / _FROZEN_ABOVE)
            return kT * over_modes(partial(_quantum, hbar / kT))

        return jax.vmap(one)(kT, scaled(hbar, quantum_unit - unit)), lowest, level

    values, lowest, level = _over(at, points, matrices.elements + kT.size * matrices.size**2)
    margins = lowest / (16 * jnp.finfo(dtype).eps * level)
    worst = jnp.argmin(margins)
    details = *points[worst], scaled(lowest[worst], 2 * dynamics.frequency_unit)
    faults = [
        Fault(
            margins[worst] < -1,
            "found imaginary modes, the lowest at q = ({:.3g}, {:.3g}, {:.3g}) with ω² = {:.3g}. "
            "An unstable crystal has no harmonic free energy. Relax a larger cell, or if this is "
            "between the supercell's wave vectors, try a larger supercell.",
            details,
        ),
        Fault(
            margins[worst] <= 1,
            "found a zero mode at q = ({:.3g}, {:.3g}, {:.3g}), with ω² = {:.3g}, so the harmonic "
            "free energy diverges. Look for loose particles, or too small a supercell.",
            details,
        ),
    ]
    return scaled(shares @ values, unit), jax.lax.stop_gradient(faults)


def half_mesh(given: Any, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """One of each q and -q, which have the same spectrum, and their shares of the mesh."""
    sizes = concrete(given)
    if (
        sizes is None
        or sizes.shape not in ((), (3,))
        or sizes.dtype.kind not in "iu"
        or sizes.min() < 1
    ):
        raise ValueError(f"A mesh must be one or three positive Python integers, but is {given!r}.")
    sizes = np.broadcast_to(sizes, 3)
    if (count := math.prod(sizes.tolist())) > _MOST_RESULTS // 16:
        raise ValueError(
            f"A mesh of {count} points is past the memory limit of {_MOST_RESULTS // 16}."
        )
    index = np.indices(sizes.tolist()).reshape(3, -1)
    own, opposite = np.arange(count), np.ravel_multi_index(tuple(-index), tuple(sizes), mode="wrap")
    kept = own <= opposite
    shares = np.where(own == opposite, 1, 2)[kept] / count
    return (index.T[kept] / sizes).astype(dtype), shares.astype(dtype)


@jax.jit
def _force_constants(dynamics: Dynamics) -> jax.Array:
    n, width = dynamics.rows.shape[:2]
    blocks = jnp.moveaxis(dynamics.rows.reshape(n, width, -1, width), 1, 2)
    lengths = jnp.where(jnp.arange(width) < 3, dynamics.length_unit, 0)
    units = dynamics.energy_unit - lengths[:, None] - lengths[None]
    return blocks * scaled(jnp.ones((width, width), blocks.dtype), units)[None, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Phonons:
    """The result of `phonons`; a pytree.

    Wave vectors `q` are `(..., 3)`, in fractions of the reciprocal cell. There are three bands for
    an atom and six for a body, less one for each axis without inertia. `degenerate` says what
    derivatives do where bands touch, as in `linalg.eigh`.
    """

    _dynamics: Dynamics = field(repr=False)
    _supercell: Supercell = field(metadata={"static": True})
    _n_massless: int = field(metadata={"static": True}, repr=False)

    @property
    def force_constants(self) -> jax.Array:
        """`(n, N, 3, 3)`, between the n atoms of the cell and the N of the supercell.

        For bodies it is `(n, N, 6, 6)`: the shift of the center, then a rotation vector.
        """
        return _force_constants(self._dynamics)

    @property
    def cell(self) -> jax.Array:
        return scaled(self._dynamics.cell, self._dynamics.length_unit)

    @property
    def supercell(self) -> np.ndarray:
        """The integer matrix whose product with `cell` is the supercell."""
        return self._supercell.matrix

    def _arguments(self) -> tuple[Any, Dynamics, Any]:
        """The tables of images are found when first needed, and kept if they are known."""
        dynamics, supercell = self._dynamics, self._supercell
        if dynamics.rows.ndim != 5:
            raise ValueError("This is a batch of Phonons. Call its methods inside jax.vmap.")
        shape, size = (supercell, self._n_massless), lattice_size(supercell.count)
        is_polar = dynamics.dipoles is not None
        if (values := all_known(dynamics.x, dynamics.cell)) is not None:
            if "_tables" not in vars(self):
                lattice = reciprocal_lattice(values[1], size) if is_polar else None
                vars(self)["_tables"] = _images(values[0], values[1], supercell, True), lattice
            return shape, dynamics, vars(self)["_tables"]
        n, lattice = len(dynamics.x), None
        ties = n, supercell.count, n, _lattice.MOST_TIES
        images, failed = on_host(
            _images, (supercell, False), ((*ties, 3), ties), "ignore", dynamics.x, dynamics.cell
        )
        if is_polar:
            shapes = (3, 3), (3, 3), (size, 3)
            lattice, _ = on_host(reciprocal_lattice, (size,), shapes, "ignore", dynamics.cell)
        return shape, dynamics._replace(rows=nan_where(failed, dynamics.rows)), (images, lattice)

    @entry_point
    def _at(self, what: str, q: Any, degenerate: str) -> jax.Array:
        arguments, dtype = self._arguments(), self._dynamics.rows.dtype
        if (value := concrete(q)) is not None:
            refuse(~np.isfinite(value).all(), "The wave vectors hold NaN or infinity.")
        q, size = cast(q, dtype), math.prod(self._dynamics.rows.shape[:2])
        if q.shape[-1:] != (3,):
            raise ValueError(f"Wave vectors must have shape (..., 3), but have shape {q.shape}.")
        if q.size // 3 * size ** (2 if what == "vectors" else 1) > _MOST_RESULTS:
            raise ValueError(
                f"The {what} at {q.size // 3} wave vectors are past the memory limit of "
                f"{_MOST_RESULTS} numbers. Ask for fewer at a time."
            )
        found, lost = _spectra(what, degenerate, *arguments, q)
        if what != "eigenvalues":
            return found
        fault = Fault(lost, out_of_range("the squares of these frequencies", dtype))
        return nan_where(enforce(what, [fault]), found)

    def eigenvalues(self, q: Any, *, degenerate: str = "nan") -> jax.Array:
        """ω², `(..., bands)`, ascending. The three translations at Γ are exactly zero."""
        return self._at("eigenvalues", q, degenerate)

    def frequencies(self, q: Any, *, degenerate: str = "nan") -> jax.Array:
        """ω, `(..., bands)`, ascending, with an imaginary frequency shown as negative."""
        return self._at("frequencies", q, degenerate)

    def vectors(self, q: Any, *, degenerate: str = "nan") -> jax.Array:
        """Complex displacements, `(..., coordinates, bands)`, orthonormal in the mass metric.

        They are those of the particles as given. A copy that lies the integers R of lattice
        vectors away has them times exp(2πi q · R).
        """
        return self._at("vectors", q, degenerate)

    @entry_point
    def free_energy(self, kT: Any, mesh: Any, hbar: Any = 1.0, quantum: bool = False) -> jax.Array:
        """The vibrational free energy of one cell, without the three translations at Γ.

        Each mode adds kT ln(ħω/kT), or if `quantum`, ħω/2 + kT ln(1 - exp(-ħω/kT)). Derivatives
        of every order are right where bands touch.

        Args:
            kT: one number, or an array, which gives the result its shape.
            mesh: how many wave vectors to take along each axis, from Γ; one integer or three.

        Raises:
            ValueError: a mode on the mesh is imaginary or zero. Under `jit` and `vmap` this is a
                warning instead, and the result is NaN.
        """
        dtype = self._dynamics.rows.dtype
        kT, hbar = jnp.broadcast_arrays(cast(kT, dtype), cast(hbar, dtype))
        valid = jnp.isfinite(kT + hbar) & (hbar > 0) & ((kT >= 0) if quantum else (kT > 0))
        message = "kT and hbar must be positive (kT may be 0 if quantum), but are {:g} and {:g}."
        failed = enforce("free_energy", [Fault(~valid, message, (kT, hbar))])
        total, faults = _free_energy(
            bool(quantum), *self._arguments(), half_mesh(mesh, dtype), kT.ravel(), hbar.ravel()
        )
        failed = failed | enforce("free_energy", faults)
        return nan_where(jnp.broadcast_to(failed, kT.shape), total.reshape(kT.shape))
