"""Force constants in phonopy's file format."""

import os
from pathlib import Path

import numpy as np

from simjac.crystal import Phonons


def write_force_constants(path: str | os.PathLike[str], phonons: Phonons) -> None:
    """Writes a FORCE_CONSTANTS file, with the supercell's atoms in phonopy's order.

    Give phonopy the same positions, cell and supercell, and that cell as its primitive one.
    """
    if not isinstance(phonons, Phonons):
        raise TypeError(f"write_force_constants needs a path, then Phonons, but found {phonons!r}.")
    blocks, counts = np.asarray(phonons.force_constants, float), np.diagonal(phonons.supercell)
    if blocks.shape[-1] != 3:
        raise ValueError("phonopy knows only atoms, and these force constants are for bodies.")
    if np.any(phonons.supercell != np.diag(np.abs(counts))):
        raise ValueError("write_force_constants needs a supercell of three counts, not a matrix.")
    if not np.isfinite(blocks).all():
        raise ValueError(f"{path} was not written: the force constants hold NaN or inf.")
    # phonopy lists all the copies of one atom together, and its first axis runs fastest.
    n, copies = len(blocks), counts.prod()
    blocks = blocks.reshape(n, *counts, n, 9).transpose(0, 4, 3, 2, 1, 5).reshape(-1, 9)
    first, second = np.indices((n, n * copies)).reshape(2, -1)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(
        path,
        np.column_stack([1 + first * copies, 1 + second, blocks]),
        fmt="%d %d" + 3 * "\n%.16e %.16e %.16e",
        header=f"{n} {n * copies}",
        comments="",
    )
