"""An energy as an ASE calculator."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
import scipy.linalg

from simjac._common.extras import optional
from simjac._engine.extend import hessian
from simjac._lattice import checked_cell
from simjac._periodic import Neighbors, check_sizes
from simjac.crystal._elastic import slopes
from simjac.crystal._model import Crystal, Model, Problem
from simjac.simulate._energy import in_full_precision
from simjac.sparse import to_scipy

_VACUUM = 100.0  # Å, beyond the atoms along an open axis, if the energy's range is unknown


def _periodic_cell(atoms: Any, cutoff: Any) -> np.ndarray:
    """Each axis that does not repeat is made so long that no image along it is in range."""
    cell = np.array(atoms.cell)
    across = scipy.linalg.null_space(cell * atoms.pbc[:, None]).T
    for axis, direction in zip(np.flatnonzero(~atoms.pbc), across):
        extent = np.ptp(atoms.positions @ direction)
        cell[axis] = direction * (2 * extent + (_VACUUM if cutoff is None else 2 * float(cutoff)))
    return checked_cell(cell)


@jax.jit
def _hessian(model: Model, crystal: Crystal) -> Any:
    return hessian(lambda x: model(Crystal(x, crystal.cell)), sparse=True)(crystal.x)


@cache
def _kind() -> type:
    ase = optional("ase.calculators.calculator", "files")

    class SimjacCalculator(ase.Calculator):  # type: ignore[name-defined]
        implemented_properties = ["energy", "free_energy", "forces", "stress"]

        def __init__(self, energy: Callable[..., Any], params: Any, cutoff: Any) -> None:
            super().__init__()
            self._energy, self._params, self._cutoff = energy, params, cutoff
            self._models: dict[Any, Model] = {}

        def __getstate__(self) -> dict[str, Any]:
            """Traced energies cannot be copied, so a copy traces its own."""
            return vars(self) | {"_models": {}}

        def _read(self, atoms: Any) -> tuple[Problem, Neighbors | None, Model]:
            cell = _periodic_cell(atoms, self._cutoff)
            problem = Problem(
                "calculator", self._energy, atoms.positions, cell, self._params, self._cutoff, None
            )
            pairs, _ = problem.pairs()
            shapes = len(atoms), pairs and len(pairs.i), problem.crystal.cell.dtype
            model = self._models.get(shapes)
            if model is None or model.program.is_frozen:
                model = self._models[shapes] = problem.model(problem.crystal, pairs)
            return problem, pairs, model.with_pairs(pairs) if pairs and model.pairs else model

        @in_full_precision
        def calculate(
            self, atoms: Any = None, properties: Any = ("energy",), system_changes: Any = ()
        ) -> None:
            super().calculate(atoms, properties, system_changes)
            problem, pairs, model = self._read(self.atoms)
            *found, is_finite = jax.device_get(slopes(model, problem.crystal))
            problem.enforce(problem.crystal, pairs, np.False_, is_finite)
            value, gradient, stress = (np.asarray(a, float) for a in found)
            self.results = dict(energy=float(value), free_energy=float(value), forces=-gradient)
            if self.atoms.cell.rank == 3:
                used = abs(np.linalg.det(np.asarray(problem.crystal.cell, float)))
                voigt = stress[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
                self.results["stress"] = voigt * used / self.atoms.cell.volume

        @in_full_precision
        def get_hessian(self, atoms: Any = None, *, sparse: bool = False) -> Any:
            """The `(3n, 3n)` second derivatives by the positions, in NumPy or as SciPy's CSR."""
            if atoms is None and self.atoms is None:
                raise ValueError("get_hessian needs the atoms, since none have been calculated.")
            problem, pairs, model = self._read(self.atoms if atoms is None else atoms)
            matrix = to_scipy(_hessian(model, problem.crystal)).astype(float)
            problem.enforce(problem.crystal, pairs, np.False_, np.isfinite(matrix.data).all())
            return matrix if sparse else matrix.toarray()

    return SimjacCalculator


def calculator(energy: Callable[..., jax.Array], *params: Any, cutoff: Any = None) -> Any:
    """An ASE calculator with energy, forces, stress and `get_hessian(atoms, sparse=False)`.

    `energy` and `cutoff` are as in `crystal.stress`, in eV and Å. The energy is traced once for
    each number of atoms and of pairs, so what it closes over is frozen then. An axis that is not
    periodic reaches the energy as a lattice vector so long that no image along it is in range.
    """
    if not callable(energy):
        raise TypeError(f"calculator needs the energy as a function, but found {energy!r}.")
    if cutoff is not None:
        check_sizes(cutoff, None)
    return _kind()(energy, params, cutoff)
