"""Copies of a cell, and of its neighbour list."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.units import concrete
from simjac._periodic import Neighbors, in_rows, lattice_vectors
from simjac.crystal._model import Crystal
from simjac.simulate._chart import namespace, positions, with_positions


def _triangular(matrix: np.ndarray) -> np.ndarray:
    """An upper triangular basis of the lattice of the integer rows, by Euclid's algorithm."""
    rows = matrix.copy()
    for k in range(3):
        for other in range(k + 1, 3):
            while rows[other, k]:
                rows[k] -= rows[k, k] // rows[other, k] * rows[other]
                rows[[k, other]] = rows[[other, k]]
        rows[k] *= np.sign(rows[k, k])
    return rows


@dataclass(frozen=True)
class Supercell:
    """Its lattice vectors are the rows of `matrix @ cell`."""

    rows: tuple[tuple[int, ...], ...]

    @classmethod
    def read(cls, given: Any) -> "Supercell":
        value = concrete(given)
        if value is not None and value.dtype.kind in "iu" and np.abs(value).max(initial=0) < 2**20:
            if value.shape in ((), (3,)) and (value > 0).all():
                value = value * np.eye(3, dtype=int)
            if value.shape == (3, 3) and (found := cls(tuple(map(tuple, value.tolist())))).count:
                return found
        raise ValueError(
            "phonons needs the supercell as one or three positive Python integers, or a (3, 3) "
            f"integer matrix that is not singular, but found {given!r}."
        )

    @property
    def matrix(self) -> np.ndarray:
        return np.array(self.rows, np.int64)

    @property
    def count(self) -> int:
        a, b, c = self.matrix
        return abs(int(a @ np.cross(b, c)))

    @cached_property
    def translations(self) -> np.ndarray:
        """Of each copy, in lattice vectors. The last axis runs fastest, as in ASE's `repeat`."""
        return np.indices(np.diagonal(_triangular(self.matrix)).tolist()).reshape(3, -1).T

    @property
    def wave_vectors(self) -> np.ndarray:
        """Those that repeat with the supercell."""
        dual = Supercell(tuple(zip(*self.rows)))
        return dual.translations @ np.linalg.inv(self.matrix).T

    def of(self, crystal: Crystal) -> Crystal:
        x = jax.tree.map(lambda a: jnp.tile(a, (self.count, 1)), crystal.x)
        placed = lattice_vectors(self.translations, crystal.cell)[:, None] + positions(crystal.x)
        return Crystal(
            with_positions(x, placed.reshape(-1, 3)), lattice_vectors(self.matrix, crystal.cell)
        )

    def pairs(self, pairs: Neighbors, n: int) -> Neighbors:
        """Copies the list of the cell, which is far quicker than a search of the supercell."""
        xp, basis = namespace(pairs.j), _triangular(self.matrix)
        in_rows_given = np.round(basis @ np.linalg.inv(self.matrix)).astype(np.int32)
        target = [
            self.translations[:, k, None].astype(np.int32) + pairs.shift[:, k] for k in range(3)
        ]
        copy, shift = 0, 0
        for k, row in enumerate(basis.tolist()):
            wraps = target[k] // row[k]
            target = [along - wraps * step for along, step in zip(target, row)]
            copy, shift = copy * row[k] + target[k], shift + wraps[..., None] * in_rows_given[k]
        j = xp.ravel(copy * n + pairs.j)
        return in_rows(n * self.count, j, xp.reshape(shift, (-1, 3)), pairs.cutoff)
